"""Inverting a slice of a scaled column, whose statistics may differ from position to position."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmill.core.columns import Column
from shardmill.core.schema import ColumnType
from shardmill.transforms.expressions.numpy_backend import NumpyBackend
from shardmill.transforms.operations.shapes import index


@dataclass
class Slices:
    """The slices that an inversion has passed, outermost first.

    Part of a tensor is widened to the whole, so that it meets the right statistics, and is cut out
    again at the end. A list has no fixed length to widen to, so what lies beside it is cut instead.
    """

    _of_lists: list[Any] = field(default_factory=list)
    _of_tensors: list[NDArray[np.int64]] = field(default_factory=list)  # Flat positions.

    def widen(self, y: Column, whole: ColumnType, parts: list[Any]) -> Column:
        if whole.is_list:
            first, *parts = parts
            self._of_lists.append(first)
        everything = Column("int64", np.arange(whole.width).reshape(1, *whole.item_shape))
        positions = index(NumpyBackend(1), everything, parts=parts).values[0]
        self._of_tensors.append(positions)
        sources = np.zeros(whole.width, np.int64)  # What was cut away repeats the first value.
        sources[positions.ravel()] = np.arange(positions.size)
        return _gather(y, sources.reshape(whole.item_shape))

    def beside(self, other: Any) -> Any:
        """An operation's other input, such as a parallel list of keys, cut as the values were."""
        for part in reversed(self._of_lists):
            if isinstance(other, Column) and other.offsets is not None:
                other = index(NumpyBackend(len(other)), other, parts=[part])
        return other

    def narrow(self, x: Column) -> Column:
        for positions in reversed(self._of_tensors):
            x = _gather(x, positions)
        return x


def _gather(column: Column, positions: NDArray[np.int64]) -> Column:
    flat = column.values.reshape((len(column.values), column.type.width))
    return replace(column, values=flat[:, positions])
