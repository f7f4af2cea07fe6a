"""TensorFlow Transform on record batches throughout, with one worker. It does not shuffle.

python -m benchmarks.peers.tft {dense,keyed} RAW OUT
"""

import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import apache_beam as beam
import numpy as np
import pyarrow as pa
import tensorflow as tf
import tensorflow_transform as tft
import tensorflow_transform.beam as tft_beam
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.pvalue import TaggedOutput
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from tensorflow_metadata.proto.v0 import schema_pb2
from tfx_bsl.public import tfxio

from benchmarks.peers.arrow import list_batch
from benchmarks.peers.split import SPLITS, split_masks
from benchmarks.workloads import DENSE_WIDTH, FLOATS, MIN_MAXED, PER_KEY, Z_SCORED

BATCH_ROWS = 5_000
Tensors = dict[str, tf.Tensor]


class Job(NamedTuple):
    read: beam.PTransform  # Gives record batches, tagged by split.
    adapter: tfxio.TensorAdapterConfig
    preprocessing_fn: Callable[[Tensors], Tensors]


def dense(raw: Path) -> Job:
    def read_and_split(path: str) -> Iterator[Any]:
        x = np.load(path)
        for split, mask in split_masks(x).items():
            rows = np.flatnonzero(mask)
            for start in range(0, len(rows), BATCH_ROWS):
                yield TaggedOutput(split, list_batch({"x": x[rows[start : start + BATCH_ROWS]]}))

    def preprocessing_fn(inputs: Tensors) -> Tensors:
        return {"x": tf.cast(tft.scale_to_0_1(inputs["x"], elementwise=True), tf.float32)}

    tensor = {"column_name": "x", "shape": {"dim": [{"size": DENSE_WIDTH}]}}
    adapter = tfxio.TensorAdapterConfig(
        pa.schema({"x": pa.large_list(pa.float64())}),
        {"x": schema_pb2.TensorRepresentation(dense_tensor=tensor)},
    )
    paths = beam.Create([str(path) for path in sorted(raw.glob("*.npy"))])
    read = paths | beam.FlatMap(read_and_split).with_outputs(*SPLITS)
    return Job(read, adapter, preprocessing_fn)


def keyed(raw: Path) -> Job:
    def filter_and_split(batch: pa.RecordBatch) -> Iterator[Any]:
        kept = batch["label"].flatten().to_numpy() != -1
        for split, mask in split_masks(batch["id"].flatten().to_numpy()).items():
            if (rows := batch.filter(mask & kept)).num_rows:
                yield TaggedOutput(split, rows)

    def preprocessing_fn(inputs: Tensors) -> Tensors:
        outputs = {name: inputs[name] for name in ("id", "label")}
        for name in PER_KEY:
            # Without a file, TFT looks keys up through a keys-by-rows matrix, far more slowly.
            outputs[name] = tft.scale_to_z_score_per_key(
                inputs[name], inputs["key"], key_vocabulary_filename=f"{name}_by_key"
            )
        outputs |= {name: tft.scale_to_z_score(inputs[name]) for name in Z_SCORED}
        outputs |= {name: tft.scale_to_0_1(inputs[name]) for name in MIN_MAXED}
        return outputs | {"cat": tft.compute_and_apply_vocabulary(inputs["cat"])}

    dtypes = {"id": tf.int64, "label": tf.int64, "key": tf.string, "cat": tf.string}
    dtypes |= dict.fromkeys(FLOATS, tf.float32)
    features = {name: tf.io.FixedLenFeature([], dtype) for name, dtype in dtypes.items()}
    source = tfxio.TFExampleRecord(
        str(raw / "*.tfrecord"), schema=tft.DatasetMetadata.from_feature_spec(features).schema
    )
    read = source.BeamSource(BATCH_ROWS) | beam.FlatMap(filter_and_split).with_outputs(*SPLITS)
    return Job(read, source.TensorAdapterConfig(), preprocessing_fn)


def run(job: Job, out: Path) -> None:
    # Named, because the default DirectRunner first tries to download Prism.
    pipeline = beam.Pipeline(FnApiRunner(), PipelineOptions([], direct_num_workers=1))
    with pipeline, tft_beam.Context(temp_dir=str(out / "temp")):
        splits = pipeline | "Read" >> job.read
        fitted = (splits["train"], job.adapter) | tft_beam.AnalyzeDataset(job.preprocessing_fn)
        fitted | tft_beam.WriteTransformFn(str(out / "fitted"))
        for split in SPLITS:
            (out / split).mkdir(parents=True)
            (
                ((splits[split], job.adapter), fitted)
                | f"Apply {split}" >> tft_beam.TransformDataset(output_record_batches=True)
                | f"Encode {split}" >> tft_beam.EncodeTransformedDataset()
                | f"Write {split}"
                >> beam.io.WriteToTFRecord(str(out / split / "part"), file_name_suffix=".tfrecord")
            )


if __name__ == "__main__":
    workload, raw, out = sys.argv[1:]
    run({"dense": dense, "keyed": keyed}[workload](Path(raw)), Path(out))
