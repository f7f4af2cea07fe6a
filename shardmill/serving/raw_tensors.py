"""Raw little-endian numbers as tensors, for training and serving. Jobs never import this."""

import tensorflow as tf


def decode_numbers(data: tf.Tensor, dtype: tf.DType, *, little_endian: bool = True) -> tf.Tensor:
    """`tf.io.decode_raw`, for the unsigned types that it lacks too."""
    stand_in = {tf.uint32: tf.int32, tf.uint64: tf.int64}.get(dtype)
    numbers = tf.io.decode_raw(data, stand_in or dtype, little_endian)
    return tf.bitcast(numbers, dtype) if stand_in else numbers
