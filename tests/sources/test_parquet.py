from datetime import date, datetime
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardmill import DataError
from shardmill.io.formats.arrow import row_groups
from shardmill.io.formats.arrow.parquet import ParquetFormat
from shardmill.io.storage import files
from tests.sources.reading import read, read_any_cut, write

pytestmark = pytest.mark.quick


def save(path, columns, **options):
    pq.write_table(pa.table(columns), path, **options)
    return path


def test_types_nesting_and_row_groups(tmp_path):
    columns = {
        "n": pa.array([1, None, 3], pa.int16()),
        "kind": pa.array(["a", "b", None]).dictionary_encode(),
        "day": [date(2020, 1, 2), None, None],
        "price": [Decimal("1.25"), None, Decimal("2.50")],
        "embedding": [[1.0, 2.0], None, [3.0, 4.0]],
        "tokens": [[1], [], None],
        "points": [[[1, 2]], [[3, 4], [5, 6]], []],
        "fixed": pa.array([[1], [2], [3]], pa.list_(pa.uint8(), 1)),
        "user": [{"id": 1, "tags": ["x"]}, None, {"id": 3, "tags": []}],
        "boxes": [[{"w": 1}], None, [{"w": 2}, {"w": 3}]],
        "nothing": [None] * 3,
    }
    result = read_any_cut(save(tmp_path / "a.parquet", columns, row_group_size=1))
    assert {name: (result.types[name], values) for name, values in result.columns.items()} == {
        "n": ("int16", [1, None, 3]),
        "kind": ("bytes", [b"a", b"b", None]),
        "day": ("timestamp", [datetime(2020, 1, 2), None, None]),
        "price": ("float64", [1.25, None, 2.5]),
        "embedding": ("float64[2]", columns["embedding"]),
        "tokens": ("int64[?]", columns["tokens"]),
        "points": ("int64[?, 2]", columns["points"]),
        "fixed": ("uint8[1]", [[1], [2], [3]]),
        "user.id": ("int64", [1, None, 3]),
        "user.tags": ("bytes[?]", [[b"x"], None, []]),
        "boxes.w": ("int64[?]", [[1], None, [2, 3]]),
        "nothing": ("bytes", [None] * 3),
    }
    assert read(tmp_path / "a.parquet", names=[]).records == [0, 1, 2]


def test_shards_from_pandas_unify(tmp_path):
    pd.DataFrame({"id": [1, 2], "v": [1, 2]}, index=[5, 3]).to_parquet(tmp_path / "a.parquet")
    pd.DataFrame({"v": [2.5], "id": [3.0], "extra": ["x"]}).to_parquet(tmp_path / "b.parquet")
    pd.DataFrame({"v": []}).to_parquet(tmp_path / "c.parquet")
    write(tmp_path / "d.parquet", b"")
    expected = {"id": [1, 2, 3], "v": [1, 2, 2.5], "extra": [None, None, b"x"]}
    assert read(tmp_path).columns == expected


def test_large_ids_are_never_rounded(tmp_path):
    save(tmp_path / "a.parquet", {"id": [2**53 + 1]})
    save(tmp_path / "b.parquet", {"id": pa.array([2**64 - 1], pa.uint64())})
    assert read(tmp_path).columns == {"id": [2**53 + 1, 2**64 - 1]}
    save(tmp_path / "b.parquet", {"id": [0.5]})
    with pytest.raises(DataError, match=f"b.parquet, but int64 in .*a.parquet.*hold {2**53 + 1}"):
        read(tmp_path)


def test_a_file_outside_the_sample(tmp_path, monkeypatch):
    monkeypatch.setattr(ParquetFormat, "sampled_files", 1)
    save(tmp_path / "a.parquet", {"v": [1]})
    save(tmp_path / "b.parquet", {"v": [2.0], "late": [1]})
    assert read(tmp_path, names=["v"]).columns == {"v": [1, 2]}
    with pytest.raises(DataError, match=r"b.parquet has the column 'late', which would be lost"):
        read(tmp_path)
    save(tmp_path / "b.parquet", {"v": [2.5]})
    with pytest.raises(DataError, match=r"int64 in .*a.parquet, but float64 in .*b.parquet"):
        read(tmp_path)
    assert read(tmp_path, schema={"v": "float64"}).columns == {"v": [1, 2.5]}


def test_an_unsupported_column_matters_only_if_it_would_be_lost(tmp_path):
    pairs = pa.array([[("k", [1])]], pa.map_(pa.string(), pa.list_(pa.int64())))
    path = save(tmp_path / "a.parquet", {"v": [1], "pairs": pairs})
    assert read(path, names=["v"]).columns == {"v": [1]}
    with pytest.raises(
        DataError, match=r"is not supported: 'pairs' .* add 'pairs' to source.ignore"
    ):
        read(path)
    assert read(path, ignore="pairs").columns == {"v": [1]}


def test_rows_of_the_wrong_shape(tmp_path):
    rows = [[[1, 2]], [[1], [2, 3, 4]], [[1, None]], [None], [[5, 6]]]
    path = save(tmp_path / "a.parquet", {"v": rows}, row_group_size=2)
    result = read_any_cut(path, schema={"v": "int8[?, 2]"}, collect=True)
    assert result.columns == {"v": [[[1, 2]], [[5, 6]]]}
    assert result.faults == [(1, "wrong length"), (2, "wrong type"), (3, "wrong length")]


def test_damage_costs_a_row_group_or_a_file(tmp_path):
    path = tmp_path / "a.parquet"
    save(path, {"id": range(30)}, row_group_size=10, write_page_checksum=True)
    chunk, content = pq.read_metadata(path).row_group(1).column(0), bytearray(path.read_bytes())
    write(tmp_path / "b.parquet", content[:-20])
    content[chunk.dictionary_page_offset + chunk.total_compressed_size - 1] ^= 1
    write(path, content)
    with pytest.raises(DataError, match=r"a.parquet, record 10: damaged file: 10 rows"):
        read(path)
    with pytest.raises(DataError, match=r"b.parquet, record 0: damaged file: all its rows"):
        read(tmp_path / "b.parquet")
    result = read_any_cut(tmp_path, collect=True)
    assert result.columns["id"] == result.records == [*range(10), *range(20, 30)]
    assert result.faults == [(10, "damaged file"), (0, "damaged file")]
    divided = read(tmp_path, parts=4, collect=True)
    assert divided.columns == result.columns
    assert [(bad.record, bad.count) for bad in divided.rejected[:-1]] == [(10, 5), (15, 5)]


@pytest.mark.parametrize("names", [None, []])
@pytest.mark.parametrize("parts", [2, 7, 1000])
def test_workers_share_row_groups(tmp_path, monkeypatch, parts, names):
    monkeypatch.setattr(row_groups, "_MAX_BATCH_ROWS", 8)
    columns = {
        "id": list(range(60)),
        "word": [None if n % 7 == 0 else f"w{n % 3}" for n in range(60)],
        "list": [list(range(n % 4)) for n in range(60)],
        "pair": [{"a": n, "b": [n, -n]} for n in range(60)],
        "time": [datetime(2024, 1, 1, 0, n) for n in range(60)],
    }
    options = {"row_group_size": 50, "use_deprecated_int96_timestamps": True}
    path = save(tmp_path / "a.parquet", columns, **options)
    whole, divided = read(path, names=names), read(path, names=names, parts=parts)
    assert (whole.pieces, divided.pieces) == (1, min(parts, 60))
    assert divided.records == list(range(60)) and divided.columns == whole.columns


def test_a_failed_read_is_not_damage(tmp_path, monkeypatch):
    path, open_file = save(tmp_path / "a.parquet", {"v": [1]}), files.open_content

    def unplugged(size):
        raise OSError("the connection was lost")

    def open_unplugged(name):
        stream = open_file(name)
        stream.read = unplugged
        return stream

    monkeypatch.setattr(files, "open_content", open_unplugged)
    with pytest.raises(OSError, match="connection was lost"):
        read(path, collect=True)


def test_a_code_beyond_the_dictionary_is_damage(tmp_path):
    words = {"v": ["a", "b", "c"] * 1000}
    path = save(tmp_path / "a.parquet", words, compression="none", write_statistics=False)
    chunk, content = pq.read_metadata(path).row_group(0).column(0), bytearray(path.read_bytes())
    content[chunk.dictionary_page_offset + chunk.total_compressed_size - 20] = 0xFF  # Four 3s.
    write(path, bytes(content))
    with pytest.raises(DataError, match="damaged file"):
        read(path)
