"""Arithmetic and conversions. Integers stay in int64; the rest runs in float64."""

import operator
from dataclasses import replace

import numpy as np

from shardmill.core.columns import Column
from shardmill.core.errors import SpecError
from shardmill.core.schema import FLOATS, INTEGERS, ColumnType
from shardmill.transforms.expressions.alignment import (
    align,
    as_float,
    as_integer,
    as_text,
    numbers,
    scalar,
)
from shardmill.transforms.expressions.backend import Backend
from shardmill.transforms.expressions.builder import Builder, Expression
from shardmill.transforms.expressions.registry import function, operation, recipe

_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
_FUNCTIONS = {"//": "floor_divide", "%": "mod", "**": "power"}
_LOWEST, _OVERFLOW = -(2**63), "an integer overflows int64"


def binary(build: Builder, left: Expression, right: Expression, symbol: str) -> Expression:
    """Knowing that `x // 100` is never missing lets serving keep it dense."""
    if (
        symbol in ("//", "%")
        and right.node.op == "constant"
        and np.all(right.node.options["value"])
    ):
        return build.op("arithmetic", left, right, symbol=symbol, nonzero=True)
    return build.op("arithmetic", left, right, symbol=symbol)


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
            xp.fail_if(aligned.rows_with(wrapped), _OVERFLOW)
        return aligned.column(left.dtype, result)
    if left.dtype == "float64":
        return aligned.column("float64", xp.math(_FUNCTIONS[symbol], a, b))
    wraps = (a == _LOWEST) & (b == -1)
    if symbol == "//":
        xp.fail_if(aligned.rows_with(wraps), _OVERFLOW)
    divisor = xp.where((b == 0) | wraps, scalar(xp, 1), b)
    result = aligned.column("int64", xp.math(_FUNCTIONS[symbol], a, divisor))
    if nonzero:
        return result
    # An integer has no infinity, so division by zero gives a missing row.
    by_zero = aligned.rows_with(b == 0)
    outcome = align(xp, result, Column("bool", by_zero, ~by_zero))
    return outcome.column("int64", outcome.values[0])


@function
def abs_(xp: Backend, x: Column) -> Column:
    (x,) = numbers(xp, x)
    if x.dtype == "int64":
        xp.fail_if(align(xp, x).rows_with(x.values == _LOWEST), _OVERFLOW)
    return replace(x, values=xp.math("abs", x.values))


@function
def log1p(xp: Backend, x: Column) -> Column:
    return replace(x, dtype="float64", values=xp.math("log1p", as_float(xp, x).values))


@function
def sqrt(xp: Backend, x: Column) -> Column:
    return replace(x, dtype="float64", values=xp.math("sqrt", as_float(xp, x).values))


@recipe
def clip(
    build: Builder, x: Expression, low: Expression | None = None, high: Expression | None = None
) -> Expression:
    if not low and not high:
        raise SpecError("clip needs low, high or both")
    x = build.op("bound", x, low, by="maximum") if low else x
    return build.op("bound", x, high, by="minimum") if high else x


@operation
def bound(xp: Backend, x: Column, limit: Column, *, by: str) -> Column:
    x, limit = numbers(xp, x, limit)
    aligned = align(xp, x, limit)
    return aligned.column(x.dtype, xp.math(by, *aligned.values))


@function
def rescale(xp: Backend, x: Column) -> Column:
    if x.dtype not in INTEGERS[1:]:
        raise SpecError(f"rescale divides by an integer dtype's maximum, but this is {x.type}")
    floats = as_float(xp, x)
    return replace(floats, values=floats.values / scalar(xp, float(np.iinfo(x.dtype).max)))


@function
def cast(xp: Backend, x: Column, dtype: str) -> Column:
    """A float is cut towards zero. A value that the integer type cannot hold is an error."""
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
