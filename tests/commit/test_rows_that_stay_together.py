"""Listed keys, duplicates and overlapping windows, each of which could cross between splits."""

import pandas as pd
import pyarrow as pa
import pytest

import shardmill
from shardmill.core.errors import SpecError
from shardmill.core.rows import Rows
from shardmill.core.schema import ROW_ID, ColumnType
from shardmill.spec.rows import RowsSpec
from shardmill.transforms.compiler import compile_program
from shardmill.transforms.window_overlaps import WindowOverlaps
from tests.jobs import read_split

HALVES = {"train": 0.5, "val": 0.5}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(source, append=None, out="out", **spec):
    source = {"files": source} if isinstance(source, str) else source
    spec = {"source": source, "output": {"path": out}, **spec}
    return shardmill.run(spec, append=append, workers=1)


def save(path, **columns):
    pd.DataFrame(columns).to_csv(path, index=False)


def test_a_misspelt_key_of_a_group_is_refused():
    save("rows.csv", subject=["ann", "bob", "cy", "dee"], x=[1, 2, 3, -1])
    with pytest.raises(SpecError, match=r"lists 'Bob' for val, but subject is that in no row"):
        run("rows.csv", split={"by": "subject", "groups": {"val": ["ann", "Bob"]}})
    run("rows.csv", filter="x > 0", split={"by": "subject", "groups": {"val": ["bob", "dee"]}})
    assert list(read_split("out", "val").x) == [2]


def test_a_group_may_list_the_keys_of_later_appends():
    split = {"by": "subject", "groups": {"val": ["ann", "cy"]}}
    for day, subjects in enumerate((["ann", "bob"], ["bob", "cy"])):
        save(f"{day}.csv", subject=subjects, day=day)
        run(f"{day}.csv", str(day), split=split)
    assert set(shardmill.read("out", "val")["subject"].to_pylist()) == {"ann", "cy"}
    shardmill.drop_partitions("out", "1")
    assert shardmill.read("out", "val").num_rows == 1
    run("0.csv", out="scored", fitted="out", split=split)
    assert shardmill.read("scored", "val").num_rows == 1


@pytest.mark.parametrize("how", ["appends", "fitted"])
def test_a_split_whose_listed_key_never_came_is_not_read_unawares(how, caplog):
    split = {"by": "subject", "groups": {"val": ["ann", "Bob"]}}
    for day in "12":
        save(f"{day}.csv", subject=["ann", "bob"], day=day)
    if how == "appends":
        run("1.csv", "1", split=split)
        manifest = run("2.csv", "2", split=split)
    else:
        run("1.csv", out="first")
        manifest = run("2.csv", fitted="first", split=split)
    assert "lists 'Bob' for val" in caplog.text
    with pytest.raises(SpecError, match=r"lists 'Bob' for val.*name their `partitions`"):
        shardmill.batches("out", "val", batch_size=1)
    assert shardmill.read("out", "val", partitions=list(manifest.partitions)).num_rows


@pytest.mark.parametrize("kind", ["timestamp", "bytes"])
def test_held_out_rows_that_train_has_passed_are_not_read_unawares(kind):
    def append(day, test_from):
        source = {"files": f"{day}.csv", "schema": {"day": kind}}
        run(source, str(day), split={"where": {"test": f'day >= "2024-01-0{test_from}"'}})

    def days(split, **options):
        return shardmill.read("out", split, **options)["n"].to_pylist()

    for day in (1, 3, 5):
        save(f"{day}.csv", day=[f"2024-01-0{day}", f"2024-01-0{day + 1}"], n=[day, day + 1])
    append(1, test_from=2)
    append(3, test_from=4)
    with pytest.raises(SpecError, match=r"test rows of partition '1'.*partitions=\['3'\]"):
        days("test")
    with pytest.raises(SpecError, match="name their `partitions`"):
        shardmill.convert("out", "copy")
    assert shardmill.convert("out", "copy", partitions="3") == {"train": 1, "test": 1}
    with pytest.raises(SpecError, match="a `split` of its own"):
        run("out", out="next")
    assert run("out", out="next", split={"where": {"test": "n > 3"}}).rows.written["test"] == 1
    assert days("test", partitions=["3"]) == [4] and sorted(days("train")) == [1, 3]
    append(1, test_from=4)
    append(5, test_from=3)  # Another bound, by which train stays behind.
    assert sorted(days("test")) == [4, 5, 6]


@pytest.mark.parametrize(
    ("split", "column"),
    [({"by": "user", "fractions": HALVES}, "user"), ({"where": {"val": "day > 0"}}, "day")],
)
def test_an_append_is_refused_if_duplicates_could_be_in_two_splits(split, column):
    for day in (0, 1):
        save(f"{day}.csv", url=range(20), user=range(day, day + 20), day=day)
    run("0.csv", split=split, deduplicate="url")
    with pytest.raises(SpecError, match=f"add {column} to `deduplicate`"):
        run("1.csv", "1", split=split, deduplicate="url")
    assert "1" in run("1.csv", "1", split=split, deduplicate=["url", column]).partitions


def test_a_join_to_earlier_days_drops_the_duplicates_of_other_partitions():
    seen = {"seen": {"files": "*.csv", "by": "url", "before": "day"}}
    for day, urls in enumerate(("abb", "bcc")):
        save(f"{day}.csv", url=list(urls), day=day)
        spec = {"join": seen, "filter": "is_missing(seen.day)", "features": {"url": "url"}}
        run(f"{day}.csv", str(day), deduplicate="url", **spec)
    assert sorted(read_split("out", "train").url) == [b"a", b"b", b"c"]


def test_duplicates_in_given_splits_need_one_run():
    for name in ("train", "val"):
        save(f"{name}.csv", url=[name, "shared"])
    source = {"files": {"train": "train.csv", "val": "val.csv"}}
    with pytest.raises(SpecError, match="in one run, without --append"):
        run(source, "1", deduplicate=True)
    assert run(source, deduplicate=True).rows.written == {"train": 1, "val": 2}


def test_a_key_that_changes_within_a_recording_cannot_part_overlapping_windows():
    save("rows.csv", x=range(400), subject=[row // 40 for row in range(400)])
    source = {"files": "rows.csv", "window": {"size": 10, "stride": 2}}
    split = {"by": "subject[0]", "fractions": HALVES}
    with pytest.raises(SpecError, match=r"changes within a recording.*subject\[0\] == subject"):
        run(source, split=split)
    run(source, split=split, filter="subject[0] == subject[-1]")
    train, val = (set(read_split("out", name).x.explode()) for name in ("train", "val"))
    assert train and val and train.isdisjoint(val)


@pytest.mark.parametrize(("end", "explodes"), [(0, False), (-1, False), (-1, True)])
def test_train_loses_the_windows_that_overlap_held_out_ones(end, explodes):
    pd.DataFrame({"x": range(400)}).to_parquet("rows.parquet", row_group_size=50)
    steps = [{"columns": {"part": "x"}}, {"explode": "part"}] if explodes else []
    source = {"files": "rows.parquet", "window": {"size": 10, "stride": 2}, "steps": steps}
    where = {"test": f"x[{end}] >= 300", "val": f"x[{end}] >= 200"}
    features = {"x": "x", "last": "x[-1] == max(x[-1])"}
    manifest = run(source, split={"where": where}, features=features)

    windows = [range(start, start + 10) for start in range(0, 391, 2)]
    taken, dropped = set(), 0
    for name, low, high in (("test", 300, 400), ("val", 200, 300), ("train", 0, 200)):
        claimed = [window for window in windows if low <= window[end] < high]
        expected = [window[0] for window in claimed if taken.isdisjoint(window)]
        written = read_split("out", name)
        assert sorted({x[0] for x in written.x}) == expected
        taken.update(*claimed)
        dropped += len(claimed) - len(expected)
    assert written["last"].any()  # Statistics do not see the dropped windows either.
    assert manifest.rows.filtered["window overlaps a held-out one"] == dropped * 10**explodes


def test_a_key_that_changes_at_a_batchs_edge_is_found():
    spec = RowsSpec(split={"by": "subject", "groups": {"val": [1]}})
    program = compile_program(spec, {"subject": ColumnType("int64")}, read_lines=list)
    windows = WindowOverlaps(program, size=10, id_column=None)

    def stretches(subject, start):
        rows = Rows.from_arrow(pa.record_batch({"subject": [subject], ROW_ID: [start]}))
        return windows.stretches([program.split(rows)])

    with pytest.raises(SpecError, match="changes within a recording"):
        windows.settle([stretches(1, 9), stretches(0, 0)])
    assert len(windows.settle([stretches(1, 10), stretches(0, 0)])) == 2


def test_exploded_or_grouped_windows_stay_together():
    for name in "abcdef":
        save(f"{name}.csv", x=range(80), subject=[row // 20 for row in range(80)])

    def source(*steps):
        window = {"size": 10, "stride": 2}
        return {"files": "*.csv", "pattern": "{name}.csv", "window": window, "steps": list(steps)}

    first = {"columns": {"first": "subject[0]", "top": "row_max(x)"}}
    split = {"by": "first", "groups": {"val": [1]}}
    with pytest.raises(SpecError, match="in a step before `explode`"):
        run(source(first, {"explode": "x"}), split=split)
    run(source({"filter": "subject[0] == subject[-1]"}, first, {"explode": "x"}), split=split)
    assert set(read_split("out", "train").x).isdisjoint(read_split("out", "val").x)

    group = {"group": {"by": ["name", "first"], "columns": {"top": "row_max(top)"}}}
    with pytest.raises(SpecError, match="after `group`"):
        run(source(first, group), out="grouped", split=split)
    run(source(first, group), out="grouped", split={"by": "name", "groups": {"val": ["a"]}})
    assert set(read_split("grouped", "val").name) == {b"a"}


def test_folders_add_no_feature_to_a_fit_that_passes_its_columns_through(tmp_path):
    (tmp_path / "raw/shop=a").mkdir(parents=True)
    save("raw/shop=a/rows.csv", n=[1, 2])
    run({"files": "raw", "ignore": "shop"})
    assert list(run("raw", out="again", fitted="out").features) == ["n"]
