"""Comparisons, conditions and missing values."""

import operator
from dataclasses import replace

from shardmill.core.columns import Column
from shardmill.core.errors import SpecError
from shardmill.transforms.expressions.alignment import (
    align,
    all_of,
    as_float,
    common,
    is_present,
    rows_with,
    scalar,
    with_item_shape,
)
from shardmill.transforms.expressions.backend import Backend
from shardmill.transforms.expressions.registry import function, operation

_TESTS = {
    "==": operator.eq, "!=": operator.ne,
    "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge,
}  # fmt: skip


def _condition(column: Column) -> Column:
    if column.dtype != "bool":
        raise SpecError(f"a condition is needed here, but this is {column.type}; compare it")
    return column


@operation
def compare(xp: Backend, left: Column, right: Column, *, symbol: str) -> Column:
    left, right = common(xp, left, right)
    aligned = align(xp, left, right)
    a, b = aligned.values
    if left.dtype == "bytes" and symbol in ("==", "!="):
        a, b = xp.same_text(a, b), scalar(xp, True)
    elif left.dtype == "bytes":
        a, b = xp.compare_text(a, b), scalar(xp, 0)
    elif left.dtype == "bool":
        a, b = xp.cast(a, "int64"), xp.cast(b, "int64")
    return aligned.column("bool", _TESTS[symbol](a, b))


@operation
def not_(xp: Backend, x: Column) -> Column:
    return replace(x, values=~_condition(x).values)


@operation
def or_(xp: Backend, left: Column, right: Column) -> Column:
    """As in SQL, true beside missing is true: `is_missing(x) or x > 0` keeps the missing rows."""
    aligned = align(xp, _condition(left), _condition(right))
    if left.type.shape or right.type.shape or aligned.valid is None:
        return aligned.column("bool", aligned.values[0] | aligned.values[1])
    settled = rows_with(xp, left) | rows_with(xp, right)
    return Column("bool", settled, settled | aligned.valid)


@operation
def and_(xp: Backend, left: Column, right: Column) -> Column:
    return not_(xp, or_(xp, not_(xp, left), not_(xp, right)))


@function
def any_(xp: Backend, x: Column) -> Column:
    return Column("bool", rows_with(xp, _condition(x)), x.valid if x.offsets is None else None)


@function
def all_(xp: Backend, x: Column) -> Column:
    return not_(xp, any_(xp, not_(xp, x)))


@function
def where(xp: Backend, condition: Column, if_true: Column, if_false: Column) -> Column:
    """With one condition a row, only the chosen side has to be present."""
    if_true, if_false = common(xp, if_true, if_false)
    sides = (if_true, if_false)
    if _condition(condition).type.shape or any(side.offsets is not None for side in sides):
        aligned = align(xp, condition, if_true, if_false)
        return aligned.column(if_true.dtype, xp.where(*aligned.values))
    aligned = align(xp, condition, *sides)
    valid = None
    if any(side.valid is not None for side in sides):
        valid = xp.where(condition.values, is_present(xp, if_true), is_present(xp, if_false))
    return Column(if_true.dtype, xp.where(*aligned.values), all_of(condition.valid, valid))


@function
def is_missing(xp: Backend, x: Column) -> Column:
    return Column("bool", ~is_present(xp, x))


@function
def is_nan(xp: Backend, x: Column) -> Column:
    return replace(x, dtype="bool", values=xp.math("isnan", as_float(xp, x).values))


@function
def fill_missing(xp: Backend, x: Column, value: Column) -> Column:
    """A missing or empty list becomes a list of the one value."""
    present = is_present(xp, x)
    if x.offsets is None and value.offsets is None:
        result = where(xp, Column("bool", present), x, value)
        return replace(result, valid=None) if value.valid is None else result
    if x.offsets is None or value.type.shape not in ((), x.item_shape):
        raise SpecError(f"{x.type} cannot be filled with {value.type}")
    x, value = common(xp, x, value)
    is_filled = ~present & is_present(xp, value)
    offsets = x.offsets + xp.offsets(xp.cast(is_filled, "int64"))
    fills = xp.take(value.values, xp.nonzero(is_filled))
    if not value.item_shape:
        fills = with_item_shape(xp, fills, (1,) * len(x.item_shape))
    pool = xp.concatenate(x.values, xp.broadcast(fills, (xp.length(fills), *x.item_shape)))
    is_fill = xp.take(is_filled, xp.item_rows(offsets))
    before = [xp.offsets(xp.cast(flags, "int64"))[:-1] for flags in (is_fill, ~is_fill)]
    places = xp.where(is_fill, xp.length(x.values) + before[0], before[1])
    return Column(x.dtype, xp.take(pool, places), None, offsets)
