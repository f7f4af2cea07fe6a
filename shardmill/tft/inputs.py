"""Columns as the tensors that a `preprocessing_fn` expects, through TFT's Arrow path."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf
from numpy.typing import NDArray
from tensorflow_metadata.proto.v0 import schema_pb2
from tfx_bsl.public import tfxio

from shardmill.core.columns import Column, offsets_of
from shardmill.core.errors import SpecError, did_you_mean
from shardmill.core.rows import RowError, Rows
from shardmill.core.schema import FLOATS, ColumnType, Schema
from shardmill.tft.function import AT

# TFT's own per-key functions build a matrix of keys by rows, so a batch must stay short.
_BATCH_ROWS = 2048
_DTYPES = {tf.float32: "float32", tf.int64: "int64", tf.string: "bytes"}


def input_types(features: Mapping[str, Any] | None, schema: Schema) -> Schema:
    """What the function gets: the features of its `feature_spec`, or else every column."""
    if features is None:
        return {name: ColumnType(_tft_dtype(kind), kind.shape) for name, kind in schema.items()}
    if not isinstance(features, Mapping) or not features:
        raise SpecError(f"feature_spec must be a dict of tf.io features, not {features!r}", AT)
    types = {name: _declared_type(name, feature) for name, feature in features.items()}
    check_types(types, schema, "feature_spec", AT)
    return types


def check_types(types: Schema, schema: Schema, owner: str, at: tuple[str, ...]) -> None:
    """Integers may become floats, and a row's values may take another shape."""
    for name, kind in types.items():
        if name not in schema:
            message = f"{owner} takes {name!r}, which no input has; {did_you_mean(name, schema)}"
            raise SpecError(message, at)
        found = schema[name]
        dtypes = _tft_dtype(found), kind.dtype
        if kind.is_list:
            fits = found.width % kind.width == 0
        else:
            fits = found.is_list or found.width == kind.width
        if not fits or dtypes not in (("int64", "float32"), (kind.dtype, kind.dtype)):
            message = f"{owner} takes {name!r} as {kind}, but it is {found}"
            raise SpecError(f"{message}; source.schema can declare another type", at)


def _tft_dtype(kind: ColumnType) -> str:
    return "bytes" if kind.dtype == "bytes" else "float32" if kind.dtype in FLOATS else "int64"


def _declared_type(name: str, feature: Any) -> ColumnType:
    is_dense = isinstance(feature, tf.io.FixedLenFeature) and feature.default_value is None
    if (is_dense or isinstance(feature, tf.io.VarLenFeature)) and feature.dtype in _DTYPES:
        shape = tf.TensorShape(feature.shape).as_list() if is_dense else [None]
        return ColumnType(_DTYPES[feature.dtype], tuple(shape))
    raise SpecError(
        f"feature_spec has {feature!r} for {name!r}; it takes a VarLenFeature, or a "
        "FixedLenFeature without a default, of float32, int64 or string",
        AT,
    )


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
    chosen = np.zeros(len(rows), bool)
    chosen[start:stop] = True
    return rows.keep(chosen)


def list_batch(rows: Rows, schema: Schema) -> pa.RecordBatch:
    """Each column as a flat list a row, which is the one form that a TensorAdapter reads."""
    arrays = {}
    for name, kind in schema.items():
        column = rows.columns[name]
        if column.offsets is None:
            items = np.ones(len(rows), np.int64) if column.valid is None else column.valid
            values = column.values if column.valid is None else column.values[column.valid]
        else:
            items, values = np.diff(column.offsets), column.values
        counts = items * column.type.width
        if not kind.is_list and (wrong := counts != kind.width).any():
            raise _misfit(name, kind, counts[wrong][0], rows.ids[wrong])
        values = values.reshape(-1)
        if kind.dtype != "bytes":
            values = values.astype(kind.numpy, copy=False)
        arrays[name] = Column(kind.dtype, values, None, offsets_of(counts)).to_arrow()
    return pa.record_batch(arrays)


def _misfit(name: str, kind: ColumnType, count: int, ids: NDArray[np.uint64]) -> RowError:
    dtype = "string" if kind.dtype == "bytes" else kind.dtype
    advice = (
        f"{name!r} has {count} values, but the function gets it as a dense {kind}. To get a "
        f"SparseTensor, give it tf.io.VarLenFeature(tf.{dtype}) in the function's `feature_spec` "
        "attribute; or drop such rows with a filter"
    )
    return RowError("wrong length" if count else "missing value", advice, ids)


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
