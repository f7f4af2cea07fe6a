"""Durations, and the parts of a time. A plain number counts `unit`s since 1970."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from shardmill.core.columns import Column
from shardmill.core.durations import read_duration
from shardmill.core.errors import SpecError
from shardmill.core.schema import FLOATS
from shardmill.core.times import ZONES_END, zone_table
from shardmill.transforms.expressions.alignment import (
    as_float,
    as_integer,
    filled,
    rows_with,
    scalar,
)
from shardmill.transforms.expressions.backend import Array, Backend
from shardmill.transforms.expressions.builder import Builder, Expression
from shardmill.transforms.expressions.literals import is_time, text_as_time
from shardmill.transforms.expressions.registry import operation, recipe
from shardmill.transforms.expressions.table import Table
from shardmill.transforms.operations.arithmetic import cast

Unit = Literal["s", "ms", "us", "ns"]
_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_YEAR_1, _YEAR_10000 = np.array(["0001", "10000"], "M8[s]").astype(np.int64).tolist()
_CAN_SPELL_DATES = ("int32", "uint32", "int64", "uint64", "float32", "float64")
# By the number of digits. Ten, as in 2024013109, are also the seconds of a time in the 2030s.
_SPELLINGS = {6: ("202401", "%Y%m"), 8: ("20240131", "%Y%m%d"), 12: ("202401310930", "%Y%m%d%H%M")}
_DIGITS_WITH = {"year": [6, 8, 12], "month": [6, 8, 12], "hour": [12], "minute": [12]}

# The calendar repeats every 400 years. These are the days since 1970 on which its months start.
_MONTH_STARTS = np.arange(400 * 12 + 1).astype("M8[M]").astype("M8[D]").astype(np.int64)


@recipe
def duration(build: Builder, text: str) -> Expression:
    try:
        return build.op("duration", nanoseconds=read_duration(text))
    except ValueError as error:
        raise SpecError(f"{text[:80]!r}: {error}") from None


@operation
def duration_(xp: Backend, *, nanoseconds: int) -> Column:
    return Column("int64", filled(xp, nanoseconds, xp.rows))


def _define(part: str) -> None:
    def read(
        build: Builder, x: Expression, unit: Unit = "s", *, tz: str | None = None
    ) -> Expression:
        x = text_as_time(build, x)
        if x.type.dtype == "bytes":
            advice = "declare it a timestamp under source.schema, or give its source.time_format"
            raise SpecError(f"{part} needs a time, but {x.node.text} is text; {advice}")
        if part in ("hour", "weekday") and tz is None and x.type.dtype == "timestamp":
            return build.op(part, x, unit=unit)
        if (
            x.type.dtype in _CAN_SPELL_DATES
            and "unit" not in build.keywords
            and not is_time(build, x)
        ):
            x = build.op("checked_seconds", x, digits=_DIGITS_WITH.get(part, [8, 12]))
        zone = [] if tz is None else [_zone(build, tz)]
        seconds = build.op("local_seconds", x, *zone, unit="ns" if is_time(build, x) else unit)
        if part in ("hour", "weekday", "minute"):
            return build.op(part, seconds, unit="s")
        return build.op("date_part", seconds, part=part)

    read.__name__ = part
    recipe(read)


for _part in ("year", "month", "day", "day_of_year", "weekday", "hour", "minute"):
    _define(_part)


@operation
def checked_seconds(xp: Backend, x: Column, *, digits: Sequence[int] = (8,)) -> Column:
    """Numbers that are taken for seconds by default, unless one spells a date in so many digits."""
    floats = as_float(xp, x).values
    is_whole = (floats == xp.math("floor", floats)) & (xp.math("abs", floats) < 1e12)
    number = xp.cast(xp.where(is_whole, floats, scalar(xp, 0.0)), "int64")
    for count in digits:
        date = number * 100 + 1 if count == 6 else number // 10 ** (count - 8)
        year, month, day = date // 10_000, date // 100 % 100, date % 100
        is_date = (year >= 1900) & (year <= 2100) & (month >= 1) & (month <= 12)
        is_date &= (day >= 1) & (day <= 31)
        example, spelling = _SPELLINGS[count]
        advice = f'give its column "{spelling}" under source.time_format'
        if x.dtype in FLOATS:  # Which `time_format` does not read.
            advice = f"take it apart, as in x // {10 ** (count - 6)} % 100 for the month"
        xp.fail_if(
            rows_with(xp, replace(x, dtype="bool", values=is_date)),
            f"a number such as {example} would count as seconds since 1970; if it is a date, "
            f'{advice}, and if it is seconds, write unit="s"',
        )
    return x


def _zone(build: Builder, name: str) -> Expression:
    """A zone's rules: those in the reused fit, or else those in today's tz database."""
    for node in build.earlier.nodes if build.earlier else ():
        if node.op == "time_zone" and node.options["zone"] == name:
            return build.op("time_zone", **node.options)
    changes, shifts = zone_table(name)
    return build.op("time_zone", zone=name, changes=changes, shifts=shifts)


@operation
def time_zone(xp: Backend, *, zone: str, changes: list[int], shifts: list[int]) -> Table:
    """Each shift from UTC, and the second from which it holds."""
    starts = np.array([np.iinfo(np.int64).min, *changes])
    return Table([], {"start": starts, "shift": np.array(shifts)})


@operation
def local_seconds(xp: Backend, x: Column, zone: Table | None = None, *, unit: str) -> Column:
    """The seconds since 1970 on the clocks of a zone, or of UTC."""
    seconds = _periods(xp, x, unit, 1)
    if x.dtype != "timestamp":
        end, last = (_YEAR_10000, 9999) if zone is None else (ZONES_END, 2262)
        outside = replace(x, dtype="bool", values=(seconds < _YEAR_1) | (seconds >= end))
        cause = f'a number of {unit} is outside the years 1 to {last}; set unit="ms", "us" or "ns"'
        xp.fail_if(rows_with(xp, outside), cause)
    if zone is not None:
        period = xp.rank(zone.values["start"], seconds) - 1
        seconds = seconds + xp.take(xp.constant(zone.values["shift"]), period)
    return replace(x, dtype="int64", values=seconds)


@operation
def date_part(xp: Backend, seconds: Column, *, part: str) -> Column:
    """The year, month, day or day of the year. The last three count from 1."""
    days, cycle = _periods(xp, seconds, "s", 86400), scalar(xp, _MONTH_STARTS[-1])
    days_in_cycle, starts = xp.math("mod", days, cycle), xp.constant(_MONTH_STARTS)
    months = xp.rank(_MONTH_STARTS, days_in_cycle) - 1
    if part == "year":
        values = 1970 + 400 * xp.math("floor_divide", days, cycle) + months // 12
    elif part == "month":
        values = months % 12 + 1
    else:
        values = days_in_cycle - xp.take(starts, months if part == "day" else months // 12 * 12) + 1
    return replace(seconds, values=values)


@operation
def minute(xp: Backend, x: Column, unit: str) -> Column:
    return _cycle(xp, x, unit, 60, 0, 60)


@operation
def hour(xp: Backend, x: Column, unit: str) -> Column:
    return _cycle(xp, x, unit, 3600, 0, 24)


@operation
def weekday(xp: Backend, x: Column, unit: str) -> Column:
    """The day of the week, with Monday as 0. The first of January 1970 was a Thursday."""
    return _cycle(xp, x, unit, 86400, 3, 7)


def _cycle(xp: Backend, x: Column, unit: str, seconds: int, start: int, cycle: int) -> Column:
    periods = _periods(xp, x, unit, seconds)
    return replace(x, dtype="int64", values=xp.math("mod", periods + start, scalar(xp, cycle)))


def _periods(xp: Backend, x: Column, unit: str, seconds: int) -> Array:
    """The number of whole periods, of so many seconds each, since 1970."""
    if x.dtype in FLOATS:
        floats = as_float(xp, x)
        x = cast(xp, replace(floats, values=xp.math("floor", floats.values)), "int64")
    length = scalar(xp, seconds * _PER_SECOND["ns" if x.dtype == "timestamp" else unit])
    return xp.math("floor_divide", as_integer(xp, x).values, length)
