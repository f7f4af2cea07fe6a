"""Bring scalars, tensors and lists to one layout, so that an operation sees only plain arrays."""

import math
from dataclasses import dataclass, replace
from functools import reduce
from operator import and_, or_
from typing import Any

import numpy as np

from shardmill.core.columns import Column
from shardmill.core.errors import SpecError
from shardmill.core.schema import FLOATS
from shardmill.transforms.expressions.backend import Array, Backend
from shardmill.transforms.expressions.sizes import check_list_size, check_repeated_text


@dataclass(frozen=True, eq=False)
class Aligned:
    """Arrays that broadcast against each other, and the rows that they belong to."""

    xp: Backend
    values: list[Array]
    item_shape: tuple[int, ...]
    valid: Array
    offsets: Array

    def column(self, dtype: str, values: Array) -> Column:
        return Column(dtype, values, self.valid, self.offsets)

    def expand(self, values: Array) -> Array:
        """Broadcast to the full shape."""
        return self.xp.broadcast(values, (self.xp.length(self.values[0]), *self.item_shape))

    def rows_with(self, flags: Array) -> Array:
        return rows_with(self.xp, self.column("bool", flags))


def align(xp: Backend, *columns: Column) -> Aligned:
    """The columns' values in one layout.

    A scalar goes with every value of its row, tensors broadcast, and lists pair up item by item.
    A row is missing if it is missing in any of the columns.
    """
    valid = all_of(*(column.valid for column in columns))
    lists = [column for column in columns if column.offsets is not None]
    if not lists and not any(column.item_shape for column in columns):
        return Aligned(xp, [column.values for column in columns], (), valid, None)
    rank = max(len(column.item_shape) for column in lists or columns)
    try:
        item_shape = np.broadcast_shapes(*(column.item_shape for column in columns))
        if len(item_shape) > rank:
            raise ValueError
    except ValueError:
        types = " and ".join(str(column.type) for column in columns)
        raise SpecError(f"the shapes of {types} do not go together") from None
    values = [column.values for column in columns]
    offsets = lists[0].offsets if lists else None
    _check_broadcast(xp, columns, math.prod(item_shape), offsets)
    if any(other.offsets is not offsets for other in lists) or (
        lists and any(column.offsets is None and column.valid is not None for column in columns)
    ):
        values, valid, offsets = _pair_lists(xp, columns, valid)
    for place, column in enumerate(columns):
        if lists and column.offsets is None:
            values[place] = xp.take(values[place], xp.item_rows(offsets))
        if padding := rank - len(column.item_shape):
            values[place] = with_item_shape(xp, values[place], (1,) * padding + column.item_shape)
    return Aligned(xp, values, item_shape, valid, offsets)


def _check_broadcast(xp: Backend, columns: tuple[Column, ...], width: int, offsets: Array) -> None:
    """Refuse a layout, of `width` values an item, that is too large and larger than any column."""
    shaped = [column for column in columns if offsets is None or column.offsets is not None]
    if width > max(column.type.width for column in shaped):
        check_list_size(xp, offsets, width)
    for column in (column for column in columns if column.dtype == "bytes"):
        times = width // max(column.type.width, 1)
        if column.offsets is None and offsets is not None:
            check_repeated_text(xp, column, times * (offsets[1:] - offsets[:-1]))
        elif times > 1:
            check_repeated_text(xp, column, times)


def _pair_lists(
    xp: Backend, columns: tuple[Column, ...], valid: Array
) -> tuple[list[Array], Array, Array]:
    lengths = [list_lengths(column) for column in columns if column.offsets is not None]
    filled = all_of(valid, *(length > 0 for length in lengths))
    uneven = reduce(or_, (length != lengths[0] for length in lengths))
    xp.fail_if(filled & uneven, "lists of different lengths")
    values = [
        column.values
        if column.offsets is None
        else xp.take(column.values, xp.nonzero(xp.take(filled, xp.item_rows(column.offsets))))
        for column in columns
    ]
    # Serving cannot tell an empty list from a missing one, so beside a full list it is missing.
    return values, all_of(valid, ~uneven), xp.offsets(lengths[0] * xp.cast(filled, "int64"))


def all_of(*flags: Array) -> Array:
    """The conjunction of flags, where None means all true."""
    given = [flag for flag in flags if flag is not None]
    return reduce(and_, given) if given else None


def list_lengths(column: Column) -> Array:
    return column.offsets[1:] - column.offsets[:-1]


def is_present(xp: Backend, column: Column) -> Array:
    if column.offsets is not None:
        return list_lengths(column) > 0
    return filled(xp, True, xp.rows) if column.valid is None else column.valid


def rows_with(xp: Backend, flags: Column) -> Array:
    """For each row, whether it is present and has a true flag."""
    found = xp.any(flags.values)
    if flags.offsets is not None:
        totals = xp.take(xp.offsets(xp.cast(found, "int64")), flags.offsets)
        found = totals[1:] > totals[:-1]
    return all_of(found, flags.valid)


def filled(xp: Backend, value: Any, count: Array) -> Array:
    return xp.broadcast(scalar(xp, value), (count,))


def scalar(xp: Backend, value: Any) -> Array:
    return xp.constant(np.asarray(value))


def with_item_shape(xp: Backend, values: Array, item_shape: tuple[int, ...]) -> Array:
    return xp.reshape(values, (xp.length(values), *item_shape))


def only_where(xp: Backend, present: Array, column: Column) -> Column:
    """The column, missing also in the rows that are not `present`, where None means all."""
    if present is None:
        return column
    aligned = align(xp, column, Column("bool", present, present))
    return aligned.column(column.dtype, aligned.values[0])


def item_places(xp: Backend, offsets: Array) -> tuple[Array, Array]:
    """The row of each item of a list column, and its place in that row."""
    rows = xp.item_rows(offsets)
    return rows, xp.arange(xp.length(rows)) - xp.take(offsets, rows)


def as_list(xp: Backend, column: Column) -> Column:
    """A list as it is, or a tensor as the list of the items along its first axis."""
    if column.offsets is not None:
        return column
    if not column.item_shape:
        raise SpecError(f"a list or tensor is needed here, but this is a single {column.dtype}")
    count, *item_shape = column.item_shape
    items = xp.reshape(column.values, (xp.rows * count, *item_shape))
    offsets = xp.arange(xp.rows + 1) * count
    return only_where(xp, column.valid, Column(column.dtype, items, None, offsets))


def as_float(xp: Backend, column: Column) -> Column:
    if column.dtype == "bytes":
        raise SpecError("a number is needed here, but this is text")
    return replace(column, dtype="float64", values=xp.cast(column.values, "float64"))


def rest_of(xp: Backend, values: Array) -> Array:
    """What numbers lose when they become float64, which only 64-bit integers can."""
    if values.dtype.name not in ("int64", "uint64"):
        return xp.broadcast(scalar(xp, 0.0), (xp.length(values), *values.shape[1:]))
    low = xp.math("mod", xp.cast(values, "int64"), scalar(xp, 4096))
    high = xp.cast(xp.cast(values, "int64") - low, values.dtype.name)  # Which float64 holds.
    return xp.cast(high, "float64") - xp.cast(values, "float64") + xp.cast(low, "float64")


def as_integer(xp: Backend, column: Column) -> Column:
    if column.dtype == "bytes" or column.dtype in FLOATS:
        raise SpecError(f"an integer is needed here, but this is {column.type}")
    integers = replace(column, dtype="int64", values=xp.cast(column.values, "int64"))
    if column.dtype == "uint64":
        wrapped = replace(integers, dtype="bool", values=integers.values < 0)
        xp.fail_if(rows_with(xp, wrapped), "a value is too large for int64")
    return integers


def require_text(column: Column) -> Column:
    if column.dtype != "bytes":
        advice = "to read a column as text, declare it bytes under source.schema"
        raise SpecError(f"text is needed here, but this is {column.type}; {advice}")
    return column


def as_text(xp: Backend, column: Column) -> Column:
    if column.dtype == "bytes":
        return column
    if column.dtype in FLOATS:
        raise SpecError('text or an integer is needed here; use cast(x, "int64") or bucketize(x)')
    integers = column if column.dtype == "uint64" else as_integer(xp, column)
    return replace(column, dtype="bytes", values=xp.to_text(integers.values))


def as_key(xp: Backend, column: Column) -> Column:
    """The column as bytes, float64 or the bits of int64, so that a key's width does not matter."""
    if column.dtype in FLOATS:
        return as_float(xp, column)
    if column.dtype == "bytes":
        return column
    return replace(column, dtype="int64", values=xp.cast(column.values, "int64"))


def common(xp: Backend, *columns: Column) -> list[Column]:
    """The columns in one dtype: bytes, bool, timestamp, int64 or float64."""
    dtypes = {column.dtype for column in columns}
    if dtypes in ({"bytes"}, {"bool"}, {"timestamp"}):
        return list(columns)
    if "bytes" in dtypes:
        raise SpecError("text and numbers cannot be mixed here")
    return numbers(xp, *columns)


def alike(xp: Backend, *columns: Column) -> list[Column]:
    """The columns in one dtype: their own if they share it, and else the `common` one."""
    return list(columns) if len({column.dtype for column in columns}) == 1 else common(xp, *columns)


def numbers(xp: Backend, *columns: Column) -> list[Column]:
    """The columns as int64 if all are integers, and else as float64."""
    exact = all(column.dtype not in (*FLOATS, "bytes") for column in columns)
    return [(as_integer if exact else as_float)(xp, column) for column in columns]
