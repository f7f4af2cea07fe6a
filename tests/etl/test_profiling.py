"""The profile of a run's inputs is what NumPy finds, however the rows are cut into batches."""

import numpy as np
import pyarrow as pa
import pytest

from shardmill.core.rows import Rows
from shardmill.etl.profiling import MAX_PROFILED, InputTally

ROWS = 600


def profile(table, batch_rows):
    rows = Rows.from_arrow(pa.record_batch(table))
    parts = np.array_split(np.arange(len(rows)), len(rows) // batch_rows)
    return sum((InputTally.of(rows.take(part)) for part in parts), InputTally()).columns()


@pytest.mark.parametrize("batch_rows", [7, 100, ROWS])
def test_each_kind_of_column(batch_rows):
    rng = np.random.default_rng(0)
    numbers, gaps = 1e9 + rng.normal(size=ROWS), rng.random(ROWS) < 0.25
    lengths, pixels = rng.integers(0, 4, ROWS), rng.integers(0, 256, (ROWS, 64), np.uint8)
    lists = [rng.normal(size=length) for length in lengths]
    table = {
        "null": pa.array(numbers, mask=gaps),
        "nan": np.where(gaps, np.nan, numbers),
        "flag": gaps,
        "text": ["x" * length for length in lengths],
        "list": lists,
        "image": pa.FixedSizeListArray.from_arrays(pixels.ravel(), 64),
        "time": pa.array(lengths.astype("M8[s]"), mask=gaps),
        "gone": pa.nulls(ROWS, pa.int64()),
    }
    expected = {
        "null": (gaps, numbers[~gaps]),
        "nan": (gaps, numbers[~gaps]),
        "flag": (0, gaps),
        "text": (lengths == 0, lengths[lengths > 0]),
        "list": (lengths == 0, np.concatenate(lists)),
        "image": (0, pixels[::8]),
        "time": (gaps, None),
        "gone": (1, None),
    }
    found = profile(table, batch_rows)
    for name, (missing, values) in expected.items():
        figures = (None, None) if values is None else (values.mean(), values.std())
        assert found[name].missing == pytest.approx(np.mean(missing), abs=1e-6), name
        assert (found[name].mean, found[name].std) == pytest.approx(figures, abs=1e-3), name
    assert found["list"] == profile(table, ROWS)["list"]


def test_it_stays_small_and_finite():
    found = profile({f"c{at}": [1e308, -1e308, np.inf] for at in range(300)}, 3)
    assert len(found) == MAX_PROFILED
    assert found["c0"].std is None
