"""Reruns, appends and `fitted`, on a dataset from before a correction."""

import json
from dataclasses import replace
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardmill
from shardmill.core.errors import SpecError
from shardmill.dataset.manifest import Manifest
from shardmill.etl.identity import fingerprint, plan_run
from shardmill.etl.plan import make_plan
from shardmill.io.formats.arrow.parquet import ParquetFormat
from shardmill.io.formats.format import Format
from shardmill.transforms.expressions import registry
from tests.jobs import read_split

HALVES = {"train": 0.5, "val": 0.5}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def job(files, out="out", source=(), **spec):
    return {"source": {"files": files, **dict(source)}, "output": {"path": out}, **spec}


def run(spec, **options):
    return shardmill.run(spec, workers=1, **options)


def opened(spec):
    return shardmill.Spec(**spec).relative_to(shardmill.Spec(**spec).folder)


def edit_json(path, edit):
    content = json.loads(path.read_text())
    edit(content)
    path.write_text(json.dumps(content))


def as_released(dataset, spec):
    """Give a dataset the first release's fit, and a digest of nodes as its `program`."""
    plan, inputs, intent = plan_run(opened(spec), None, None)

    def edit_manifest(manifest):
        manifest["program"] = "0" * 64
        released = replace(intent, program=manifest["program"])
        manifest["partitions"]["base"]["fingerprint"] = fingerprint(plan, inputs, released)

    def edit_fit(state):
        state["format_version"] = 1
        del state["results"], state["misread"]

    edit_json(dataset / "manifest.json", edit_manifest)
    edit_json(dataset / Manifest.read(dataset).fitted / "state.json", edit_fit)


@pytest.mark.parametrize("is_released", [False, True])
def test_a_correction_neither_changes_nor_blocks_a_dataset(tmp_path, monkeypatch, is_released):
    for day in (1, 2):
        rows = pd.DataFrame({"day": day, "n": range(40), "x": [0.5, 1, 2, 9] * 10, "shop": "a"})
        rows.to_csv(f"{day}.csv", index=False)
    (tmp_path / "shops.txt").write_text("a\nb\n")
    spec = {
        "filter": "z_score(x) < 1.2",
        "split": {"by": "cross(n, n // 2)", "fractions": HALVES},
        "features": {
            "day": "day",
            "n": "n",
            "z": "z_score(x)",
            "shop": "lookup(shop, file='shops.txt')",
        },
    }
    first = run(job("1.csv", **spec))
    if is_released:
        as_released(tmp_path / "out", job("1.csv", **spec))
    monkeypatch.setitem(registry.FUNCTIONS, "z_score", registry.FUNCTIONS["min_max"])
    monkeypatch.setitem(registry.FUNCTIONS, "cross", registry.FUNCTIONS["stack"])

    assert run(job("1.csv", **spec)).runs == first.runs
    appended = run(job("2.csv", **spec), append="2")
    assert run(job("2.csv", **spec), append="2").runs == appended.runs
    run(job("2.csv", "other", fitted="out", **spec))
    for split in HALVES:
        rows, other = (read_split(name, split).sort_values("n") for name in ("out", "other"))
        values = [part[["n", "z"]].values.tolist() for _, part in rows.groupby("day")]
        assert values[0] == values[1] == other[["n", "z"]].values.tolist()
        assert rows.z.min() < 0

    (tmp_path / "shops.txt").write_text("b\na\n")
    for append in (None, "2"):
        with pytest.raises(SpecError, match="a `lookup` file"):
            run(job(f"{append or 1}.csv", **spec), append=append)
    run(job("1.csv", **spec), overwrite=True)
    assert read_split("out", "train").z.min() == 0


def test_decimal_keys_of_the_first_release_are_refused_with_steps_that_work(tmp_path):
    prices = pa.array([Decimal(cents) / 100 for cents in range(200)], pa.decimal128(9, 2))
    for day in (1, 2):
        pq.write_table(pa.table({"n": range(200), "price": prices}), f"{day}.parquet")
    spec = {"split": {"by": "price", "fractions": HALVES}, "features": {"n": "n", "p": "price"}}
    first = run(job("1.parquet", **spec))
    as_released(tmp_path / "out", job("1.parquet", **spec))

    assert run(job("1.parquet", **spec)).runs == first.runs
    with pytest.raises(SpecError, match=r"price holds decimals.*--overwrite.*`cast`"):
        run(job("2.parquet", **spec), append="2")
    with pytest.raises(SpecError, match="price holds decimals"):
        run(job("2.parquet", "other", fitted="out", **spec))
    by_row = spec | {"split": {"by": "n", "fractions": HALVES}}
    assert not make_plan(opened(job("2.parquet", "other", fitted="out", **by_row)))[0].moved_keys

    pq.write_table(pa.table({"n": range(200), "price": prices.cast(pa.float64())}), "cast.parquet")
    assert "2" in run(job("cast.parquet", **spec), append="2").partitions
    run(job("1.parquet", **spec), overwrite=True)
    run(job("2.parquet", **spec), append="2")
    assert set(read_split("out", "val").n.value_counts()) == {2}


def test_a_quoted_missing_word_cannot_move_a_row_of_a_released_dataset(tmp_path):
    lines = "n,land\n" + "".join(f'{n},"NA"\n{n},FR\n' for n in range(20))
    for day in (1, 2):
        (tmp_path / f"{day}.csv").write_text(lines)
    spec = {"split": {"fractions": HALVES}, "features": {"n": "n"}}
    missing = {"csv": {"missing": ["NA"]}}
    run(job("1.csv", source=missing, **spec))
    as_released(tmp_path / "out", job("1.csv", source=missing, **spec))
    with pytest.raises(SpecError, match=r'land holds a word such as "NA".*csv.missing'):
        run(job("2.csv", **spec), append="2")
    partitions = run(job("2.csv", source=missing, **spec), append="2").partitions
    assert partitions["2"].rows.written == partitions["base"].rows.written


@pytest.mark.parametrize(
    ("odd", "mended", "message"),
    [('"NA"', "NA", "holds a word such as"), ("FR\t", '"FR\t"', "ends in tabs")],
)
def test_a_value_that_would_move_a_key_is_found_in_any_row(
    tmp_path, monkeypatch, odd, mended, message
):
    monkeypatch.setattr(Format, "sampled_files", 1)
    lines = "n,land\n" + "".join(f"{n},FR\n" for n in range(20))
    for name, last in {"1.csv": "", "2a.csv": "", "2b.csv": f"20,{odd}\n"}.items():
        (tmp_path / name).write_text(lines + last)
    by = "land" if "\t" in odd else "fill_missing(land, '')"
    spec = {"split": {"by": [by, "n"], "fractions": HALVES}, "features": {"n": "n"}}
    run(job("1.csv", **spec))
    run(job("2?.csv", "new", fitted="out", **spec))
    as_released(tmp_path / "out", job("1.csv", **spec))
    with pytest.raises(SpecError, match=rf"2b\.csv, line 22: land {message}"):
        run(job("2?.csv", **spec), append="2")
    (tmp_path / "2b.csv").write_text(f"{lines}20,{mended}\n")
    assert run(job("2?.csv", **spec), append="2").rows.read == 61


def test_decimal_keys_are_found_in_a_file_outside_the_sample(tmp_path, monkeypatch):
    monkeypatch.setattr(ParquetFormat, "sampled_files", 1)
    prices = pa.array([Decimal(cents) / 100 for cents in range(200)], pa.decimal128(9, 2))
    for name in ("1", "2a", "2b"):
        column = prices if name == "2b" else prices.cast(pa.float64())
        pq.write_table(pa.table({"price": column}), f"{name}.parquet")
    spec = {"split": {"by": "price", "fractions": HALVES}, "features": {"p": "price"}}
    run(job("1.parquet", **spec))
    as_released(tmp_path / "out", job("1.parquet", **spec))
    with pytest.raises(SpecError, match="price holds decimals"):
        run(job("2?.parquet", **spec), append="2")


def test_a_date_is_a_time_unless_the_schema_or_the_fit_says_bytes(tmp_path):
    for name in ("1.csv", "2.csv"):
        (tmp_path / name).write_text(
            "n,day\n" + "".join(f"{n},{n} Jan 2024\n" for n in range(1, 31))
        )
    with pytest.raises(SpecError, match=r"declare it bytes under source\.schema"):
        run(job("1.csv", features={"day": "tokens(day)"}))
    spec = {"split": {"by": "lower(day)", "fractions": HALVES}, "features": {"n": "n"}}
    run(job("1.csv", source={"schema": {"day": "bytes"}}, **spec))
    expected = sorted(read_split("out", "val").n)

    run(job("2.csv", "other", fitted="out", **spec))
    assert sorted(read_split("other", "val").n) == expected
    run(job("2.csv", **spec), append="2")
    assert sorted(read_split("out", "val").n) == sorted(expected * 2)
    with pytest.raises(SpecError, match='input column n was "int64", and is now "float64"'):
        run(job("2.csv", source={"schema": {"n": "float64"}}, **spec), append="2")


def test_folders_that_gave_no_column_give_none_to_an_append(tmp_path):
    for day, folder in ((1, "shop=a"), (2, "shop=b"), (3, "shop=b/till=1")):
        (tmp_path / f"{day}/{folder}").mkdir(parents=True)
        (tmp_path / f"{day}/{folder}/rows.csv").write_text(f"n\n{day}\n")
    run(job("1", source={"ignore": "shop"}))
    assert list(run(job("2"), append="2").features) == ["n"]
    with pytest.raises(SpecError, match="input column till was not set"):
        run(job("3"), append="3")
