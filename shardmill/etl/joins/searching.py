"""Finding where a key, a time and a place stand among their sorted rows."""

from dataclasses import dataclass

import numpy as np

from shardmill.core.kernels.compiler import IntRows, Ints, OutInts, inline, kernel
from shardmill.core.kernels.memory import prefetch

_AHEAD = 16  # Probes, whose rows are fetched while an earlier one is searched for.


@dataclass(frozen=True, eq=False)
class Directory:
    """Where the digests begin that share their first so many bits, for probes in no order."""

    bits: int
    starts: Ints

    @classmethod
    def of(cls, words: IntRows) -> "Directory":
        bits = max(len(words).bit_length() - 1, 1)
        counts = np.bincount(_bucket(words, bits), minlength=1 << bits)
        return cls(bits, np.concatenate([[0], counts.cumsum()]))

    def bounds(self, probes: IntRows) -> tuple[Ints, Ints]:
        buckets = _bucket(probes, self.bits)
        return self.starts.take(buckets), self.starts[1:].take(buckets)


def _bucket(words: IntRows, bits: int) -> Ints:
    return (words[:, 0] >> (64 - bits)) + (1 << (bits - 1))


@inline
def _is_below(words: Ints, row: int, first: int, second: int, time: int, place: int) -> bool:
    at = 4 * row
    if words[at] != first:
        return words[at] < first
    if words[at + 1] != second:
        return words[at + 1] < second
    return words[at + 2] < time or (words[at + 2] == time and words[at + 3] < place)


@kernel
def _bisect(
    words: Ints, probes: IntRows, times: Ints, places: Ints, lows: Ints, highs: Ints, found: OutInts
) -> None:
    for probe in range(len(probes)):
        ahead = min(probe + _AHEAD, len(probes) - 1)
        prefetch(words, 4 * lows[ahead])
        prefetch(words, 4 * highs[ahead] - 1)
        low, high = lows[probe], highs[probe]
        first, second, time, place = probes[probe, 0], probes[probe, 1], times[probe], places[probe]
        middle = low  # A window without a limit starts there.
        while low < high:
            if _is_below(words, middle, first, second, time, place):
                low = middle + 1
            else:
                high = middle
            middle = (low + high) >> 1
        found[probe] = low


def bisect(
    words: IntRows, probes: IntRows, times: Ints | int, places: Ints | int, lows: Ints, highs: Ints
) -> Ints:
    """For each probe's key with a time and a place, the first row that is not below it."""
    found = np.empty(len(probes), np.int64)
    own = (np.ascontiguousarray(np.broadcast_to(one, len(probes))) for one in (times, places))
    _bisect(words.reshape(-1), probes, next(own), next(own), lows, highs, found)
    return found
