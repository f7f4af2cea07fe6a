"""The elements of a tf.data.Dataset: their columns and rows, and their NumPy form."""

from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import tensorflow as tf

from shardmill.core.errors import SpecError
from shardmill.training.arguments import require_columns

TensorColumns = dict[str, Any]  # Tensors, or ragged tensors, by name.
Transformation = Callable[[tf.data.Dataset], tf.data.Dataset]  # What `Dataset.apply` takes.

_UNSET_GLOBAL_SEED = 87654321  # What TensorFlow takes in its place.

# For whatever builds datasets from our own functions. AutoGraph would take seconds to rewrite
# them to no effect, and would turn their SpecErrors into errors of its own.
without_autograph = tf.autograph.experimental.do_not_convert


def whole(function: Callable[[Any], Any]) -> Callable[..., Any]:
    """Make `function` take a tuple element as one argument; tf.data would spread it."""
    return lambda *parts: function(parts[0] if len(parts) == 1 else parts)


def column(element: Any, name: str) -> Any:
    """The named column of a dict, or of the features in a (features, label) tuple."""
    columns = element[0] if isinstance(element, tuple) else element
    if not isinstance(columns, Mapping):
        raise SpecError(f"no column {name!r}: the dataset's features are not a dict")
    require_columns([name], columns)
    return columns[name]


def require_verdict(verdict: tf.Tensor | tf.TensorSpec, ranks: list[int]) -> None:
    if verdict.dtype != tf.bool or verdict.shape.rank not in ranks:
        raise SpecError(
            f"a condition must give one boolean for each row, not {verdict.dtype.name} of shape "
            f"{verdict.shape}"
        )


def length(record: Any, name: str) -> tf.Tensor:
    """How many items the named sequence holds, in one unbatched record."""
    sequence = column(record, name)
    if isinstance(sequence, tf.RaggedTensor):
        raise SpecError(
            f"{name!r} is a ragged batch; this function takes records, so do not batch yet"
        )
    if sequence.shape.rank == 0:
        raise SpecError(f"{name!r} is a scalar, so it has no length")
    return tf.shape(sequence, tf.int64)[0]


def mask_rows(batch: Any, keep: tf.Tensor) -> Any:
    return take_rows(batch, tf.squeeze(tf.where(keep), 1))


def take_rows(batch: Any, rows: tf.Tensor) -> Any:
    return tf.nest.map_structure(lambda values: tf.gather(values, rows), batch)


def row_count(rows: Any) -> tf.Tensor:
    return tf.shape(tf.nest.flatten(rows)[0])[0]


def fresh_seeds(seed: int) -> tf.data.Dataset:
    """Endless random numbers, different in each pass and the same in each run."""
    return tf.data.Dataset.random(seed, rerandomize_each_iteration=True)


def common_seeds(seed: int) -> tf.data.Dataset:
    """The numbers that `fresh_seeds` gives where `tf.random.set_seed` was never called."""
    variant = tf.raw_ops.RandomDatasetV2(
        seed=_UNSET_GLOBAL_SEED,
        seed2=seed % (2**31 - 1),
        seed_generator=tf.raw_ops.DummySeedGenerator(),
        rerandomize_each_iteration=True,
        output_types=[tf.int64],
        output_shapes=[[]],
    )
    return tf.data.experimental.from_variant(variant, tf.TensorSpec((), tf.int64))


def as_numpy(dataset: tf.data.Dataset) -> "NumpyElements":
    """The elements as writable arrays, and a ragged batch as a list of arrays.

    Each loop over the result is a new pass, and `len` works where it does on the dataset.

    >>> import tensorflow as tf
    >>> from shardmill import training
    >>> list(training.as_numpy(tf.data.Dataset.range(3).batch(2)))
    [array([0, 1]), array([2])]
    """
    return NumpyElements(dataset)


class NumpyElements:
    """The iterable that `as_numpy` returns."""

    def __init__(self, dataset: tf.data.Dataset) -> None:
        self._dataset = dataset

    def __iter__(self) -> Iterator[Any]:
        return (tf.nest.map_structure(_arrays, element) for element in self._dataset)

    def __len__(self) -> int:
        return len(self._dataset)


def _arrays(tensor: Any) -> Any:
    if isinstance(tensor, tf.RaggedTensor):
        values, offsets = _arrays(tensor.values), tensor.row_splits.numpy()
        return [values[start:end] for start, end in pairwise(offsets)]
    return np.asarray(tensor.numpy(), tensor.dtype.as_numpy_dtype)
