"""Choosing rows at read time. Every function here takes records or batches, unless it says not."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from shardmill.training.arguments import require_count
from shardmill.training.elements import (
    Step,
    column,
    length,
    mask_rows,
    require_verdict,
    whole,
    without_autograph,
)

Predicate = Callable[[Any], tf.Tensor]


def keep(dataset: tf.data.Dataset, predicate: Predicate) -> tf.data.Dataset:
    """Filter whole elements if the predicate gives a scalar, and a batch's rows if a vector."""
    verdict = dataset.map(whole(predicate)).element_spec
    require_verdict(verdict, ranks=[0, 1])
    if verdict.shape.rank == 0:
        return dataset.filter(whole(predicate))
    judged = dataset.map(whole(lambda batch: (batch, predicate(batch))))
    return judged.filter(lambda _, kept: tf.reduce_any(kept)).map(mask_rows)


def select(
    predicate: Predicate | None, *, evaluation: Predicate | None = None, training: bool = True
) -> Step:
    """Keep the rows that pass `predicate` in training, and those that pass `evaluation` otherwise.

    A predicate takes the whole element. None keeps every row.
    """
    chosen = predicate if training else evaluation
    return lambda dataset: dataset if chosen is None else keep(dataset, chosen)


def drop_unlabelled(label: str = "label") -> Step:
    """Drop the rows whose label is -1."""
    return without_autograph(select(lambda row: tf.cast(_target(row, label), tf.float64) != -1))


def drop_by_length(limits: Mapping[str, int | None], *, keep_empty: bool = False) -> Step:
    """Drop the records in which a named sequence is empty, or longer than its limit.

    This step takes records only.
    """

    def fits(record: Any) -> tf.Tensor:
        verdict = tf.constant(True)
        for name, limit in limits.items():
            items = length(record, name)
            verdict &= items >= (0 if keep_empty else 1)
            if limit is not None:
                verdict &= items <= limit
        return verdict

    return without_autograph(select(fits))


@without_autograph
def separate_classes(
    dataset: tf.data.Dataset, classes: int, *, label: str = "label"
) -> tuple[tf.data.Dataset, tf.data.Dataset]:
    """The rows of classes 0 to `classes` - 1, with one-hot labels; and all others, unchanged."""
    require_count("classes", classes)

    def is_supervised(element: Any) -> tf.Tensor:
        values = tf.cast(_target(element, label), tf.int64)
        return (values >= 0) & (values < classes)

    def one_hot(element: Any) -> Any:
        values = tf.one_hot(tf.cast(_target(element, label), tf.int64), classes)
        if isinstance(element, tuple):
            return (element[0], values, *element[2:])
        return {**element, label: values}

    supervised = keep(dataset, is_supervised).map(whole(one_hot))
    return supervised, keep(dataset, lambda element: ~is_supervised(element))


@without_autograph
def separate_targets(
    dataset: tf.data.Dataset, threshold: float, *, target: str = "label"
) -> tuple[tf.data.Dataset, tf.data.Dataset]:
    """The rows with target < threshold, and those with target >= threshold. NaN is in neither."""

    def compare(operator: Callable[[tf.Tensor, tf.Tensor], tf.Tensor]) -> tf.data.Dataset:
        def predicate(element: Any) -> tf.Tensor:
            values = _target(element, target)
            if values.dtype.is_floating:
                return operator(values, tf.constant(float(threshold), values.dtype))
            return operator(tf.cast(values, tf.int64), tf.constant(math.ceil(threshold), tf.int64))

        return keep(dataset, predicate)

    return compare(tf.less), compare(tf.greater_equal)


def _target(element: Any, name: str) -> tf.Tensor:
    """The second part of a (features, label) tuple, or the named column of a dict."""
    return element[1] if isinstance(element, tuple) else column(element, name)
