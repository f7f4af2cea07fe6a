"""Which of their sorted rows match each of ours."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from shardmill.core.columns import Column, offsets_of
from shardmill.core.kernels.compiler import Flags, IntRows, Ints
from shardmill.etl.joins.join import Join
from shardmill.etl.joins.sort_keys import flip_negatives, time_words
from shardmill.etl.joins.table import ID_WORD, TIME_WORD, SortedRows
from shardmill.io.sources.source import RECORD_BITS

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


def match(join: Join, theirs: SortedRows, words: IntRows, own_times: Column | None) -> Matches:
    """For our rows, given by their words and, if the join needs it, by their `own_time`."""
    find = theirs.finder(words)
    direction, times = join.spec.direction, words[:, TIME_WORD]
    places = _places(join, words[:, ID_WORD])
    if direction == "after":
        starts = find(times, places + 1 if join.spec.ties else _LAST)
        stops = find(_moved(join, times, 1), _LAST)
    else:
        starts = find(_moved(join, times, -1), _FIRST)
        latest = _LAST if direction != "before" else places if join.spec.ties else _FIRST
        stops = find(times, latest)
    own = stops
    if own_times is not None:
        at = time_words(own_times, join.has_float_times)
        own, after = find(at, places), find(at, places + 1)
        own = np.where((starts <= own) & (own < np.minimum(after, stops)), own, stops)
    if limit := join.limit:
        limit = min(limit, len(theirs.words))
        if direction == "after":
            stops = np.minimum(stops, starts + limit + (own < starts + limit))
        else:
            starts = np.maximum(starts, stops - limit - ((own >= stops - limit) & (own < stops)))
    return Matches(starts, stops, np.where((starts <= own) & (own < stops), own, stops))


def _moved(join: Join, times: Ints, sign: int) -> Ints | int:
    """The furthest time that is still within reach."""
    if join.reach is None:
        return _LAST if sign > 0 else _FIRST
    if join.has_float_times:
        floats = flip_negatives(times).view(np.float64) + sign * join.reach
        return time_words(Column("float64", floats), as_floats=True)
    reach = int(join.reach)
    return (
        np.minimum(times, _LAST - reach) + reach
        if sign > 0
        else np.maximum(times, _FIRST + reach) - reach
    )


def _places(join: Join, ids: Ints) -> Ints:
    """The ids that our rows have in their table, or else a number between two of its inputs."""
    if join.table.ordinals is None:
        return ids
    ordinals = join.table.ordinals[ids >> RECORD_BITS]
    records = ids & ((1 << RECORD_BITS) - 1)
    return np.where(
        ordinals >= 0, ordinals << RECORD_BITS | records, (~ordinals << RECORD_BITS) - 1
    )
