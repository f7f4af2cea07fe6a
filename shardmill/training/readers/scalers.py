"""scikit-learn's fitted scalers as TensorFlow ops."""

import math
import sys
from typing import Any, Protocol, TypeGuard

import tensorflow as tf

from shardmill.core.errors import SpecError


class Scaler(Protocol):
    """A `MinMaxScaler` or `StandardScaler`, for type checkers that do not have scikit-learn."""

    def inverse_transform(self, values: Any, /) -> Any: ...


def is_scaler(candidate: object) -> TypeGuard[Scaler]:
    # Whoever holds a scaler has imported this module, and nobody else needs scikit-learn.
    module = sys.modules.get("sklearn.preprocessing")
    return module is not None and isinstance(candidate, module.MinMaxScaler | module.StandardScaler)


def scale(scaler: Any, batch: tf.Tensor) -> tf.Tensor:
    """The scaler's `transform`, computed in float64 and given as float32.

    The scaler may have been fitted on flattened rows, or on their last axis.
    """
    kind, shape = type(scaler).__name__, batch.shape[1:].as_list()
    if not hasattr(scaler, "n_features_in_"):
        raise SpecError(f"the {kind} is not fitted; call its fit or partial_fit first")
    if scaler.n_features_in_ not in (math.prod(shape), *shape[-1:]):
        raise SpecError(
            f"the {kind} was fitted on {scaler.n_features_in_} features, but the rows have shape "
            f"{tuple(shape)}"
        )
    values = tf.reshape(tf.cast(batch, tf.float64), [-1, scaler.n_features_in_])
    if hasattr(scaler, "min_"):
        values = values * scaler.scale_ + scaler.min_
        if scaler.clip:
            values = tf.clip_by_value(values, *map(float, scaler.feature_range))
    else:
        values = values - scaler.mean_ if scaler.with_mean else values
        values = values / scaler.scale_ if scaler.with_std else values
    return tf.reshape(tf.cast(values, tf.float32), [-1, *shape])
