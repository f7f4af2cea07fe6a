"""Columns as the tensors that a `preprocessing_fn` expects, through TFT's Arrow path."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf
from tensorflow_metadata.proto.v0 import schema_pb2
from tfx_bsl.public import tfxio

from shardmill.columns import Column
from shardmill.rows import RowError, Rows
from shardmill.schema import FLOATS, ColumnType, Schema

# TFT's own per-key functions build a matrix of keys by rows, so a batch must stay short.
_BATCH_ROWS = 2048


def tft_type(kind: ColumnType) -> ColumnType:
    """TFT knows the three types of a tf.Example."""
    dtype = "bytes" if kind.dtype == "bytes" else "float32" if kind.dtype in FLOATS else "int64"
    return ColumnType(dtype, kind.shape)


def adapter_config(schema: Schema, whole: Schema | None = None) -> tfxio.TensorAdapterConfig:
    """Batches hold the columns of `schema`. The function is traced with those of `whole`."""
    arrow = pa.schema({name: ColumnType(one.dtype, (None,)).arrow for name, one in schema.items()})
    tensors = {name: _representation(name, kind) for name, kind in schema.items()}
    return tfxio.TensorAdapterConfig(arrow, tensors, type_specs(whole) if whole else None)


def type_specs(schema: Schema) -> dict[str, tf.TypeSpec]:
    return tfxio.TensorAdapter(adapter_config(schema)).TypeSpecs()


def feature_spec(schema: Schema) -> dict[str, Any]:
    """What parses tf.Examples into the same tensors."""
    return {name: _feature(name, kind) for name, kind in schema.items()}


def short_runs(rows: Rows, schema: Schema) -> Iterator[Rows]:
    rows = rows.select(schema)
    for start in range(0, len(rows), _BATCH_ROWS):
        yield take(rows, start, start + _BATCH_ROWS)


def take(rows: Rows, start: int, stop: int) -> Rows:
    chosen = np.arange(start, min(stop, len(rows)))
    columns = {name: column.take(chosen) for name, column in rows.columns.items()}
    return Rows(columns, rows.ids[chosen], rows.splits[chosen], rows.split_names)


def list_batch(rows: Rows) -> pa.RecordBatch:
    """Each column as a flat list a row, which is the one form that a TensorAdapter reads."""
    arrays = {}
    for name, column in rows.columns.items():
        kind = tft_type(column.type)
        if not kind.is_list and column.valid is not None and not column.valid.all():
            raise RowError("missing value", _advice(name, kind), rows.ids[~column.valid])
        values = column.values.reshape(-1)
        if kind.dtype != "bytes":
            values = values.astype(kind.numpy, copy=False)
        items = column.splits if kind.is_list else np.arange(len(rows) + 1)
        arrays[name] = Column(kind.dtype, values, None, items * kind.width).to_arrow()
    return pa.record_batch(arrays)


def _advice(name: str, kind: ColumnType) -> str:
    optional = ColumnType(kind.dtype, (None, *kind.shape))
    return (
        f"preprocessing_fn gets {name!r} as a dense tensor, which cannot have gaps. To get a "
        f'{"Ragged" if kind.shape else "Sparse"}Tensor, declare it as "{optional}" under '
        "source.schema; or drop such rows with a filter like `not is_missing(x)`"
    )


def _representation(name: str, kind: ColumnType) -> schema_pb2.TensorRepresentation:
    if not kind.is_list:
        shape = {"dim": [{"size": size} for size in kind.shape]}
        return schema_pb2.TensorRepresentation(dense_tensor={"column_name": name, "shape": shape})
    if not kind.item_shape:
        return schema_pb2.TensorRepresentation(varlen_sparse_tensor={"column_name": name})
    partitions = [{"uniform_row_length": size} for size in kind.item_shape]
    return schema_pb2.TensorRepresentation(
        ragged_tensor={"feature_path": {"step": [name]}, "partition": partitions}
    )


def _feature(name: str, kind: ColumnType) -> Any:
    dtype = tf.string if kind.dtype == "bytes" else tf.as_dtype(kind.dtype)
    if not kind.is_list:
        return tf.io.FixedLenFeature(kind.shape, dtype)
    if not kind.item_shape:
        return tf.io.VarLenFeature(dtype)
    partitions = [tf.io.RaggedFeature.UniformRowLength(size) for size in kind.item_shape]
    return tf.io.RaggedFeature(dtype, name, partitions, tf.int64)
