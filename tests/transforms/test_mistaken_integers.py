"""Integers that would pass for something else: a date for seconds, or padding for an id."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardmill.core.errors import DataError, SpecError
from shardmill.core.rows import RowError
from tests.jobs import read_split, run_job
from tests.transforms.fitting import compute


def test_a_date_is_not_taken_for_seconds(tmp_path):
    (tmp_path / "days.csv").write_text("day\n20240131\n")
    source, features = {"files": str(tmp_path / "days.csv")}, {"year": "year(day)"}
    with pytest.raises(DataError, match=r'"%Y%m%d" under source\.time_format'):
        run_job(tmp_path / "out", source, features=features)
    run_job(tmp_path / "out", source | {"time_format": {"day": "%Y%m%d"}}, features=features)
    assert read_split(tmp_path / "out", "train").year.tolist() == [2024]
    assert compute('year(x, unit="s")', {"x": [20240131]}) == [1970]
    assert compute("year(x)", {"x": [0, 20217600, 1706659200]}) == [1970, 1970, 2024]


def test_a_vocabulary_tells_the_largest_uint64_from_minus_one():
    data = {"id": np.array([2**64 - 1, 7, 7], np.uint64), "signed": [-1, -1, 7]}
    assert compute("vocabulary(id, over=signed)", data) == [-1, 1, 1]
    assert compute("vocabulary(signed, over=[id, signed])", data) == [1, 1, 0]


@pytest.mark.parametrize(
    ("number", "spelling"), [(202403, "%Y%m"), (20240331, "%Y%m%d"), (202403310930, "%Y%m%d%H%M")]
)
def test_no_spelling_of_a_date_is_taken_for_seconds(tmp_path, number, spelling):
    pq.write_table(pa.table({"day": [number]}), tmp_path / "days.parquet")
    source, features = {"files": str(tmp_path / "days.parquet")}, {"month": "month(day)"}
    with pytest.raises(DataError, match=f'"{spelling}" under source.time_format'):
        run_job(tmp_path / "out", source, features=features)
    run_job(tmp_path / "out", source | {"time_format": {"day": spelling}}, features=features)
    assert read_split(tmp_path / "out", "train").month.tolist() == [3]

    floats = {"x": [float(number)]}  # As pandas saves integers that have gaps.
    with pytest.raises(RowError, match="take it apart") as raised:
        compute("month(x)", floats)
    assert compute(re.search("as in (.*) for the month", raised.value.cause)[1], floats) == [3]
    assert compute("year(x + 0.5)", {"x": [20240331]}) == [1970]


@pytest.mark.parametrize("function", ["pad({}, 3)", "chunks({}, 3)[0]"])
@pytest.mark.parametrize(
    ("ids", "advised"),
    [
        ("vocabulary(words)", "vocabulary(words, reserve=1)"),
        ("concat(7, vocabulary(words)[:1])", "concat(7, vocabulary(words, reserve=1)[:1])"),
        ("hash_bucket(words, 1)", "hash_bucket(words, 1) + 1"),
        ("bucketize(sizes, 2)", "bucketize(sizes, 2) + 1"),
        ('lookup(words, ["a", "b"])', 'lookup(words, ["[PAD]", "a", "b"])'),
    ],
)
def test_padding_is_no_real_id(function, ids, advised):
    data = {"words": [["a", "b"]], "sizes": [[1, 2]]}
    with pytest.raises(SpecError, match="the padding 0 is also an id of"):
        compute(function.format(ids), data)
    (padded,) = compute(function.format(advised), data)
    assert [item == 0 for item in padded] == [False, False, True]
    assert compute(function.format(ids).replace(", 3)", ", 3, value=-1)"), data)[0][2] == -1
