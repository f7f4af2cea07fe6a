"""A fit as a TensorFlow function: tensors to columns, the graph, and columns to tensors."""

from typing import Any

import tensorflow as tf

from shardmill.core.columns import Column
from shardmill.core.errors import DataError, SpecError
from shardmill.core.schema import ColumnType
from shardmill.serving.arrays import by_name
from shardmill.serving.served import Served
from shardmill.serving.tensor_backend import TensorBackend
from shardmill.transforms.expressions.alignment import with_item_shape

Tensors = dict[str, Any]  # Dense or ragged.


def dtype_of(kind: ColumnType) -> tf.DType:
    return tf.as_dtype(kind.numpy)


class TensorTransform:
    """Traces once for each combination of dtypes and layouts, whatever the batch size."""

    def __init__(self, served: Served) -> None:
        self.served = served
        self.inputs = served.inputs(served.features().values())
        self._functions: dict[Any, Any] = {}

    def specs(self, *, dense: bool = False) -> dict[str, tf.TypeSpec]:
        """The inputs' declared form. If `dense`, only lists are ragged."""
        if not self.inputs:
            raise SpecError("there is nothing to serve: no feature but the labels needs an input")
        return {
            name: tf.RaggedTensorSpec([None, None, *kind.item_shape], dtype_of(kind), 1)
            if kind.is_list or (name in self.served.optional and not dense)
            else tf.TensorSpec([None, *kind.item_shape], dtype_of(kind))
            for name, kind in self.inputs.items()
        }

    def __call__(self, tensors: Any, *, labels: bool = False) -> Tensors:
        features = self.served.features(labels)
        needed = self.served.inputs(features.values()) if labels else self.inputs
        given = by_name(tensors, needed)
        inputs = [_to_tensor(name, given[name], kind) for name, kind in needed.items()]
        if not inputs:  # Bare statistics need only the batch size.
            inputs = [tf.zeros([_count_rows(next(iter(given.values())))])]
        outputs = self.function([_spec_of(tensor) for tensor in inputs], labels)(inputs)
        return dict(zip(features, outputs, strict=True))

    def function(self, specs: list[tf.TypeSpec], labels: bool = False) -> Any:
        """From a list of the inputs to a list of the features."""
        key = (*specs, labels)
        if key not in self._functions:
            # Inlined beside a fixed batch size, x / 49 would be optimised to x * (1 / 49).
            function = tf.function(
                lambda inputs: self._features(inputs, labels),
                autograph=False,
                experimental_attributes={"_noinline": True},
            )
            self._functions[key] = function.get_concrete_function(specs)
        return self._functions[key]

    def _features(self, tensors: list[Any], labels: bool) -> list[Any]:
        features = self.served.features(labels)
        needed = self.served.inputs(features.values())
        counts = [_count_rows(tensor) for tensor in tensors]
        xp = TensorBackend(counts[0])
        # Broadcasting would hide an input that has one row.
        xp.require(tf.reduce_all(tf.stack(counts) == xp.rows), "the inputs differ in batch size")
        columns = {
            name: _to_column(xp, name, tensor, kind)
            for (name, kind), tensor in zip(needed.items(), tensors, strict=False)
        }
        results = self.served.evaluate(xp, list(features.values()), columns)
        outputs = []
        for name, column in zip(features, results, strict=True):
            if name in self.served.complete and column.offsets is None and column.valid is not None:
                message = f"{name} is missing, which it never was in the dataset; use fill_missing"
                xp.require(tf.reduce_all(column.valid), message)
                column = Column(column.dtype, column.values)
            outputs.append(_from_column(xp, column))
        with tf.control_dependencies(xp.checks):
            checked = tf.no_op()
        with tf.control_dependencies([checked]):
            return tf.nest.map_structure(tf.identity, outputs, expand_composites=True)


def _to_tensor(name: str, value: Any, kind: ColumnType) -> Any:
    """A dense tensor, or one whose only ragged axis is the second."""
    if isinstance(value, tf.SparseTensor):
        value = tf.RaggedTensor.from_sparse(value)
    if isinstance(value, tf.RaggedTensor):
        items = value.values.to_tensor() if value.ragged_rank > 1 else value.values
        if value.ragged_rank > 1 and None in value.shape[2:]:
            raise DataError(f"{name!r} must be {kind} in each row, but it has two ragged axes")
        items = tf.ensure_shape(items, [None, *value.shape[2:]])
        offsets = tf.cast(value.row_splits, tf.int64)
        return tf.RaggedTensor.from_row_splits(items, offsets, validate=False)
    # Without the hint, Python's floats would pass through float32.
    is_plain = isinstance(value, list | tuple)
    return tf.convert_to_tensor(value, dtype_hint=dtype_of(kind) if is_plain else None)


def _spec_of(tensor: Any) -> tf.TypeSpec:
    if isinstance(tensor, tf.RaggedTensor):
        return tf.RaggedTensorSpec([None, None, *tensor.shape[2:]], tensor.dtype, 1)
    shape = [None, *tensor.shape[1:]] if tensor.shape.rank else tensor.shape
    return tf.TensorSpec(shape, tensor.dtype)


def _count_rows(tensor: Any) -> tf.Tensor:
    if isinstance(tensor, tf.RaggedTensor):
        return tensor.nrows()
    if tf.is_tensor(tensor) and tensor.shape.rank == 0:
        raise DataError(
            "give a batch of rows, even if it has only one; batch a dataset, then map it"
        )
    return tf.shape(tensor, tf.int64)[0]


def _to_column(xp: TensorBackend, name: str, tensor: Any, kind: ColumnType) -> Column:
    xp.expression = f"the input {name}, which is {kind}"
    found = f"{tensor.dtype.name} of shape {tensor.shape}"
    refusal = DataError(f"{name!r} must be {kind} in each row, and this is {found}")
    is_ragged = isinstance(tensor, tf.RaggedTensor)
    values, offsets = (tensor.values, tensor.row_splits) if is_ragged else (tensor, None)
    if (values.dtype == tf.string) != (kind.dtype == "bytes"):
        raise refusal
    values, shape = _conform(xp, values, dtype_of(kind)), values.shape[1:]
    if not is_ragged and kind.is_list and shape.rank == len(kind.shape):
        count, length = tf.unstack(tf.shape(values, tf.int64)[:2])
        offsets, shape = tf.range(count + 1) * length, shape[1:]
        values = tf.reshape(
            values, tf.concat([[count * length], tf.shape(values, tf.int64)[2:]], 0)
        )
    elif not is_ragged and kind.is_list:
        offsets = tf.range(xp.length(values) + 1)
    if offsets is not None and not shape.rank and kind.item_shape:  # Flat, as in a tf.Example.
        xp.fail_if(offsets % kind.width != 0, "a row has the wrong number of values")
        with tf.control_dependencies(xp.checks[-1:]):
            values, offsets = tf.reshape(values, [-1, *kind.item_shape]), offsets // kind.width
    elif shape.is_compatible_with(kind.item_shape):
        values = tf.ensure_shape(values, [None, *kind.item_shape])
    elif shape.is_compatible_with([kind.width]):
        values = with_item_shape(xp, values, kind.item_shape)
    else:
        raise refusal
    if kind.is_list or offsets is None:
        return Column(kind.dtype, values, None, offsets)
    lengths = offsets[1:] - offsets[:-1]
    xp.fail_if(lengths > 1, "a row has the wrong number of values")
    padded = xp.concatenate(tf.zeros([1, *kind.item_shape], values.dtype), values)
    return Column(kind.dtype, xp.take(padded, offsets[1:]), lengths > 0)


def _conform(xp: TensorBackend, values: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """As in a job, a float may be rounded to a narrower one, and no other value may change."""
    if values.dtype == dtype:
        return values
    converted = tf.cast(values, dtype)
    if not (values.dtype.is_floating and dtype.is_floating):
        changed = tf.cast(converted, values.dtype) != values
        changed |= tf.cast(converted, tf.float64) != tf.cast(values, tf.float64)
        xp.fail_if(changed, "a value does not fit")
    return converted


def _from_column(xp: TensorBackend, column: Column) -> Any:
    values, offsets = column.values, column.offsets
    if offsets is None and column.valid is None:
        return values
    if offsets is None:
        values = xp.take(values, xp.nonzero(column.valid))
        offsets = xp.offsets(xp.cast(column.valid, "int64"))
    return tf.RaggedTensor.from_row_splits(values, offsets, validate=False)
