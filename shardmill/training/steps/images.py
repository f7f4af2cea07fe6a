"""Decoding and rescaling the image column of records or batches."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from shardmill.core.errors import SpecError
from shardmill.training.elements import Step, column, whole, without_autograph


def decode_images(
    feature: str = "image", *, channels: int = 3, size: tuple[int, int] | None = None
) -> Step:
    """Decode a PNG or JPEG column to uint8 [height, width, channels], resized if `size` is given.

    In a batch, the images must all have the same size, or be resized.
    """
    if channels not in (1, 3, 4):
        raise SpecError(f"channels must be 1, 3 or 4, not {channels!r}")

    def decode_one(encoded: tf.Tensor) -> tf.Tensor:
        image = tf.io.decode_image(encoded, channels, expand_animations=False)
        if size is None:
            return image
        return tf.saturate_cast(tf.round(tf.image.resize(image, size, antialias=True)), tf.uint8)

    def decode(encoded: tf.Tensor) -> tf.Tensor:
        if encoded.dtype != tf.string:
            raise SpecError(f"{feature!r} holds {encoded.dtype.name}, not encoded images")
        if encoded.shape.rank == 0:
            return decode_one(encoded)
        image = tf.TensorSpec([*(size or (None, None)), channels], tf.uint8)
        return tf.map_fn(decode_one, encoded, fn_output_signature=image)

    return _changing(feature, decode)


def rescale_images(feature: str = "image") -> Step:
    """Make an image column float32. Integers are divided by their dtype's largest value."""
    return _changing(feature, to_unit_range)


def to_unit_range(images: tf.Tensor) -> tf.Tensor:
    if images.dtype == tf.string:
        raise SpecError("the images are still encoded; apply decode_images() first")
    if images.dtype == tf.bool:
        return tf.cast(images, tf.float32)
    if images.dtype.is_integer and images.dtype.size > 2:
        raise SpecError(
            f"{images.dtype.name} does not tell how bright white is; cast the images to uint8, "
            "uint16, or floats from 0 to 1"
        )
    return tf.image.convert_image_dtype(images, tf.float32)


def _changing(name: str, change: Callable[[tf.Tensor], tf.Tensor]) -> Step:
    def apply(element: Any) -> Any:
        changed = {name: change(column(element, name))}
        if isinstance(element, tuple):
            return ({**element[0], **changed}, *element[1:])
        return {**element, **changed}

    return without_autograph(lambda dataset: dataset.map(whole(apply), tf.data.AUTOTUNE))
