"""The public transforms, in a pipeline of the user's, give the same dataset on every runner."""

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pytest
from apache_beam.options.pipeline_options import PipelineOptions

import shardmill
from tests.jobs import read_split, run_job, save_arrays

IDS = np.arange(600)
COLUMNS = {"id": IDS, "x": IDS % 31 + 0.5}
SPLIT = {"by": "id", "fractions": {"train": 0.8, "val": 0.2}}
# Two phases, and a count, which shows a row that was fitted twice.
FEATURES = {"id": "id", "x": "min_max(x - max(x))", "rows": "count(id) + 0 * id"}


@pytest.fixture(params=["threads", "processes", "dask"])
def pipeline(request):
    if request.param == "dask":
        from apache_beam.runners.dask.dask_runner import DaskRunner

        address = request.getfixturevalue("cluster").scheduler.address
        flags = [f"--dask_client_address={address}", "--dask_partition_size=200"]
        return beam.Pipeline(DaskRunner(), PipelineOptions(flags))
    mode = "multi_processing" if request.param == "processes" else "multi_threading"
    flags = [f"--direct_running_mode={mode}", "--direct_num_workers=2"]
    return beam.Pipeline("FnApiRunner", PipelineOptions(flags))


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["files", "dicts"])
def test_the_transforms_write_the_rows_of_the_job(pipeline, origin, tmp_path):
    arrays = save_arrays(tmp_path / "raw", 3, **COLUMNS)
    expected, _ = run_job(tmp_path / "job", arrays, split=SPLIT, features=FEATURES)
    table = pa.table(COLUMNS)
    source = shardmill.ReadSource(**arrays) if origin == "files" else beam.Create(table.to_pylist())
    rows, fitted = (
        pipeline
        | source
        | shardmill.SplitRows(table.schema, **SPLIT)
        | shardmill.FitAndApply(table.schema, FEATURES)
    )
    _ = rows | shardmill.WriteDataset(tmp_path / "own", fitted=fitted)
    result = pipeline.run()
    result.wait_until_finish()
    if hasattr(result, "client"):
        result.client.close()
    for split in ("train", "val"):
        found, wanted = (read_split(dataset, split) for dataset in (tmp_path / "own", expected))
        if origin == "dicts":  # Only rows from files have the job's ids, which seed the shuffle.
            found, wanted = (frame.sort_values("id") for frame in (found, wanted))
        assert found.to_dict("list") == wanted.to_dict("list")
    assert set(found.rows) == {len(read_split(expected, "train"))}
    assert shardmill.load_transform(tmp_path / "own").apply({"id": [0], "x": [30.5]})["x"] == [1]


@pytest.mark.slow
@pytest.mark.parametrize("pipeline", ["dask"], indirect=True)
@pytest.mark.parametrize("writer", ["MakeDataset", "WriteDataset"])
def test_every_branch_of_a_pipeline_runs_once(pipeline, writer, tmp_path):
    table, log = pa.table(COLUMNS), tmp_path / "log"

    def note(row, name):
        if row["id"] == 7:
            with open(log, "a") as stream:
                stream.write(f"{name}\n")

    rows = pipeline | beam.Create(table.to_pylist())
    _ = rows | "Before" >> beam.Map(note, "before")
    for name in ("a", "b"):
        if writer == "MakeDataset":
            write = shardmill.MakeDataset(
                {"output": {"path": tmp_path / name}}, schema=table.schema
            )
        else:
            write = shardmill.WriteDataset(tmp_path / name, schema=table.schema)
        _ = rows | name >> write
    _ = rows | "After" >> beam.Map(note, "after")
    result = pipeline.run()
    with result.client:
        result.wait_until_finish()
    assert sorted(log.read_text().split()) == ["after", "before"]
    for name in ("a", "b"):
        assert sorted(read_split(tmp_path / name, "train").id) == IDS.tolist()
