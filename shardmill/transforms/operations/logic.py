"""Comparisons, conditions and missing values."""

import operator
from dataclasses import replace

from shardmill.core.columns import Column
from shardmill.core.errors import SpecError
from shardmill.core.schema import INTEGERS
from shardmill.transforms.analyzers.quantiles import rest_of_quantile
from shardmill.transforms.expressions.alignment import (
    align,
    all_of,
    as_float,
    as_key,
    common,
    is_present,
    rest_of,
    rows_with,
    scalar,
    with_item_shape,
)
from shardmill.transforms.expressions.backend import Backend
from shardmill.transforms.expressions.builder import Builder, Expression
from shardmill.transforms.expressions.durations import check_comparable
from shardmill.transforms.expressions.literals import in_dtype_of, like, time_beside
from shardmill.transforms.expressions.registry import function, operation, recipe

_TESTS = {
    "==": operator.eq, "!=": operator.ne,
    "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge,
}  # fmt: skip


def _condition(column: Column) -> Column:
    if column.dtype != "bool":
        raise SpecError(f"a condition is needed here, but this is {column.type}; compare it")
    return column


def comparison(build: Builder, left: Expression, right: Expression, symbol: str) -> Expression:
    """The node for `left symbol right`."""
    check_comparable(build, left, right)
    sides = like(build, left, right), like(build, right, left)
    rests = [rest_of_quantile(build, side) for side in sides]
    if not any(rests):
        return build.op("compare", *sides, symbol=symbol)
    both = [rest or build.op("rest", side) for rest, side in zip(rests, sides, strict=True)]
    return build.op("compare_exactly", *sides, *both, symbol=symbol)


@operation
def rest(xp: Backend, x: Column) -> Column:
    return replace(as_float(xp, x), values=rest_of(xp, x.values))


@operation
def compare_exactly(xp: Backend, *sides_then_rests: Column, symbol: str) -> Column:
    """Compare two numbers as floats, and where those are equal, by what rounding took from them."""
    aligned = align(xp, *(as_float(xp, column) for column in sides_then_rests))
    a, b, rest_of_a, rest_of_b = aligned.values
    test = _TESTS[symbol]
    return aligned.column("bool", xp.where(a == b, test(rest_of_a, rest_of_b), test(a, b)))


@operation
def compare(xp: Backend, left: Column, right: Column, *, symbol: str) -> Column:
    dtypes = {left.dtype, right.dtype}
    if "uint64" in dtypes and dtypes <= {*INTEGERS}:
        return _compare_unsigned(xp, left, right, symbol)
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


def _compare_unsigned(xp: Backend, left: Column, right: Column, symbol: str) -> Column:
    """Compare integers by their bits as int64, unless just one side is too large for int64."""
    aligned = align(xp, as_key(xp, left), as_key(xp, right))
    a, b = aligned.values
    a_large, b_large = (
        xp.cast(bits < 0, "int64") if side.dtype == "uint64" else scalar(xp, 0)
        for side, bits in ((left, a), (right, b))
    )
    test = _TESTS[symbol]
    return aligned.column("bool", xp.where(a_large == b_large, test(a, b), test(a_large, b_large)))


@operation
def not_(xp: Backend, x: Column) -> Column:
    return replace(x, values=~_condition(x).values)


@operation
def or_(xp: Backend, left: Column, right: Column) -> Column:
    """Whether either condition holds. As in SQL, true beside a missing value is true."""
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


@recipe
def where(
    build: Builder, condition: Expression, if_true: Expression, if_false: Expression
) -> Expression:
    choices, options = _choices(build, if_true, if_false)
    return build.op("where", condition, *choices, **options)


def _choices(
    build: Builder, a: Expression, b: Expression
) -> tuple[list[Expression], dict[str, bool]]:
    """Two values that stand in for each other, and the options that keep uint64 ids whole."""
    choices = [time_beside(build, a, b), time_beside(build, b, a)]
    if "uint64" in (a.type.dtype, b.type.dtype):
        ids = [in_dtype_of(build, a, b), in_dtype_of(build, b, a)]
        if all(choice.type.dtype == "uint64" for choice in ids):
            return ids, {"unsigned": True}
    return choices, {}


@operation
def where_(
    xp: Backend, condition: Column, if_true: Column, if_false: Column, *, unsigned: bool = False
) -> Column:
    """The column that the condition picks. With one condition a row, the other may be missing."""
    if_true, if_false = (if_true, if_false) if unsigned else common(xp, if_true, if_false)
    sides = (if_true, if_false)
    if _condition(condition).type.shape or any(side.offsets is not None for side in sides):
        aligned = align(xp, condition, if_true, if_false)
        return aligned.column(if_true.dtype, xp.where(*aligned.values))
    aligned = align(xp, condition, *sides)
    valid, chosen = None, condition.values
    if any(side.valid is not None for side in sides):
        valid = all_of(chosen, if_true.valid) | all_of(~chosen, if_false.valid)
    return Column(if_true.dtype, xp.where(*aligned.values), all_of(condition.valid, valid))


@function
def is_missing(xp: Backend, x: Column) -> Column:
    return Column("bool", ~is_present(xp, x))


@function
def is_nan(xp: Backend, x: Column) -> Column:
    return replace(x, dtype="bool", values=xp.math("isnan", as_float(xp, x).values))


@recipe
def fill_missing(build: Builder, x: Expression, value: Expression) -> Expression:
    choices, options = _choices(build, x, value)
    return build.op("fill_missing", *choices, **options)


@operation
def fill_missing_(xp: Backend, x: Column, value: Column, *, unsigned: bool = False) -> Column:
    """`value` where `x` is missing. A missing or empty list becomes a list of that one value."""
    if value.offsets is None and x.offsets is None:
        if x.valid is None and value.valid is None and not value.item_shape:  # Nothing to fill.
            return x if unsigned else common(xp, x, value)[0]
        result = where_(xp, Column("bool", is_present(xp, x)), x, value, unsigned=unsigned)
        return replace(result, valid=None) if value.valid is None else result
    if x.offsets is None or value.type.shape not in ((), x.item_shape):
        raise SpecError(f"{x.type} cannot be filled with {value.type}")
    x, value = (x, value) if unsigned else common(xp, x, value)
    is_filled = ~is_present(xp, x) & is_present(xp, value)
    offsets = x.offsets + xp.offsets(xp.cast(is_filled, "int64"))
    fills = xp.take(value.values, xp.nonzero(is_filled))
    if not value.item_shape:
        fills = with_item_shape(xp, fills, (1,) * len(x.item_shape))
    pool = xp.concatenate(x.values, xp.broadcast(fills, (xp.length(fills), *x.item_shape)))
    is_fill = xp.take(is_filled, xp.item_rows(offsets))
    before = [xp.offsets(xp.cast(flags, "int64"))[:-1] for flags in (is_fill, ~is_fill)]
    places = xp.where(is_fill, xp.length(x.values) + before[0], before[1])
    return Column(x.dtype, xp.take(pool, places), None, offsets)
