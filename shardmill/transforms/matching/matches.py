"""Finding the span of sorted right rows that matches each left row."""

from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property, partial

import numpy as np

from shardmill.core.columns import Column, offsets_of
from shardmill.core.kernels.compiler import Flags, Floats, IntRows, Ints
from shardmill.core.kernels.ordered import flip_negatives
from shardmill.core.schema import FLOATS
from shardmill.transforms.matching.keys import ID_WORD, TIME_WORD, time_words
from shardmill.transforms.matching.rules import JoinRules
from shardmill.transforms.matching.searching import find_spans
from shardmill.transforms.matching.table import SortedTable

_FIRST, _LAST = np.iinfo(np.int64).min, np.iinfo(np.int64).max


@dataclass(frozen=True, eq=False)
class Matches:
    """Row `i` matches from `starts[i]` up to `stops[i]`, but for `own[i]`, which is the row itself.

    Where the row is not among its matches, `own` is its stop.
    """

    starts: Ints
    stops: Ints
    own: Ints

    @cached_property
    def counts(self) -> Ints:
        return self.stops - self.starts - (self.own < self.stops)

    def __getitem__(self, rows: slice) -> "Matches":
        return Matches(self.starts[rows], self.stops[rows], self.own[rows])

    def spread(self, present: Flags) -> "Matches":
        """A row for each flag: the next of these where it is set, and else one with no match."""
        if present.all():
            return self
        bounds = np.zeros((3, len(present)), np.int64)
        bounds[:, present] = self.starts, self.stops, self.own
        return Matches(*bounds)

    def positions(self) -> tuple[Ints, Ints]:
        """All matches, row after row, and the offsets of the rows."""
        offsets = offsets_of(counts := self.counts)
        if counts.max(initial=0) <= 1:
            return (self.starts + (self.own == self.starts))[counts > 0], offsets
        positions = np.arange(offsets[-1]) + np.repeat(self.starts - offsets[:-1], counts)
        if (self.own < self.stops).any():
            positions += positions >= np.repeat(self.own, counts)
        return positions, offsets


def match(
    rules: JoinRules, right: SortedTable, left_words: IntRows, own_times: Column | None
) -> Matches:
    """The matches of left rows, given by their words and, if the join has one, its `own_time`."""
    find = partial(find_spans, right.words, right.directory, left_words)
    direction, times = rules.spec.direction, left_words[:, TIME_WORD]
    places = rules.places(left_words[:, ID_WORD])
    if rules.left_time is None:
        starts, stops = find((_FIRST, _FIRST), (_LAST, _LAST))
    elif direction == "after":
        first_places = places + 1 if rules.spec.ties else _LAST
        starts, stops = find((times, first_places), (_furthest(rules, times, 1), _LAST))
    else:
        end_places = _LAST if direction != "before" else places if rules.spec.ties else _FIRST
        starts, stops = find((_furthest(rules, times, -1), _FIRST), (times, end_places))
    own = stops
    if own_times is not None:
        at = time_words(own_times, rules.time_dtype)
        own, after = find((at, places), (at, places + 1))
        own = np.where((starts <= own) & (own < np.minimum(after, stops)), own, stops)
    if limit := rules.limit:
        limit = min(limit, len(right.words))
        if direction == "after":
            stops = np.minimum(stops, starts + limit + (own < starts + limit))
        else:
            starts = np.maximum(starts, stops - limit - ((own >= stops - limit) & (own < stops)))
    if own_times is None:
        return Matches(starts, stops, stops)
    return Matches(starts, stops, np.where((starts <= own) & (own < stops), own, stops))


def _furthest(rules: JoinRules, times: Ints, sign: int) -> Ints | int:
    """The words of the furthest times within reach: later ones for a sign of 1, earlier for -1."""
    if rules.reach is None:
        return _LAST if sign > 0 else _FIRST
    if rules.time_dtype in FLOATS:
        floats = flip_negatives(times).view(np.float64)
        with np.errstate(over="ignore", invalid="ignore"):
            slack = _slack(floats, sign * rules.reach, rules.time_dtype)
            furthest = floats + sign * (rules.reach + slack)
        return time_words(Column("float64", furthest), "float64")
    reach = int(rules.reach)
    if sign > 0:
        return np.minimum(times, _LAST - reach) + reach
    return np.maximum(times, _FIRST + reach) - reach


def _slack(times: Floats, shift: float, dtype: str) -> Floats | float:
    """How much further than `shift` a float time may seem to be, only because times are rounded.

    In binary, 0.4 - 0.1 is above 0.3. Each of the two times is off by less than half the gap
    between floats. Where those gaps are wide, the last digit that `within` spells out still holds.
    """
    if not shift:
        return 0.0
    near, far = (np.spacing(np.abs(ends).astype(dtype)) for ends in (times, times + shift))
    gaps = near.astype(np.float64) + far
    rounding = 0.499 * gaps + 2 * float(np.finfo(dtype).eps) * abs(shift)
    last_digit = 10.0 ** min(int(Decimal(repr(shift)).normalize().as_tuple().exponent), 0)
    # A time that was computed, as by subtracting a start, has the error of larger numbers.
    return np.fmin(rounding + 1e-10 * last_digit, 0.4 * last_digit)
