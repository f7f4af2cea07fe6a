"""The backend of serving. It builds stateless TensorFlow ops, which give what NumPy gives."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from shardmill.core.columns import Column, Texts
from shardmill.serving.tensor_index import TensorIndex
from shardmill.transforms.expressions.backend import Array, Backend
from shardmill.transforms.expressions.table import Table

_MATH = {
    "abs": tf.abs, "floor": tf.floor, "isnan": tf.math.is_nan, "log1p": tf.math.log1p,
    "maximum": tf.maximum, "minimum": tf.minimum, "power": tf.pow, "sqrt": tf.sqrt,
    "floor_divide": tf.math.floordiv, "mod": tf.math.floormod,
}  # fmt: skip
_SMALL = 1024


class TensorBackend(Backend):
    def __init__(self, rows: Array) -> None:
        super().__init__(rows)
        self.checks: list[tf.Operation] = []  # Outputs must depend on them, or they may be pruned.
        self._indexes: dict[Table, TensorIndex] = {}

    def constant(self, values: Any) -> Array:
        if isinstance(values, Texts):
            values = np.array(values.flat().to_pylist(), object).reshape(values.shape)
        dtype = tf.as_dtype(values.dtype)
        if values.size <= _SMALL:
            return tf.constant(values, dtype)
        with tf.init_scope():  # Captured by reference, so that it is not copied into graphs.
            outside = tf.constant(values, dtype)
        return tf.convert_to_tensor(outside)

    def cast(self, values: Array, dtype: str) -> Array:
        return tf.cast(values, dtype)

    def math(self, name: str, *values: Array) -> Array:
        if name in ("floor_divide", "mod") and values[0].dtype.is_floating:
            return _float_divmod(*values)[name == "mod"]
        return _MATH[name](*values)

    def where(self, condition: Array, if_true: Array, if_false: Array) -> Array:
        return tf.where(condition, if_true, if_false)

    def length(self, values: Array) -> Array:
        return tf.shape(values, tf.int64)[0]

    def reshape(self, values: Array, shape: Sequence[Array]) -> Array:
        return _with_static(tf.reshape(values, _sizes(shape)), shape)

    def broadcast(self, values: Array, shape: Sequence[Array]) -> Array:
        return _with_static(tf.broadcast_to(values, _sizes(shape)), shape)

    def take(self, values: Array, positions: Array) -> Array:
        return tf.gather(values, positions)

    def concatenate(self, first: Array, second: Array) -> Array:
        return tf.concat([first, second], 0)

    def nonzero(self, flags: Array) -> Array:
        return tf.where(flags)[:, 0]

    def offsets(self, lengths: Array) -> Array:
        return tf.pad(tf.cumsum(lengths), [[1, 0]])

    def item_rows(self, offsets: Array) -> Array:
        items = tf.range(offsets[-1])[None]
        return tf.raw_ops.UpperBound(
            sorted_inputs=offsets[None, 1:], values=items, out_type=tf.int64
        )[0]

    def any(self, flags: Array) -> Array:
        rank = flags.shape.rank
        return tf.reduce_any(flags, list(range(1, rank))) if rank > 1 else flags

    def find(self, table: Table, keys: list[Column]) -> Array:
        if table not in self._indexes:
            self._indexes[table] = TensorIndex(self, table.keys)
        return self._indexes[table].find([key.values for key in keys])

    def same_text(self, left: Array, right: Array) -> Array:
        return tf.equal(left, right)

    def compare_text(self, left: Array, right: Array) -> Array:
        # TensorFlow cannot order strings, so compare their zero-padded bytes, then their lengths.
        lengths = [tf.strings.length(texts) for texts in (left, right)]
        width = tf.reduce_max([1, *map(tf.reduce_max, lengths)])
        a, b = (
            tf.cast(tf.io.decode_raw(texts, tf.uint8, fixed_length=width), tf.int32)
            for texts in (left, right)
        )
        first_above, first_below = (
            tf.reduce_min(tf.where(differs, tf.range(width), width), -1)
            for differs in (a > b, a < b)
        )
        order = tf.where(
            first_above == first_below, lengths[0] - lengths[1], first_below - first_above
        )
        shape = tf.broadcast_static_shape(left.shape, right.shape)
        return tf.ensure_shape(tf.cast(tf.sign(order), tf.int64), shape)

    def text_length(self, texts: Array) -> Array:
        return tf.cast(tf.strings.length(texts), tf.int64)

    def to_text(self, integers: Array) -> Array:
        return tf.strings.as_string(integers)

    def join(self, texts: list[Array], separator: bytes) -> Array:
        return tf.strings.join(texts, separator)

    def tokens(self, texts: Array) -> tuple[Array, Array]:
        words = tf.strings.split(texts)
        return words.values, words.row_splits

    def hash_bucket(self, texts: Array, buckets: int) -> Array:
        return tf.strings.to_hash_bucket_fast(texts, buckets)

    def fail_if(self, rows: Array, cause: str) -> None:
        self.require(~tf.reduce_any(rows), f"{cause}, in {self.expression}")

    def require(self, condition: Array, message: str) -> None:
        self.checks.append(tf.debugging.Assert(condition, [message]))


def _sizes(shape: Sequence[Array]) -> Array:
    return tf.stack([tf.convert_to_tensor(size, tf.int64) for size in shape])


def _with_static(values: Array, shape: Sequence[Array]) -> Array:
    values.set_shape([None if tf.is_tensor(size) else size for size in shape])
    return values


def _float_divmod(a: Array, b: Array) -> tuple[Array, Array]:
    """As in Python, 1 // 0.1 is 9. TensorFlow's op floors the rounded quotient, and gives 10."""
    remainder = tf.truncatemod(a, b)
    quotient = (a - remainder) / b
    wrong_side = (remainder != 0) & ((b < 0) != (remainder < 0)) & ~tf.math.is_nan(remainder)
    quotient = tf.round(tf.where(wrong_side, quotient - 1, quotient))
    return tf.where(b == 0, a / b, quotient), tf.where(wrong_side, remainder + b, remainder)
