"""Choosing rows at read time, and carving a dataset into parts. Most functions take batches too."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import tensorflow as tf

from shardmill.core.errors import SpecError
from shardmill.training.arguments import require_count
from shardmill.training.tfdata.elements import (
    Transformation,
    column,
    length,
    mask_rows,
    require_verdict,
    whole,
    without_autograph,
)
from shardmill.training.tfdata.tensorflow_private import is_repeated

Predicate = Callable[[Any], tf.Tensor]
_HASH_BUCKETS = 2**40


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
) -> Transformation:
    """Keep the rows that pass `predicate` in training, and those that pass `evaluation` otherwise.

    A predicate takes the whole element. None keeps every row.

    >>> import tensorflow as tf
    >>> from shardmill import training
    >>> rows = tf.data.Dataset.from_tensor_slices({"age": [12, 30, 45]})
    >>> adults = rows.apply(training.select(lambda row: row["age"] >= 18))
    >>> [int(row["age"]) for row in adults]
    [30, 45]
    """
    chosen = predicate if training else evaluation
    return lambda dataset: dataset if chosen is None else keep(dataset, chosen)


def drop_unlabelled(label: str = "label") -> Transformation:
    """Drop the rows whose label is -1.

    >>> import tensorflow as tf
    >>> from shardmill import training
    >>> rows = tf.data.Dataset.from_tensor_slices({"label": [1, -1, 0]})
    >>> [int(row["label"]) for row in rows.apply(training.drop_unlabelled())]
    [1, 0]
    """
    return without_autograph(select(lambda row: tf.cast(_target(row, label), tf.float64) != -1))


def drop_by_length(limits: Mapping[str, int | None], *, keep_empty: bool = False) -> Transformation:
    """Drop the records in which a named sequence is empty, or longer than its limit.

    The dataset must hold records, not batches.

    >>> import tensorflow as tf
    >>> from shardmill import training
    >>> tokens = tf.ragged.constant([[7, 0, 9], [4, 5], [1, 2, 3, 6]])
    >>> records = tf.data.Dataset.range(3).map(lambda row: {"tokens": tokens[row]})
    >>> changed = records.apply(training.drop_by_length({"tokens": 3}))
    >>> [element["tokens"].numpy().tolist() for element in changed]
    [[7, 0, 9], [4, 5]]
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
    """The rows of classes 0 to `classes` - 1, with one-hot labels; and all others, unchanged.

    >>> import tensorflow as tf
    >>> from shardmill import training
    >>> rows = tf.data.Dataset.from_tensor_slices({"label": [1, 5]})
    >>> known, others = training.separate_classes(rows, 2)
    >>> [row["label"].numpy().tolist() for row in [*known, *others]]
    [[0.0, 1.0], 5]
    """
    require_count("classes", classes)

    def is_supervised(element: Any) -> tf.Tensor:
        values = tf.cast(_target(element, label), tf.float64)
        return (values >= 0) & (values < classes) & (values == tf.floor(values))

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
    """The rows with target < threshold, and those with target >= threshold. NaN is in neither.

    >>> import tensorflow as tf
    >>> from shardmill import training
    >>> rows = tf.data.Dataset.from_tensor_slices({"label": [1, 5, 9]})
    >>> [[int(row["label"]) for row in part] for part in training.separate_targets(rows, 5)]
    [[1], [5, 9]]
    """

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


@without_autograph
def carve(
    dataset: tf.data.Dataset,
    weights: Sequence[float],
    *,
    seed: int | None = None,
    by: str | None = None,
) -> list[tf.data.Dataset]:
    """One part for each weight. The parts are disjoint, complete and the same in every epoch.

    By default elements are dealt by position, so sizes are exact: in consecutive ranges, or with
    a `seed` as if after a shuffle. The dataset's order must then be fixed. With `by`, rows are
    dealt by a hash of that column, so any order will do and sizes are approximate.

    >>> import tensorflow as tf
    >>> from shardmill import training
    >>> [list(map(int, part)) for part in training.carve(tf.data.Dataset.range(5), [4, 1])]
    [[0, 1, 2, 3], [4]]
    """
    if not all(0 <= weight < math.inf for weight in weights) or not sum(weights):
        raise SpecError(f"weights must be numbers from 0 up, and not all 0: {weights!r}")
    if by is not None:
        return [_by_hash(dataset, by, seed, *ends) for ends in _ranges(weights, _HASH_BUCKETS)]
    size = _stable_size(dataset)
    return [_by_position(dataset, size, seed, *ends) for ends in _ranges(weights, size)]


def _ranges(weights: Sequence[float], size: int) -> list[tuple[int, int]]:
    running = np.cumsum([0, *weights])
    bounds = [round(size * float(share)) for share in running / running[-1]]
    return list(pairwise(bounds))


def _by_hash(
    dataset: tf.data.Dataset, name: str, seed: int | None, start: int, end: int
) -> tf.data.Dataset:
    def belongs(element: Any) -> tf.Tensor:
        key = column(element, name)
        if key.dtype.is_floating:
            key = tf.where(key == 0, tf.zeros_like(key), key)  # -0.0 has another text than 0.0.
        text = key if key.dtype == tf.string else tf.strings.as_string(key)
        bucket = tf.strings.to_hash_bucket_fast(f"{seed or 0}:" + text, _HASH_BUCKETS)
        return (bucket >= start) & (bucket < end)

    return keep(dataset, belongs)


def _by_position(
    dataset: tf.data.Dataset, size: int, seed: int | None, start: int, end: int
) -> tf.data.Dataset:
    if seed is None:
        part = dataset.skip(start).take(end - start)
    else:
        # RandomState's stream is frozen, so the parts also outlast an upgrade of NumPy.
        places = np.random.RandomState(seed).permutation(size)
        chosen = tf.data.Dataset.from_tensor_slices((places >= start) & (places < end))
        marked = tf.data.Dataset.zip(dataset, chosen)
        part = marked.filter(lambda _, kept: kept).map(lambda element, _: element)
    return part.apply(tf.data.experimental.assert_cardinality(end - start))


def _stable_size(dataset: tf.data.Dataset) -> int:
    """The number of elements in a dataset that ends, and is the same in each pass."""
    if dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise SpecError("an endless dataset has no positions to carve by; carve before repeating")
    if is_repeated(dataset):
        raise SpecError(
            "this dataset gives each row several times, so its parts would leak into each other; "
            "carve before repeating (load with epochs=1), or carve `by` a column"
        )
    for compared in (dataset.take(16), dataset):  # Most changes show at once.
        size, digest = _size_and_digest(compared)
        if (size, digest) != _size_and_digest(compared):
            raise SpecError(
                "this dataset changes between epochs, so its parts would leak into each other; "
                "carve before shuffling (load with shuffle=False), or carve `by` a column"
            )
    return size


def _size_and_digest(dataset: tf.data.Dataset) -> tuple[int, int]:
    """The number of elements in one pass, and a hash of them in their order."""

    def add(state: tuple[tf.Tensor, tf.Tensor], element: Any) -> tuple[tf.Tensor, tf.Tensor]:
        parts = map(tf.io.serialize_tensor, tf.nest.flatten(element, expand_composites=True))
        content = tf.strings.join([tf.strings.as_string(state[1]), *parts])
        return state[0] + 1, tf.strings.to_hash_bucket_fast(content, 2**62)

    size, digest = dataset.reduce((np.int64(0), np.int64(0)), add)
    return int(size), int(digest)
