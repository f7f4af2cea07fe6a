"""Inputs that Keras has rounded, which the layer takes only where that changes no feature.

`fit`, `evaluate` and `predict` turn float64 arrays into float32, and a model then casts them to the
dtypes of its inputs. No layer can prevent that, but a traced one can see the cast.
"""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from shardmill.core.errors import DataError
from shardmill.core.schema import FLOATS
from shardmill.serving.arrays import by_name
from shardmill.serving.served import Served
from shardmill.serving.tensor_columns import as_tensor
from shardmill.serving.tensors import Tensors, TensorTransform

_DIGITS = {tf.float32: 24, tf.float16: 11, tf.bfloat16: 8}  # Binary ones.
_TOLERANCE = 1e-4  # How far a float feature may move, or by what share of it if it is above 1.
_LIST_PLACES = 4  # So many neighbours in a list are moved independently.
_ADVICE = (
    "in Keras, fit and predict round arrays to float32, so give them float64 as "
    "tf.data.Dataset.from_tensor_slices(inputs).batch(32), or call the model directly"
)


def unless_rounded(transform: TensorTransform, inputs: Any) -> Tensors:
    """The features, or an error if the inputs have lost digits that a feature depends on."""
    given, checks = dict(by_name(inputs, transform.inputs)), []
    errors: dict[str, float] = {}  # By what share of it each rounded input may be off.
    for name, kind in transform.inputs.items():
        given[name] = tensor = tf.ragged.map_flat_values(
            _before_cast, as_tensor(name, given[name], kind)
        )
        digits = _DIGITS.get(tensor.dtype)
        if digits and kind.dtype == "float64":
            given[name], errors[name] = tf.cast(tensor, tf.float64), 2.0**-digits
        elif digits and kind.dtype not in FLOATS:
            is_large = tf.reduce_any(tf.abs(tf.cast(tensor, tf.float64)) >= 2.0**digits)
            message = f"{name} came as {tensor.dtype.name}, which rounds such integers; {_ADVICE}"
            checks.append(tf.debugging.Assert(~is_large, [message]))
        elif kind.dtype == "int64" and _shows_cast_nan(tensor):
            raise DataError(
                f"{name!r} holds -2**63, which is what a Keras model makes of NaN in an integer "
                "input; call its predict, or make the input ragged"
            )
    for name in sorted(_tested_for_equality(transform.served) & errors.keys() if errors else ()):
        raise DataError(f"{name!r} came rounded, and a feature needs its exact value; {_ADVICE}")
    features = transform(given)
    for moved in _moved(transform, given, errors):
        for name, other in transform(given | moved).items():
            message = f"an input came rounded, which could change the feature {name}; {_ADVICE}"
            checks.append(tf.debugging.Assert(_is_close(features[name], other), [message]))
    if not checks:
        return features
    with tf.control_dependencies(checks):
        return tf.nest.map_structure(tf.identity, features, expand_composites=True)


def _before_cast(tensor: tf.Tensor) -> tf.Tensor:
    """The floats that a traced tensor was cast from, in its shape. Otherwise the tensor itself."""
    if not tf.is_symbolic_tensor(tensor):
        return tensor
    source = tensor
    while source.op.type in ("Squeeze", "ExpandDims", "Reshape", "Identity"):
        source = source.op.inputs[0]
    if source.op.type != "Cast" or not source.op.inputs[0].dtype.is_floating:
        return tensor
    return tf.ensure_shape(tf.reshape(source.op.inputs[0], tf.shape(tensor)), tensor.shape)


def _shows_cast_nan(tensor: Any) -> bool:
    """Whether an untraced tensor, whose cast cannot be seen, holds what x86 makes of NaN."""
    is_readable = tf.executing_eagerly() and tensor.dtype == tf.int64
    return is_readable and bool(tf.reduce_any(tensor == tf.int64.min))


def _tested_for_equality(served: Served) -> set[str]:
    """The inputs behind floats that are keys, or meet `==`. Moving them would show no change."""
    graph, tested = served.fitted.program.graph, set[int]()
    for node in (graph[position] for position in graph.reach(served.features().values())):
        if node.op in ("pick", "row_distinct"):
            tested.add(node.inputs[0])
        elif node.options.get("symbol") in ("==", "!="):
            tested.update(node.inputs[:2])
        elif node.sees:
            tested.update(node.analyzer.per(node.inputs))
    kinds = served.types({str(position): position for position in tested})
    return set(graph.columns(int(at) for at, kind in kinds.items() if kind.dtype in FLOATS))


def _moved(
    transform: TensorTransform, given: Tensors, errors: dict[str, float]
) -> Iterator[Tensors]:
    """The rounded inputs at the ends of their ranges.

    A row's values are numbered, and each bit of the numbers sends them up or down once. So any two
    move both together and apart, and neither a sum nor a difference hides their errors.
    """
    numbers, count = {}, 0
    for name in errors:
        kind, values = transform.inputs[name], getattr(given[name], "flat_values", given[name])
        places = kind.width * (_LIST_PLACES if kind.is_list else 1)
        numbers[name] = count + tf.reshape(tf.range(tf.size(values)), tf.shape(values)) % places
        count += places
    for bit in range((count - 1).bit_length() + 1 if count else 0):
        signs = {name: tf.cast(numbers[name] // 2**bit % 2 * 2 - 1, tf.float64) for name in errors}
        for way in (1, -1):
            yield {
                name: tf.ragged.map_flat_values(
                    tf.multiply, given[name], 1 + way * error * signs[name]
                )
                for name, error in errors.items()
            }


def _is_close(feature: Any, other: Any) -> tf.Tensor:
    agreements = []
    for parts in zip(*(tf.nest.flatten(one, True) for one in (feature, other)), strict=True):
        size = tf.minimum(*map(tf.size, parts))  # If they differ, so do the row splits.
        a, b = (tf.reshape(part, [-1])[:size] for part in parts)
        agrees = a == b
        if a.dtype.is_floating:
            agrees |= tf.math.is_nan(a) & tf.math.is_nan(b)
            agrees |= tf.abs(a - b) < _TOLERANCE * tf.maximum(tf.abs(a), 1)
        agreements.append(tf.reduce_all(agrees))
    return tf.reduce_all(agreements)
