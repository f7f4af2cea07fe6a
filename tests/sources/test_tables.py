"""Delta, Iceberg and Hudi tables."""

import json
import sys
from datetime import datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake

from shardmill import DataError, SpecError
from shardmill.io.storage import files
from tests.gcs import gcs, gcs_emulator  # noqa: F401
from tests.sources.reading import read, write


@pytest.fixture
def delta(tmp_path):
    """A table after a delete, a checkpoint and an append."""
    path = tmp_path / "lake/sales"
    rows = pa.table(
        {
            "v": [0, 1, 2, 3],
            "shop": ["7", "7", "50% a/b", None],
            "at": [datetime(2024, 1, 31, 10)] * 4,
        }
    )
    changes = {"delta.enableChangeDataFeed": "true"}
    write_deltalake(path, rows[:3], partition_by=["shop", "at"], configuration=changes)
    DeltaTable(path).delete("v = 1")
    DeltaTable(path).create_checkpoint()
    write_deltalake(path, rows[3:], mode="append")
    return path


def rows_of(result):
    return sorted(zip(*(result.columns[name] for name in ("v", "shop", "at")), strict=True))


def test_a_delta_table_gives_its_live_rows(delta, gcs, caplog):  # noqa: F811
    at = datetime(2024, 1, 31, 10)
    expected = [(0, b"7", at), (2, b"50% a/b", at), (3, None, at)]
    for path in filter(lambda path: path.is_file(), delta.rglob("*")):
        files.write_bytes(f"{gcs.root}/{path.relative_to(delta)}", path.read_bytes())
    for folder in (delta, f"{delta}/", delta.parent, delta.parent / "s*", gcs.root):
        assert rows_of(read(folder)) == expected
    assert rows_of(read(delta, format="delta")) == expected
    assert "reaches into" not in caplog.text


def test_partition_columns_have_the_tables_types(delta):
    DeltaTable(delta).delete("v > 0")
    assert read(delta).columns["shop"] == [b"7"]
    DeltaTable(delta).delete()
    with pytest.raises(DataError, match="no rows in the Delta table"):
        read(delta)


@pytest.mark.parametrize("inner", ["**/*.parquet", "shop=7", "*"])
def test_a_glob_into_a_delta_table_warns(delta, inner, caplog):
    assert 1 in read(delta / inner).columns["v"]
    assert f"reaches into a Delta table, {delta}, and so reads deleted" in caplog.text


def commit(path, *actions):
    version = DeltaTable(path).version() + 1
    write(path / f"_delta_log/{version:020}.json", "\n".join(map(json.dumps, actions)))


def test_deletion_vectors_are_refused_once_they_are_used(tmp_path):
    enabled = {"delta.enableDeletionVectors": "true"}
    write_deltalake(tmp_path, pa.table({"v": [1, 2]}), configuration=enabled)
    assert read(tmp_path).columns == {"v": [1, 2]}
    (file,) = tmp_path.glob("*.parquet")
    vector = {"storageType": "u", "pathOrInlineDv": "ab^-aqEH.-t@S}K{vb[*k^", "offset": 4}
    entry = {"path": file.name, "dataChange": True}
    added = {"partitionValues": {}, "size": file.stat().st_size, "modificationTime": 1}
    added["deletionVector"] = vector | {"sizeInBytes": 40, "cardinality": 1}
    commit(tmp_path, {"remove": entry}, {"add": entry | added})
    with pytest.raises(DataError, match="Delta table with deletion vectors"):
        read(tmp_path)
    DeltaTable(tmp_path).create_checkpoint()
    with pytest.raises(DataError, match="Delta table with deletion vectors"):
        read(tmp_path)


def test_column_mapping_is_refused(tmp_path):
    mapped = {"delta.columnMapping.mode": "name"}
    write_deltalake(tmp_path, pa.table({"v": [1]}), configuration=mapped)
    with pytest.raises(DataError, match="Delta table with column mapping"):
        read(tmp_path)


def test_a_delta_table_that_cannot_be_read(delta, monkeypatch):
    next(delta.glob("shop=__HIVE*/*/*.parquet")).unlink()
    with pytest.raises(DataError, match="is missing, though the Delta table"):
        read(delta)
    write(delta / f"_delta_log/{3:020}.json", "{oops")
    with pytest.raises(DataError, match="its Delta log cannot be read"):
        read(delta)
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(SpecError, match=r"install shardmill\[delta\]"):
        read(delta)


@pytest.mark.parametrize(
    ("kind", "marker"),
    [("Iceberg", "metadata/00001-a.metadata.json"), ("Hudi", ".hoodie/hoodie.properties")],
)
def test_other_tables_are_refused_by_name(tmp_path, caplog, kind, marker):
    write(tmp_path / "table" / marker, "{}")
    pq.write_table(pa.table({"v": [1]}), write(tmp_path / "table/data/2024/a.parquet", ""))
    for folder in (tmp_path, tmp_path / "table"):
        with pytest.raises(DataError, match=f"table is an? {kind} table, which is not supported"):
            read(folder)
    assert read(tmp_path / "table/data/*/*.parquet").columns == {"v": [1]}
    assert f"{kind} table" in caplog.text
