"""Packed rows: each row's values side by side, so that moving a row is one copy whatever its width.

For each feature a row holds a uint32, then the values: float32s, int64s, strings after their uint32
lengths, or raw numbers. The uint32 is their size in bytes plus one, or zero for a missing value.
"""

from dataclasses import replace

import numpy as np

from shardmill.core.columns import Column
from shardmill.core.kernels.compiler import Bytes, Ints
from shardmill.core.kernels.spans import Spans, interleave
from shardmill.core.schema import FLOATS, ColumnType
from shardmill.io.formats.tfrecord.features import Encoding, Feature


def feature_of(kind: ColumnType) -> Feature:
    """How a column is written: raw wherever one of tf.Example's lists would round or bloat it."""
    dtype = "int64" if kind.dtype in ("bool", "timestamp") else kind.dtype
    encoding: Encoding = "int64_list"
    if dtype in ("bytes", "float32"):
        encoding = "bytes_list" if dtype == "bytes" else "float_list"
    elif dtype in (*FLOATS, "uint64") or (kind.item_shape and np.dtype(dtype).itemsize <= 2):
        encoding = "raw"
    return Feature(dtype=dtype, shape=kind.shape, encoding=encoding)


def pack(
    columns: dict[str, Column], features: dict[str, Feature], order: Ints | None = None
) -> tuple[Ints, Bytes]:
    """The rows, of at least one column, in their own order or in the one given."""
    parts = []
    for name, feature in features.items():
        column = columns[name]
        values = column.values
        if feature.encoding == "int64_list":
            values = values.astype(np.int64, copy=False)
        spans = Spans.of(column, values, 4)
        present = 1 if column.valid is None else column.valid
        parts.append(replace(spans, headers=spans.sizes + present))
    return interleave(parts, len(column), 4, order)
