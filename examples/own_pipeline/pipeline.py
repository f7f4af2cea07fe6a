"""shardmill's transforms around a step of your own: python pipeline.py FOLDER"""

import sys
from pathlib import Path

import apache_beam as beam
import numpy as np
import pyarrow as pa
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

import shardmill


def add_peak_frequency(batch: pa.RecordBatch) -> pa.RecordBatch:
    signals = batch["x"].flatten().to_numpy().reshape(len(batch), -1)
    return batch.append_column("peak", pa.array(np.abs(np.fft.rfft(signals)).argmax(axis=1)))


def main(folder: Path) -> None:
    (folder / "raw").mkdir(parents=True, exist_ok=True)
    for shard in range(3):
        signals = np.random.default_rng(shard).normal(size=(500, 32))
        np.save(folder / "raw" / f"signals-{shard}.npy", signals)

    source = shardmill.ReadSource(files=f"{folder}/raw/signals-*.npy")
    schema = source.schema.append(pa.field("peak", pa.int64()))
    with beam.Pipeline(FnApiRunner()) as pipeline:
        rows, fitted = (
            pipeline
            | source
            | beam.Map(add_peak_frequency)
            | shardmill.SplitRows(schema, filter="peak > 0", fractions={"train": 0.8, "val": 0.2})
            | shardmill.FitAndApply(schema, {"x": "z_score(x)", "peak": "min_max(peak)"})
        )
        written = rows | shardmill.WriteDataset(folder / "out", fitted=fitted, overwrite=True)
        _ = written | beam.Map(print)


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else Path(__file__).parent))
