"""`init` and `inspect` on wide tables, folders of tables, and partitioned ones."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from deltalake import write_deltalake

import shardmill
from tests.sources.reading import read, write


def spec_in(name):
    return yaml.safe_load(Path(name).read_text())


def test_a_wide_table_becomes_a_few_features(cli, table_of):
    rng, rows = np.random.default_rng(0), 45
    counts = {f"i{n}": rng.integers(2, 9, rows).astype(float) for n in range(13)}
    counts["i3"][0], counts["i4"] = np.nan, rng.integers(0, 2, rows)
    categories = {f"c{n}": rng.choice(list("abcd"[: 2 + n % 3]), rows) for n in range(26)}
    flags = {f"is {word}[1]": rng.integers(0, 2, rows) for word in ("new", "red", "big", "old")}
    frame = pd.DataFrame({"id": range(rows), "click": [0, 1, 0] * 15} | counts | categories | flags)
    frame.to_csv("clicks.csv", index=False)
    cli("init", "clicks.csv", "--label", "click")
    features = spec_in("clicks.yaml")["features"]
    assert list(features) == ["click", "dense", "*_id", "flags"]
    assert features["dense"] == 'stack(fill_missing(z_score(cols("i[0-9]*")), 0))'

    shardmill.run("clicks.yaml", workers=1)
    made, numbers = read("out/clicks").columns, frame[list(counts)]
    expected = ((numbers - numbers.mean()) / numbers.std(ddof=0)).fillna(0)
    np.testing.assert_allclose(np.sort(made["dense"], 0), np.sort(expected, 0), atol=1e-5)
    assert sorted(made["flags"]) == sorted(frame[list(flags)].values.tolist())
    sizes = {f"{name}_id": [str(frame[name].nunique() + 1)] for name in categories}
    assert table_of(cli("inspect", "out/clicks").output, "Cardinalities") == sizes


@pytest.mark.parametrize("other", ["id,title,price", "carrier,seats", "id"])
def test_unrelated_tables_are_not_stacked(cli, other):
    write(Path("data/users.csv"), "id,title,age\n1,x,2\n")
    write(Path("data/other.csv"), f"{other}\n{'a,' * other.count(',')}3\n")
    assert "different tables; name only the files of one" in cli("init", "data", code=2).output
    assert not Path("data.yaml").exists()
    write(Path("data/other.csv"), "title,id\nx,1\n")
    cli("init", "data")


def test_init_inside_a_partitioned_table_keeps_its_columns(cli):
    frame = pd.DataFrame({"v": [1.0, 2.0, 4.0], "city": ["San Remo", "Oslo", "Oslo"]})
    frame.to_parquet("hive", partition_cols=["city"])
    write_deltalake("delta", frame, partition_by=["city"])
    for folder in ("hive", "delta"):
        cli("init", folder, "-o", f"{folder}/job.yaml")
        assert set(spec_in(f"{folder}/job.yaml")["features"]) == {"v", "city"}
        assert "reaches into" not in cli("plan", f"{folder}/job.yaml").output


def test_init_ignores_what_is_unsupported(cli):
    pq.write_table(pa.table({"v": range(60), "odd": [[[{"x": 1}]]] * 60, "w": [1] * 60}), "a.pq")
    cli("init", "a.pq", "--source", "ignore=w")
    assert spec_in("a.yaml")["source"]["ignore"] == ["w", "odd"]
    cli("plan", "a.yaml")


def test_the_first_rows_may_come_from_several_batches(cli, table_of):
    write(Path("data/a.csv"), "v\n1\n2")
    write(Path("data/b.csv"), "v\n3\n4")
    shown = table_of(cli("inspect", "data", "--rows", 3).output, "First rows")
    assert shown == {"v": ["int64", "1", "2", "3"]}


@pytest.mark.parametrize("command", ["init", "inspect"])
@pytest.mark.parametrize(
    ("flag", "names", "rows"),
    [("csv.header_line=1", ["state", "2022"], 2), ("csv.names=a,b", ["a", "b"], 3)],
)
def test_the_flags_advised_for_an_unclear_header_work(cli, command, flag, names, rows):
    write(Path("lean.csv"), "state,2022\nOhio,-12.5\nUtah,-26.25\n")
    assert f"--source {flag}" in cli(command, "lean.csv", code=3).output
    assert f"from all {rows} rows" in cli(command, "lean.csv", "--source", flag).output
    if command == "init":
        source = shardmill.ReadSource(**spec_in("lean.yaml")["source"])
        assert source.schema.names == names
        cli("plan", "lean.yaml")
