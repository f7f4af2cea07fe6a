"""A dataset's elements as NumPy arrays, for PyTorch and JAX."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import tensorflow as tf


def as_numpy(dataset: tf.data.Dataset) -> "NumpyElements":
    """The elements as writable arrays, and a ragged batch as a list of arrays.

    Each loop over the result is a new pass, and `len` works where it does on the dataset.
    """
    return NumpyElements(dataset)


class NumpyElements:
    """What `as_numpy` returns."""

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
