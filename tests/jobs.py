"""Make inputs and read outputs with TensorFlow and NumPy, never with shardmill's own codec."""

from pathlib import Path

import numpy as np
import pandas as pd
import tensorflow as tf

import shardmill


def write_examples(path, rows):
    """Each row is a dict of scalars or lists; None is left out."""
    with tf.io.TFRecordWriter(str(path)) as writer:
        for row in rows:
            example = tf.train.Example()
            for name, value in row.items():
                if value is not None:
                    _set(example.features.feature[name], np.atleast_1d(value))
            writer.write(example.SerializeToString())


def _set(feature, values):
    if values.dtype.kind == "f":
        feature.float_list.value.extend(values)
    elif values.dtype.kind == "i":
        feature.int64_list.value.extend(values)
    else:
        feature.bytes_list.value.extend(value.encode() for value in values)


def as_lists(serialized):
    features = tf.train.Example.FromString(serialized).features.feature
    return {name: list(getattr(f, f.WhichOneof("kind")).value) for name, f in features.items()}


def read_records(path):
    compression = "GZIP" if str(path).endswith(".gz") else ""
    return list(tf.compat.v1.io.tf_record_iterator(str(path), tf.io.TFRecordOptions(compression)))


def shard_paths(dataset, split):
    return sorted(Path(dataset, split).glob("*.tfrecord*"))


def read_split(dataset, split):
    """In stored order. A list of one value becomes that value."""
    records = [record for path in shard_paths(dataset, split) for record in read_records(path)]
    rows = map(as_lists, records)
    return pd.DataFrame({k: v[0] if len(v) == 1 else v for k, v in row.items()} for row in rows)


def save_arrays(folder, shards=1, **arrays):
    """Aligned .npy shards, and the `source` that reads them."""
    Path(folder).mkdir(exist_ok=True)
    for name, array in arrays.items():
        for shard, part in enumerate(np.array_split(np.asarray(array), shards)):
            np.save(Path(folder, f"{name}-{shard:03}.npy"), part)
    return {"arrays": {name: f"{folder}/{name}-*.npy" for name in arrays}}


def run_job(folder, source, *, workers=1, output=(), **spec):
    path = Path(folder)
    spec = {"source": source, "output": {"path": path, **dict(output)}, **spec}
    return path, shardmill.run(spec, workers=workers)
