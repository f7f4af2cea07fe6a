"""Parts of a timestamp, in UTC. A plain number counts `unit`s since 1970."""

from dataclasses import replace
from typing import Literal

from shardmill.core.columns import Column
from shardmill.core.schema import FLOATS
from shardmill.transforms.expressions.alignment import as_float, as_integer, scalar
from shardmill.transforms.expressions.backend import Backend
from shardmill.transforms.expressions.registry import function
from shardmill.transforms.operations.arithmetic import cast

Unit = Literal["s", "ms", "us", "ns"]
_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


def _cycle(xp: Backend, x: Column, unit: str, seconds: int, start: int, period: int) -> Column:
    if x.dtype in FLOATS:
        floats = as_float(xp, x)
        x = cast(xp, replace(floats, values=xp.math("floor", floats.values)), "int64")
    step = scalar(xp, seconds * _PER_SECOND["ns" if x.dtype == "timestamp" else unit])
    steps = xp.math("floor_divide", as_integer(xp, x).values, step)
    return replace(x, dtype="int64", values=xp.math("mod", steps + start, scalar(xp, period)))


@function
def hour(xp: Backend, x: Column, unit: Unit = "s") -> Column:
    return _cycle(xp, x, unit, 3600, 0, 24)


@function
def weekday(xp: Backend, x: Column, unit: Unit = "s") -> Column:
    """Monday is 0. The first of January 1970 was a Thursday."""
    return _cycle(xp, x, unit, 86400, 3, 7)
