import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from shardmill import SpecError
from tests.sources.examples import example
from tests.sources.reading import frame, read, read_any_cut, write

WRITERS = {
    "npy": np.save,
    "csv": lambda path, x: write(path, "x\n" + "".join(f"{v}\n\n" for v in x)),
    "jsonl": lambda path, x: write(path, "".join(f'{{"x": {v}}}\n' for v in x)),
    "parquet": lambda path, x: pq.write_table(pa.table({"x": x}), path, row_group_size=3),
    "tfrecord": lambda path, x: write(path, b"".join(frame(example(x=int(v))) for v in x)),
}


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize(("size", "stride"), [(1, 1), (5, 2), (4, None), (3, 7), (23, 1)])
def test_windows_stay_in_their_file_however_it_is_cut(tmp_path, suffix, size, stride):
    recordings = {1: np.arange(23), 2: np.arange(100, 102), 3: np.arange(200, 212)}
    for subject, rows in recordings.items():
        WRITERS[suffix](tmp_path / f"{subject}.{suffix}", rows)
    window = {"size": size, "stride": stride}
    result = read_any_cut(tmp_path, window=window, pattern="{subject}.*", sizes=[1, 60])
    assert result.types == {"x": f"int64[{size}]", "subject": "int64"}
    assert list(zip(*result.columns.values(), strict=True)) == [
        (values, subject)
        for subject, rows in recordings.items()
        if len(rows) >= size
        for values in sliding_window_view(rows, size)[:: stride or size].tolist()
    ]


def test_channels_follow_time(tmp_path):
    signal = np.arange(24.0).reshape(8, 3)
    np.save(tmp_path / "a.npy", signal)
    result = read_any_cut(tmp_path, window={"size": 4, "stride": 3})
    assert result.columns == {"x": [signal[:4].tolist(), signal[3:7].tolist()]}
    assert result.records == [0, 3]


def test_no_window_bridges_a_bad_row_or_hides_a_missing_value(tmp_path):
    path = write(tmp_path / "a.csv", "t,v\n0,a\n1,b\n2,\n3,d\nbroken\n5,f\n6,g\n7,h\n")
    result = read_any_cut(path, window={"size": 2, "stride": 1}, collect=True)
    assert result.columns["t"] == [[0, 1], [1, 2], [2, 3], [5, 6], [6, 7]]
    assert result.columns["v"] == [[b"a", b"b"], None, None, [b"f", b"g"], [b"g", b"h"]]
    assert result.faults == [(4, "wrong length")]


def test_lists_cannot_be_windowed(tmp_path):
    with pytest.raises(SpecError, match=r"'v' is int64\[\?\]"):
        read(write(tmp_path / "a.jsonl", '{"v": [1]}'), window={"size": 2})
