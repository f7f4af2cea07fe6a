"""Joins beside pandas and a plain loop, on tables with ties, gaps and a frequent key."""

import math

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardmill.etl.exchange.local import LocalExchange
from shardmill.etl.exchange.shuffle import ShuffleExchange
from tests.stages import features_of, prepared

pytestmark = pytest.mark.quick

SCHEMA = pa.schema(
    {"id": "int64", "k": "string", "t": "int64", "u": "float64", "v": "float64", "w": "string"}
)


def events(rng, count, first=0):
    def gap(value):
        return None if rng.random() < 0.08 else value

    return [
        {
            "id": first + row,
            "k": gap("hot" if rng.random() < 0.5 else f"k{rng.integers(12)}"),
            "t": gap(int(rng.integers(-10, 10))),
            "u": gap(rng.integers(-20, 20) / 2),
            "v": gap(float(rng.normal())),
            "w": gap("é" * int(rng.integers(3))),
        }
        for row in range(count)
    ]


def save(folder, stem, rows, parts=3, schema=SCHEMA):
    for number, part in enumerate(np.array_split(np.array(rows, object), parts)):
        pq.write_table(
            pa.Table.from_pylist(list(part), schema), folder / f"{stem}-{number}.parquet"
        )
    return f"{folder}/{stem}-*.parquet"


def matches_of(row, right, join, is_self):
    """The design's words, as a loop. Ids stand in input order."""
    direction = next((way for way in ("as_of", "before", "after") if way in join), None)
    left, own = next(iter(join[direction].items())) if direction else (None, None)
    found = []
    for other in right:
        if "by" in join and (row["k"] is None or other["k"] != row["k"]):
            continue
        if ("filter" in join and other["id"] % 3 == 0) or (is_self and other["id"] == row["id"]):
            continue
        if direction:
            if row[left] is None or other[own] is None:
                continue
            gap = other[own] - row[left]
            side = gap or (other["id"] - row["id"] if "ties" in join else 0)
            is_on_side = {"as_of": side <= 0, "before": side < 0, "after": side > 0}[direction]
            if not is_on_side or abs(gap) > join.get("within", math.inf):
                continue
        found.append(other)
    found.sort(key=lambda other: other[own] if direction else 0)
    limit = len(found) if join.get("rows") == "all" else join.get("rows", 1)
    return found[:limit] if direction == "after" else found[max(len(found) - limit, 0) :]


def random_join(rng, is_self):
    def maybe(key, value):
        return {key: value} if rng.random() < 0.5 else {}

    direction = rng.choice(["before", "after", *([] if is_self else ["as_of", None])])
    times = [{"t": "t"}, {"t": "t"}, {"u": "u"}, {"t": "u"}, {"u": "t"}][rng.integers(5)]
    join = maybe("filter", "id % 3 != 0") | {"fill": {"w": "none"} | maybe("v", 2.5)}
    join |= {"by": "k"} if not direction or rng.random() < 0.8 else {}
    if direction:
        join |= {direction: times} | maybe("within", [0, 2, 3.5][rng.integers(3)])
    if not direction or rng.random() < 0.75:
        join["rows"] = [1, 3, "all"][rng.integers(3)]
    return join | (maybe("ties", "input_order") if is_self else {})


def expected_of(found, join):
    words = [b"none" if match["w"] is None else match["w"].encode() for match in found]
    values = [join["fill"].get("v") if match["v"] is None else match["v"] for match in found]
    ids = [match["id"] for match in found]
    if "rows" not in join:
        unmatched = {"id": None, "w": b"none", "v": join["fill"].get("v")}
        return {"id": ids[0], "w": words[0], "v": values[0]} if found else unmatched
    present = [value for value in values if value is not None]
    return {
        "id": ids,
        "w": words,
        "v": [math.nan if value is None else value for value in values],
        "length(_.w)": len(found),
        "row_sum(_.id)": sum(ids),
        "row_sum(_.v)": sum(present),
        "row_mean(_.v)": np.mean(present) if present else None,
        "row_std(_.v)": np.std(present) if present else None,
        "row_min(_.v)": min(present, default=None),
        "row_max(_.id)": max(ids, default=None),
    }


@pytest.mark.parametrize("seed", range(8))
def test_every_form_matches_a_loop(tmp_path, strategy, seed):
    rng = np.random.default_rng(seed)
    earlier, left = events(rng, 60), events(rng, 150, first=60)
    other = events(rng, 0 if seed == 0 else 120, first=1000)
    save(tmp_path, "day-1", earlier, parts=1)
    source, tables = save(tmp_path, "day-2", left), {}
    files = {"self": {}, "other": {"files": save(tmp_path, "other", other)}}
    files["overlapping"] = {"files": [f"{tmp_path}/day-1-*", f"{tmp_path}/day-2-[02]*"]}
    right = {"self": left, "other": other, "overlapping": [*earlier, *left[:50], *left[100:]]}
    joins, features = {}, {}
    for number, kind in enumerate([*files] * 3):
        name, join = f"j{number}", random_join(rng, kind != "other")
        joins[name], tables[name] = join | files[kind], kind
        for key in expected_of([], join):
            features[f"{name} {key}"] = (
                key.replace("_.", f"{name}.") if "(" in key else f"{name}.{key}"
            )
    form = [LocalExchange, ShuffleExchange][seed % 2]
    job = prepared(
        tmp_path, form, source={"files": source}, join=joins, features=features, labels=[*features]
    )
    assert bool(job.plan.joining.lanes) == (strategy == "sorted")
    for row, found in zip(left, features_of(job), strict=True):
        for name, join in joins.items():
            matches = matches_of(row, right[tables[name]], join, tables[name] != "other")
            for key, value in expected_of(matches, join).items():
                is_float = value is not None and key.endswith(("v", "v)"))
                wanted = pytest.approx(value, rel=1e-6, nan_ok=True) if is_float else value
                assert found[f"{name} {key}"] == wanted, (row, join, key)


@pytest.mark.parametrize("ties", [{}, {"ties": "input_order"}])
@pytest.mark.parametrize("directions", [("after", "before"), ("before", "after")])
def test_self_joins_that_share_a_sort_match_a_loop(tmp_path, strategy, directions, ties):
    left = events(np.random.default_rng(0), 300)
    joins = {way: {"by": "k", way: {"t": "t"}, "rows": "all"} | ties for way in directions}
    features = {way: f"{way}.id" for way in directions}
    source = {"files": save(tmp_path, "left", left)}
    job = prepared(
        tmp_path, LocalExchange, source=source, join=joins, features=features, labels=[*features]
    )
    for row, found in zip(left, features_of(job), strict=True):
        for way, join in joins.items():
            assert found[way] == [match["id"] for match in matches_of(row, left, join, True)]


@pytest.mark.parametrize("direction", ["as_of", "before", "after"])
def test_look_ups_and_times_match_pandas(tmp_path, strategy, direction):
    rng = np.random.default_rng(0)

    def table(count):
        minutes = pd.to_timedelta(rng.integers(0, 300, count), "min")
        keys = {"a": rng.integers(0, 5, count), "b": rng.choice(["x", "y"], count)}
        return pd.DataFrame(keys | {"t": pd.Timestamp("2024") + minutes, "id": range(count)})

    left, right = table(300), table(200)
    names = pd.DataFrame({"code": [3.0, 0.0, 1.0], "name": ["c", "a", "b"]})
    for stem, frame in {"left": left, "right": right, "names": names}.items():
        frame.to_parquet(tmp_path / f"{stem}.parquet")
    join = {
        "near": {"files": tmp_path / "right.parquet", "by": ["a", "b"], "within": "10m"},
        "known": {"files": tmp_path / "names.parquet", "by": {"a": "code"}},
    }
    join["near"][direction] = "t"
    features = {"near": "near.id", "name": "known.name"}
    source = {"files": tmp_path / "left.parquet"}
    job = prepared(tmp_path, source=source, join=join, features=features, labels="near")
    found = pd.DataFrame(features_of(job))
    expected = pd.merge_asof(
        *(frame.sort_values("t", kind="stable") for frame in (left, right)),
        on="t",
        by=["a", "b"],
        direction="forward" if direction == "after" else "backward",
        allow_exact_matches=direction == "as_of",
        tolerance=pd.Timedelta("10min"),
    )
    np.testing.assert_array_equal(found.near, expected.sort_values("id_x").id_y)
    named = left.merge(names.astype({"code": int}), "left", left_on="a", right_on="code")
    assert found.name.fillna(b"").tolist() == [name.encode() for name in named.name.fillna("")]


def test_totals_keep_their_digits_and_build_no_lists(tmp_path, strategy):
    values = 1e9 + np.random.default_rng(0).normal(size=400) / 100
    values[[20, 100, 200, 202]], values[300:330] = [1e30, np.inf, np.inf, -np.inf], 1e9 + 0.1
    pq.write_table(pa.table({"t": range(400), "v": values}), tmp_path / "a.parquet")
    totals = {"row_sum": np.sum, "row_mean": np.mean, "row_std": lambda x: np.std(x - x[0])}
    job = prepared(
        tmp_path,
        source={"files": tmp_path / "a.parquet"},
        join={"past": {"before": "t", "rows": 13}},
        features={name: f"{name}(past.v)" for name in totals},
    )
    assert job.plan.joins[0].columns == {}
    found = pd.DataFrame(features_of(job))[1:]
    for name, total in totals.items():
        with np.errstate(all="ignore"):
            expected = [total(values[max(row - 13, 0) : row]) for row in range(1, 400)]
        np.testing.assert_allclose(found[name], expected, rtol=2e-7)


def test_right_lists_and_tensors_come_whole(tmp_path, strategy):
    right = {
        "k": [1, 2, 3],
        "tags": [["a", "bc"], [], None],
        "point": pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.int8(), 2)),
    }
    pq.write_table(pa.table(right), tmp_path / "b.parquet")
    pq.write_table(pa.table({"k": [3, 9, 1, None, 2]}), tmp_path / "a.parquet")
    table = {"files": tmp_path / "b.parquet", "by": "k"}
    job = prepared(
        tmp_path,
        source={"files": tmp_path / "a.parquet"},
        join={"one": table, "many": table | {"rows": "all"}},
        features={"tags": "one.tags", "point": "one.point", "points": "many.point"},
    )
    found = pa.Table.from_pylist(features_of(job), None).select(["tags", "point", "points"])
    assert found.to_pydict() == {
        "tags": [None, None, [b"a", b"bc"], None, []],
        "point": [[5, 6], None, [1, 2], None, [3, 4]],
        "points": [[[5, 6]], [], [[1, 2]], [], [[3, 4]]],
    }
