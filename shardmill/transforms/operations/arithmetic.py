"""Arithmetic, conversions and NumPy's functions of numbers.

Integers stay in int64; the rest runs in float64.
"""

import operator
from dataclasses import replace
from typing import Annotated

import numpy as np
from pydantic import Field

from shardmill.core.columns import Column
from shardmill.core.errors import SpecError
from shardmill.core.schema import FLOATS, INTEGERS, ColumnType
from shardmill.transforms.expressions.alignment import (
    align,
    as_float,
    as_integer,
    as_text,
    filled,
    numbers,
    only_where,
    rows_with,
    scalar,
    with_item_shape,
)
from shardmill.transforms.expressions.backend import Backend
from shardmill.transforms.expressions.builder import Builder, Expression
from shardmill.transforms.expressions.durations import (
    check_comparable,
    check_divisor,
    require_nanoseconds,
)
from shardmill.transforms.expressions.literals import is_time, sources_of, text_as_time, time_beside
from shardmill.transforms.expressions.registry import function, operation, recipe

_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
_FUNCTIONS = {"//": "floor_divide", "%": "mod", "**": "power"}
LOWEST, OVERFLOW = -(2**63), "an integer overflows int64"


def binary(build: Builder, left: Expression, right: Expression, symbol: str) -> Expression:
    """The node for `left symbol right`."""
    is_exact = symbol not in ("/", "**") and not {left.type.dtype, right.type.dtype} & {*FLOATS}
    for operand in (left, right):
        if is_exact and operand.node.op == "constant" and operand.type.dtype == "uint64":
            raise SpecError(f"{operand.node.text} is out of range: arithmetic runs in int64")
    if symbol in ("+", "-"):
        return _sum(build, left, right, symbol)
    if symbol in ("/", "//", "%"):
        check_divisor(build, left, right)
    # Knowing that `x // 100` is never missing lets serving keep it dense.
    field = {"constant": "value", "duration": "nanoseconds"}.get(right.node.op)
    if symbol in ("//", "%") and field and np.all(right.node.options[field]):
        return build.op("arithmetic", left, right, symbol=symbol, nonzero=True)
    return build.op("arithmetic", left, right, symbol=symbol)


def _sum(build: Builder, left: Expression, right: Expression, symbol: str) -> Expression:
    """A sum or difference. A timestamp plus or minus nanoseconds is a timestamp."""
    sides = [left, right]
    if any(side.type.dtype == "bytes" for side in sides):
        has_duration = any(source.node.op == "duration" for source in sources_of(build, *sides))
        if has_duration or any(is_time(build, side) for side in sides):
            sides = [text_as_time(build, side) for side in sides]
    require_nanoseconds(build, sides[0], beside=sides[1])
    require_nanoseconds(build, sides[1], beside=sides[0])
    time_is_last = symbol == "+" and sides[1].type.dtype == "timestamp"
    time, shift = reversed(sides) if time_is_last else sides
    if time.type.dtype != "timestamp" or is_time(build, shift):
        return build.op("arithmetic", *sides, symbol=symbol)
    # Floats become whole nanoseconds first, since float64 would round the time itself.
    sides = [build.op("as_time", side) if side.type.dtype in FLOATS else side for side in sides]
    return build.op("as_time", build.op("arithmetic", *sides, symbol=symbol))


@operation
def arithmetic(
    xp: Backend, left: Column, right: Column, *, symbol: str, nonzero: bool = False
) -> Column:
    floats = symbol in ("/", "**")
    left, right = (as_float(xp, left), as_float(xp, right)) if floats else numbers(xp, left, right)
    aligned = align(xp, left, right)
    a, b = aligned.values
    if symbol in _OPERATORS:
        result = _OPERATORS[symbol](a, b)
        if left.dtype == "int64":
            rough = _OPERATORS[symbol](xp.cast(a, "float64"), xp.cast(b, "float64"))
            wrapped = xp.math("abs", rough - xp.cast(result, "float64")) > 2.0**62
            xp.fail_if(aligned.rows_with(wrapped), OVERFLOW)
        return aligned.column(left.dtype, result)
    if left.dtype == "float64":
        return aligned.column("float64", xp.math(_FUNCTIONS[symbol], a, b))
    wraps = (a == LOWEST) & (b == -1)
    if symbol == "//":
        xp.fail_if(aligned.rows_with(wraps), OVERFLOW)
    divisor = xp.where((b == 0) | wraps, scalar(xp, 1), b)
    result = aligned.column("int64", xp.math(_FUNCTIONS[symbol], a, divisor))
    if nonzero:
        return result
    # An integer has no infinity, so division by zero gives a missing row.
    return only_where(xp, ~aligned.rows_with(b == 0), result)


@operation
def as_time(xp: Backend, x: Column) -> Column:
    """Nanoseconds since 1970 as a timestamp. A float is rounded, and NaN makes its row missing."""
    if x.dtype in FLOATS:
        x = as_float(xp, x)
        has_nan = rows_with(xp, replace(x, dtype="bool", values=xp.math("isnan", x.values)))
        x = cast(
            xp, only_where(xp, ~has_nan, replace(x, values=xp.math("rint", x.values))), "int64"
        )
    return replace(as_integer(xp, x), dtype="timestamp")


@recipe
def rescale(build: Builder, x: Expression) -> Expression:
    if x.type.dtype == "int64":  # CSV, JSON and tf.Example give every integer as int64.
        raise SpecError(
            f"{x.node.text} is int64, whose maximum would make every value about 0; "
            f'name its real range, as in rescale(cast({x.node.text}, "uint8"))'
        )
    return build.op("rescale", x)


@operation
def rescale_(xp: Backend, x: Column) -> Column:
    if x.dtype not in INTEGERS[1:]:
        raise SpecError(f"rescale divides by an integer dtype's maximum, but this is {x.type}")
    floats = as_float(xp, x)
    return replace(floats, values=floats.values / scalar(xp, float(np.iinfo(x.dtype).max)))


@function
def cast(xp: Backend, x: Column, dtype: str) -> Column:
    """The column in another dtype. Floats are cut towards zero, and what does not fit fails."""
    dtype = ColumnType.parse(dtype).dtype
    if dtype == x.dtype:
        return x
    if dtype == "bytes":
        return as_text(xp, x)
    if x.dtype == "bytes" or dtype == "timestamp":
        raise SpecError(f"{x.type} cannot be cast to {dtype}; declare it under source.schema")
    values = x.values
    if dtype not in (*FLOATS, "bool"):
        limits = np.iinfo(dtype)
        if x.dtype in FLOATS:
            values = as_float(xp, x).values
            above = (values > scalar(xp, limits.min - 1.0)) | (
                values == scalar(xp, 1.0 * limits.min)
            )
            fits = above & (values < scalar(xp, limits.max + 1.0))
            values = xp.where(fits, values, scalar(xp, 0.0))
        else:
            values = as_integer(xp, x).values
            fits = (values >= limits.min) & (values <= min(limits.max, np.iinfo(np.int64).max))
        xp.fail_if(align(xp, x).rows_with(~fits), f"a value does not fit {dtype}")
    return replace(x, dtype=dtype, values=xp.cast(values, dtype))


def _define(name: str, *, keeps_integers: bool = False) -> None:
    def apply(xp: Backend, x: Column) -> Column:
        if keeps_integers and (x := numbers(xp, x)[0]).dtype == "int64":
            return x
        return replace(x, dtype="float64", values=xp.math(name, as_float(xp, x).values))

    apply.__name__ = name
    function(apply)


for _name in ("sqrt", "exp", "log", "log1p", "sin", "cos"):
    _define(_name)


for _name in ("floor", "ceil"):
    _define(_name, keeps_integers=True)


@function
def abs_(xp: Backend, x: Column) -> Column:
    (x,) = numbers(xp, x)
    if x.dtype == "int64":
        xp.fail_if(align(xp, x).rows_with(x.values == LOWEST), OVERFLOW)
    return replace(x, values=xp.math("abs", x.values))


@function
def round_(xp: Backend, x: Column, digits: Annotated[int, Field(ge=-18, le=18)] = 0) -> Column:
    """The nearest number with so many decimals. A tie goes to the even one."""
    (x,) = numbers(xp, x)
    if x.dtype == "int64":
        return x if digits >= 0 else _round_integers(xp, x, 10**-digits)
    # A scalar would let TensorFlow's optimiser multiply by its reciprocal instead of dividing.
    power = filled(xp, 10.0 ** abs(digits), xp.length(x.values))
    power = with_item_shape(xp, power, (1,) * len(x.item_shape))
    whole = xp.math("rint", x.values * power if digits >= 0 else x.values / power)
    nearest = whole / power if digits >= 0 else whole * power
    return replace(x, values=xp.where(xp.math("isfinite", whole), nearest, x.values))


def _round_integers(xp: Backend, x: Column, unit: int) -> Column:
    units, rest = (xp.math(name, x.values, scalar(xp, unit)) for name in ("floor_divide", "mod"))
    goes_up = 2 * rest + xp.math("mod", units, scalar(xp, 2)) > unit
    nearest = replace(x, values=units + xp.cast(goes_up, "int64"))
    return arithmetic(xp, nearest, Column("int64", filled(xp, unit, xp.rows)), symbol="*")


@recipe
def minimum(build: Builder, a: Expression, b: Expression) -> Expression:
    return _bound(build, a, b, "minimum")


@recipe
def maximum(build: Builder, a: Expression, b: Expression) -> Expression:
    return _bound(build, a, b, "maximum")


@recipe
def clip(
    build: Builder, x: Expression, low: Expression | None = None, high: Expression | None = None
) -> Expression:
    if not low and not high:
        raise SpecError("clip needs low, high or both")
    x = maximum(build, x, low) if low else x
    return minimum(build, x, high) if high else x


def _bound(build: Builder, a: Expression, b: Expression, by: str) -> Expression:
    """The lesser or greater of two values, which is a timestamp if both are times."""
    check_comparable(build, a, b)
    times = time_beside(build, a, b), time_beside(build, b, a)
    bounded = build.op("bound", *times, by=by)
    if all(side.type.dtype == "timestamp" for side in times):
        return build.op("as_time", bounded)
    return bounded


@operation
def bound(xp: Backend, x: Column, limit: Column, *, by: str) -> Column:
    x, limit = numbers(xp, x, limit)
    aligned = align(xp, x, limit)
    return aligned.column(x.dtype, xp.math(by, *aligned.values))
