"""The script that one writes by hand: load everything, scale, permute, write.

python -m benchmarks.peers.in_memory {dense,keyed} RAW OUT
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf
from tfx_bsl.coders.example_coder import ExamplesToRecordBatchDecoder, RecordBatchToExamplesEncoder

from benchmarks.peers.arrow import list_batch
from benchmarks.peers.split import split_masks
from benchmarks.workloads import MIN_MAXED, PER_KEY, Z_SCORED

BATCH_ROWS = 5_000
Arrays = dict[str, np.ndarray]


def dense(raw: Path) -> tuple[Arrays, Arrays]:
    x = np.concatenate([np.load(path, mmap_mode="r") for path in sorted(raw.glob("*.npy"))])
    masks = split_masks(x)
    train = x[masks["train"]]
    low, high = train.min(axis=0), train.max(axis=0)
    del train
    x -= low
    x /= high - low
    return {"x": x.astype(np.float32)}, masks


def keyed(raw: Path) -> tuple[Arrays, Arrays]:
    rows = read_examples(raw)
    rows = rows[rows["label"] != -1]
    masks = split_masks(rows["id"].to_numpy())
    train = masks["train"]
    scaled = {}

    keys, distinct_keys = pd.factorize(rows["key"])
    for name in PER_KEY:
        x = rows[name].to_numpy(np.float64)
        groups = pd.Series(x[train]).groupby(keys[train])
        every_key = range(len(distinct_keys))
        mean = groups.mean().reindex(every_key, fill_value=x[train].mean()).to_numpy()
        std = groups.std(ddof=0).reindex(every_key, fill_value=x[train].std()).to_numpy()
        scaled[name] = (x - mean[keys]) / np.where(std > 0, std, 1)[keys]
    for name in Z_SCORED:
        x = rows[name].to_numpy(np.float64)
        scaled[name] = (x - x[train].mean()) / x[train].std()
    for name in MIN_MAXED:
        x = rows[name].to_numpy(np.float64)
        scaled[name] = (x - x[train].min()) / np.ptp(x[train])

    tokens, distinct_tokens = pd.factorize(rows["cat"], sort=True)
    counts = np.bincount(tokens[train], minlength=len(distinct_tokens))
    ranks = np.argsort(np.argsort(counts, kind="stable")[::-1])
    return {
        **{name: values.astype(np.float32) for name, values in scaled.items()},
        "cat": np.where(counts > 0, ranks, -1)[tokens],
        "id": rows["id"].to_numpy(),
        "label": rows["label"].to_numpy(),
    }, masks


def read_examples(raw: Path) -> pd.DataFrame:
    decoder = ExamplesToRecordBatchDecoder()
    records = tf.data.TFRecordDataset([str(path) for path in sorted(raw.glob("*.tfrecord"))])
    batches = records.batch(BATCH_ROWS).as_numpy_iterator()
    lists = pa.Table.from_batches(decoder.DecodeBatch(batch.tolist()) for batch in batches)
    columns = {name: pc.list_flatten(lists[name]) for name in lists.column_names}
    for name in ("key", "cat"):
        columns[name] = columns[name].cast(pa.large_string())
    return pa.table(columns).to_pandas()


def write_shuffled(columns: Arrays, masks: Arrays, out: Path) -> None:
    encoder = RecordBatchToExamplesEncoder()
    rng = np.random.default_rng(0)
    for split, mask in masks.items():
        order = rng.permutation(np.flatnonzero(mask))
        (out / split).mkdir(parents=True)
        with tf.io.TFRecordWriter(str(out / split / "part.tfrecord")) as writer:
            for start in range(0, len(order), BATCH_ROWS):
                chosen = order[start : start + BATCH_ROWS]
                batch = list_batch({name: values[chosen] for name, values in columns.items()})
                for record in encoder.encode(batch):
                    writer.write(record)


if __name__ == "__main__":
    workload, raw, out = sys.argv[1:]
    write_shuffled(*{"dense": dense, "keyed": keyed}[workload](Path(raw)), Path(out))
