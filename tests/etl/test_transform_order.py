"""Orders of the public transforms that would leak held-out rows are refused."""

import apache_beam as beam
import numpy as np
import pytest

import shardmill
from shardmill import DataError, SpecError

HALVES = {"train": 0.5, "val": 0.5}


@pytest.fixture
def raw(tmp_path):
    for subject in range(8):
        np.save(tmp_path / f"{subject}.npy", np.arange(10.0) + 10 * subject)
    return {"files": tmp_path / "*.npy", "pattern": "{subject}.npy"}


@pytest.fixture(params=["SplitRows", "MakeDataset"])
def splitting(request, tmp_path):
    """A function that splits rows, and writes them to `out`."""

    def split(rows, schema, **keys):
        keys |= {"fractions": HALVES}
        if request.param == "SplitRows":
            rows |= shardmill.SplitRows(schema, **keys)
            return rows | shardmill.WriteDataset(tmp_path / "out")
        spec = {"split": keys, "output": {"path": tmp_path / "out"}}
        return rows | shardmill.MakeDataset(spec, schema=schema)

    return split


def test_a_split_after_the_fit_is_refused(raw, splitting):
    source = shardmill.ReadSource(**raw)
    scale = shardmill.FitAndApply(source.schema, {"x": "z_score(x)", "subject": "subject"})
    rows, _ = beam.Pipeline("FnApiRunner") | source | scale
    with pytest.raises(SpecError, match="would include the held-out rows"):
        splitting(rows, source.schema, by="subject")


def test_overlapping_windows_are_split_only_by_their_recording(raw, splitting, tmp_path):
    def split(**keys):
        source = shardmill.ReadSource(**raw, window={"size": 4, "stride": 1})
        with beam.Pipeline("FnApiRunner") as pipeline:
            splitting(pipeline | source, source.schema, **keys)

    for keys in ({}, {"by": "x[0]"}):
        with pytest.raises(SpecError, match="overlapping windows share rows"):
            split(**keys)
    split(by="subject")
    train, val = (
        set(np.ravel(shardmill.read(tmp_path / "out", name)["x"].to_pylist())) for name in HALVES
    )
    assert train and val and len(train) + len(val) == len(train | val) == 80


def test_make_dataset_does_not_turn_held_out_rows_into_train(raw, tmp_path):
    source = shardmill.ReadSource(files={"train": tmp_path / "0.npy", "val": tmp_path / "1.npy"})
    make = shardmill.MakeDataset({"output": {"path": tmp_path / "out"}}, schema=source.schema)
    pipeline = beam.Pipeline("FnApiRunner")
    _ = pipeline | source | make
    with pytest.raises((DataError, RuntimeError), match="in the split 'val'"):
        pipeline.run()
