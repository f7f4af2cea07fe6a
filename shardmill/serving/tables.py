"""A join's table as a caller gives it: indexed once, and matched with the job's own code."""

from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np

from shardmill.core.columns import Column, offsets_of
from shardmill.core.errors import DataError, SpecError
from shardmill.core.kernels.compiler import IntRows
from shardmill.core.kernels.ordered import flip_negatives
from shardmill.core.rows import RowError, Rows, values_text
from shardmill.core.schema import FLOATS
from shardmill.serving.arrays import read_batch
from shardmill.serving.served import in_row
from shardmill.spec.group import GroupSpec
from shardmill.transforms.grouping.periods import periods_of
from shardmill.transforms.matching.gathering import Gatherer
from shardmill.transforms.matching.keys import (
    TIME_WORD,
    filter_right,
    left_block,
    right_block,
    time_words,
    words_of,
)
from shardmill.transforms.matching.matches import Matches, match
from shardmill.transforms.matching.rules import JoinRules
from shardmill.transforms.matching.searching import find_spans
from shardmill.transforms.matching.table import LoadedTable

Ties = Literal["earlier"] | None

_FIRST, _LAST = np.iinfo(np.int64).min, np.iinfo(np.int64).max
_FIRST_REQUEST_ID = 1 << 62  # Requests stand after every row of a table.


class IndexedTable:
    """The right rows of one join, sorted by key and time."""

    def __init__(
        self, rules: JoinRules, data: Any, missing_if_nan: frozenset[str], periods: GroupSpec | None
    ) -> None:
        self.rules, self._parts = rules, dict[frozenset[str], JoinRules]()
        needed = {name: rules.right_schema[name] for name in rules.right_columns}
        nan_is_gap = {name for name in needed if f"{rules.name}.{name}" in missing_if_nan}
        try:
            rows = _as_rows(*read_batch(data, needed, nan_is_gap, {}), first_id=0)
            kept = filter_right(rules, rows)
        except RowError as error:
            raise DataError(f"tables[{rules.name!r}], {in_row(error)}") from None
        except (DataError, SpecError) as error:
            raise type(error)(f"tables[{rules.name!r}]: {error}") from None
        whole = self._table = LoadedTable.of(rules, [right_block(rules, kept)])
        if periods and len(kept) < len(rows):
            bare = replace(rules, columns={}, totals={})
            whole = LoadedTable.of(bare, [right_block(bare, rows)])
        self._series = periods and _Series(rules, whole, periods)

    def join(
        self, left: dict[str, Column], count: int, results: frozenset[str], ties: Ties
    ) -> dict[str, Column]:
        """The named results of the join, for so many rows with these keys and times."""
        rules, rows = self._rules_for(results), _as_rows(left, count, _FIRST_REQUEST_ID)
        block, usable = left_block([rules], rows)
        words, rows = words_of(block), rows.keep(usable)
        if self._series:
            self._series.check(words, rows)
        matches = match(rules, self._table, words, None)
        if not ties and (rules.spec.ties or self.rules.own_time in left):
            self._check_own_rows_stay_out(words, rows, matches)
        gatherer = Gatherer(rules, self._table, matches.spread(usable), self._name_record)
        if gatherer.matches.counts.max(initial=0) > 1:
            gatherer.sizes()  # Refuses a look-up with two matches, and lists past a record's limit.
        return gatherer.columns(slice(None))

    def _rules_for(self, results: frozenset[str]) -> JoinRules:
        """The rules that give only some of the results that the table was indexed for."""
        if results not in self._parts:
            rules = self.rules
            if absent := results - rules.results.keys():
                column = min(absent).rstrip(")").partition(".")[2]
                raise SpecError(f"tables[{rules.name!r}] was loaded without the column {column!r}")
            self._parts[results] = replace(
                rules,
                columns={name: rules.columns[name] for name in results & rules.columns.keys()},
                totals={name: rules.totals[name] for name in results & rules.totals.keys()},
                holds_left_rows=False,  # A request has no id by which to find itself.
            )
        return self._parts[results]

    def _check_own_rows_stay_out(self, words: IntRows, rows: Rows, matches: Matches) -> None:
        """Refuse where only its place in the input would tell a request from a row of the table."""
        rules, is_doubtful = self.rules, np.zeros(len(rows), bool)
        find = partial(find_spans, self._table.words, self._table.directory, words)
        if rules.spec.ties:
            starts, stops = find((words[:, TIME_WORD], _FIRST), (words[:, TIME_WORD], _LAST))
            is_doubtful |= starts < stops
        if (own := rows.columns.get(rules.own_time or "")) is not None:
            times = time_words(own, rules.time_dtype)
            starts, stops = find((times, _FIRST), (times, _LAST))
            is_matched = np.maximum(starts, matches.starts) < np.minimum(stops, matches.stops)
            is_doubtful |= is_matched if own.valid is None else is_matched & own.valid
        if is_doubtful.any():
            raise DataError(
                f"{_row_text(rows, int(is_doubtful.argmax()))}: tables[{rules.name!r}] has a row "
                "with the same key and time, which might be the request itself; leave the request "
                'out of the table, and pass ties="earlier" if the rows that remain came before it'
            )

    def _name_record(self, row_id: int) -> tuple[str, int]:
        return f"tables[{self.rules.name!r}]", row_id


class _Series:
    """The periods of a table that `every` made, in which each key has every period."""

    def __init__(self, rules: JoinRules, table: LoadedTable, spec: GroupSpec) -> None:
        assert rules.right_time and spec.every is not None
        self._rules, self._table, self._every = rules, table, spec.every
        self._periods = periods_of(spec.every, spec.tz, rules.right_schema[rules.right_time].dtype)
        self._numbers = self._periods.numbers(self._times(table.words))
        self._skips = offsets_of(np.diff(self._numbers) > 1)  # How many lie before each row.

    def check(self, words: IntRows, rows: Rows) -> None:
        """Refuse a request if its key lacks a period between its first one and the request."""
        if not len(self._numbers):
            return
        times, rules, table = words[:, TIME_WORD], self._rules, self._table
        is_strict = rules.spec.direction == "before"
        bounds = (_FIRST, _FIRST), (times, _FIRST if is_strict else _LAST)
        firsts, stops = find_spans(table.words, table.directory, words, *bounds)
        lasts = stops - 1
        has_rows, firsts = firsts <= lasts, np.minimum(firsts, lasts)
        due = time_words(self._periods.starts(self._numbers[lasts] + 1), rules.time_dtype)
        ends_early = due < times if is_strict else due <= times
        if (skips := has_rows & (ends_early | (self._skips[firsts] < self._skips[lasts]))).any():
            row = int(skips.argmax())
            numbers = self._numbers[firsts[row] : lasts[row] + 1]
            absent = np.setdiff1d(numbers + 1, numbers)[:1]
            raise DataError(
                f"{_row_text(rows, row)}: tables[{rules.name!r}] skips a period before it, since "
                f"its key has no row whose {rules.right_time} is "
                f"{values_text([self._periods.starts(absent)])}. The job made a row for every "
                f"{self._every}, so add those in which nothing happened too"
            )

    def _times(self, words: IntRows) -> Column:
        times, dtype = words[:, TIME_WORD], self._periods.dtype
        if self._rules.time_dtype not in FLOATS:
            return Column(dtype, times)
        # A start that was rounded to the join's narrower times may lie just before its period.
        floats = flip_negatives(times).view(np.float64) + float(self._every) / 2
        return Column(dtype, floats)


def _as_rows(columns: dict[str, Column], count: int, first_id: int) -> Rows:
    ids = np.arange(first_id, first_id + count, dtype=np.uint64)
    return Rows(columns, ids, np.zeros(count, np.int64))


def _row_text(rows: Rows, place: int) -> str:
    values = values_text(rows.take(np.array([place])).columns.values())
    return f"row {int(rows.ids[place]) - _FIRST_REQUEST_ID} ({values})"
