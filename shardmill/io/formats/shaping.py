"""From a column's values laid end to end, and a count for each row, to the column."""

from typing import Any

import numpy as np

from shardmill.core.columns import Column, Texts, offsets_of
from shardmill.core.kernels.compiler import Flags, Ints
from shardmill.core.schema import ColumnType


def wrong_lengths(kind: ColumnType, counts: Ints) -> Flags:
    """The rows whose values do not fill the type's shape. A row without values is missing."""
    return counts % kind.width != 0 if kind.is_list else (counts != kind.width) & (counts != 0)


def shape_rows(kind: ColumnType, values: Any, counts: Ints, present: Flags) -> Column:
    """The column with `counts` values a row. `present` tells an empty list from a missing one."""
    width = kind.width
    if kind.is_list:
        offsets = offsets_of(counts // width)
        valid = None if present.all() else present
        return Column(kind.dtype, values.reshape((offsets[-1], *kind.item_shape)), valid, offsets)
    if len(values) == len(counts) * width:
        return Column(kind.dtype, values.reshape((len(counts), *kind.item_shape)))
    if not len(values):
        return Column.missing(kind, len(counts))
    items = values.reshape((len(values) // width, *kind.item_shape))
    return Column(kind.dtype, items[np.maximum(np.cumsum(counts > 0) - 1, 0)], counts > 0)


def text_column(texts: list[str] | tuple[str, ...]) -> Column:
    """A column of parts of paths, which need not be valid Unicode."""
    return Column("bytes", Texts.from_list([t.encode(errors="surrogateescape") for t in texts]))
