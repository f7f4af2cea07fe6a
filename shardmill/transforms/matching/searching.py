"""Finding where a key, a time and a place stand among the words of sorted rows."""

from dataclasses import dataclass

import numpy as np

from shardmill.core.columns import offsets_of
from shardmill.core.kernels.compiler import IntRows, Ints, OutInts, inline, kernel
from shardmill.core.kernels.memory import prefetch

_AHEAD = 16  # Probes, whose rows are fetched while an earlier one is searched for.
_SECOND, _TIME, _PLACE = np.uint64(1), np.uint64(2), np.uint64(3)

_Words = tuple[int, int, int, int]


@dataclass(frozen=True, eq=False)
class Directory:
    """Where the digests begin that share their first so many bits, for probes in no order."""

    bits: int
    starts: Ints

    @classmethod
    def of(cls, words: IntRows) -> "Directory":
        bits = max(len(words).bit_length() - 1, 1)
        return cls(bits, offsets_of(np.bincount(_bucket(words, bits), minlength=1 << bits)))

    def bounds(self, probes: IntRows) -> tuple[Ints, Ints]:
        buckets = _bucket(probes, self.bits)
        return self.starts.take(buckets), self.starts[1:].take(buckets)


def _bucket(words: IntRows, bits: int) -> Ints:
    return (words[:, 0] >> (64 - bits)) + (1 << (bits - 1))


Bound = tuple[Ints | int, Ints | int]  # A time and a place, for each probe or for all of them.


def find_spans(
    words: IntRows, directory: Directory | None, probes: IntRows, first: Bound, end: Bound
) -> tuple[Ints, Ints]:
    """For each probe, the start and stop of the rows of its key from one bound up to another."""
    count = len(probes)
    if directory:
        starts, stops = directory.bounds(probes)
    else:
        starts, stops = np.zeros(count, np.int64), np.full(count, len(words))
    bounds = *_as_arrays(*first), *_as_arrays(*end)
    _search_spans(words.reshape(-1), probes, *bounds, directory is None, starts, stops)
    return starts, stops


def _as_arrays(times: Ints | int, places: Ints | int) -> tuple[Ints, Ints]:
    return np.ascontiguousarray(times, np.int64), np.ascontiguousarray(places, np.int64)


@inline
def _is_below(words: Ints, row: int, sought: _Words) -> bool:
    at = np.uint64(4 * row)
    first, second, time, place = sought
    if words[at] != first:
        return words[at] < first
    if words[at + _SECOND] != second:
        return words[at + _SECOND] < second
    return words[at + _TIME] < time or (words[at + _TIME] == time and words[at + _PLACE] < place)


@inline
def _search(words: Ints, sought: _Words, low: int, high: int, gallops: bool) -> int:
    """The first row from `low` up to `high` that is not below `sought`. Galloping finds it near."""
    stride = 1
    while low + stride <= high:
        if not _is_below(words, low + stride - 1, sought):
            high = low + stride - 1
            break
        low, stride = low + stride, 2 * stride
        if not gallops:
            break
    while low < high:
        middle = (low + high) >> 1
        if _is_below(words, middle, sought):
            low = middle + 1
        else:
            high = middle
    return low


@inline
def _of_probe(values: Ints, probe: int) -> int:
    return values[np.uint64(min(probe, len(values) - 1))]


@kernel
def _search_spans(
    words: Ints,
    probes: IntRows,
    first_times: Ints,
    first_places: Ints,
    end_times: Ints,
    end_places: Ints,
    are_in_order: bool,
    starts: OutInts,
    stops: OutInts,
) -> None:
    """Narrow each probe's `starts` and `stops`. If probes are in order, each is near the last."""
    start = stop = 0
    for probe in range(len(probes)):
        ahead = np.uint64(min(probe + _AHEAD, len(probes) - 1))
        prefetch(words, 4 * starts[ahead])
        prefetch(words, 4 * stops[ahead] - 1)
        key, high = (probes[probe, 0], probes[probe, 1]), stops[probe]
        first = (*key, _of_probe(first_times, probe), _of_probe(first_places, probe))
        end = (*key, _of_probe(end_times, probe), _of_probe(end_places, probe))
        if not (are_in_order and start and _is_below(words, start - 1, first)):
            start = starts[probe]
        start = _search(words, first, start, high, are_in_order)
        if not (are_in_order and stop > start and _is_below(words, stop - 1, end)):
            stop = start
        stop = _search(words, end, stop, high, are_in_order)
        starts[probe], stops[probe] = start, stop
