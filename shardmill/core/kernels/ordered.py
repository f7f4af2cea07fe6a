"""Sorting rows by a key, and then by ranks that compare word by word.

A stretch of rows is dealt into piles by the first bits in which its words differ, until the piles
are small. Hashes need two rounds of that. On AMD's processors with AVX-512, NumPy's own sort takes
several times as long, and it knows no ranks.
"""

import numpy as np
from numpy import uint64

from shardmill.core.kernels.compiler import (
    IntRows,
    Ints,
    OutIntRows,
    OutInts,
    OutWords,
    Words,
    inline,
    kernel,
)

_MOST_PILES = 1 << 10  # The ends of so many stay in the cache.
_SMALL_PILE = 24  # Rows, which are sorted by insertion.
_TOP_BIT = uint64(1 << 63)


def flip_negatives(bits: Ints) -> Ints:
    """From the bits of floats to integers of the same order, and back."""
    return bits ^ ((bits >> 63) & np.iinfo(np.int64).max)


def order_of(keys: Words, ranks: IntRows | None = None) -> Ints:
    """A stable argsort, in which `ranks` order equal keys."""
    count = len(keys)
    ranks = np.empty((count, 0), np.int64) if ranks is None else ranks
    order, ends = np.arange(count), np.empty(_MOST_PILES, np.int64)
    stretches = np.empty((count // _SMALL_PILE + 1, 3), np.int64)
    spares = np.empty(count, uint64), np.empty(count, np.int64)
    _sort(keys.copy(), order, ranks, *spares, ends, stretches)
    return order


@kernel
def _sort(
    words: OutWords,
    order: OutInts,
    ranks: IntRows,
    spare_words: OutWords,
    spare_order: OutInts,
    ends: OutInts,
    stretches: OutIntRows,
) -> None:
    """`stretches` holds the start and stop of each unsorted one, and how many ranks it has used."""
    stretches[0, 0], stretches[0, 1], stretches[0, 2] = 0, len(order), 0
    waiting = 1
    while waiting:
        waiting -= 1
        start, stop, used = stretches[waiting, 0], stretches[waiting, 1], stretches[waiting, 2]
        own_words, own_order = words[start:stop], order[start:stop]
        lowest, highest = _extremes(own_words)
        while lowest == highest and used < ranks.shape[1]:
            for at in range(len(own_order)):
                own_words[at] = uint64(ranks[uint64(own_order[at]), used]) ^ _TOP_BIT
            lowest, highest = _extremes(own_words)
            used += 1
        if lowest >= highest:
            continue
        piles = _deal(own_words, own_order, lowest, highest, spare_words, spare_order, ends)
        unsorted = first = 0
        for pile in range(piles):
            if ends[pile] - first > _SMALL_PILE:
                _insert(own_words[unsorted:first], own_order[unsorted:first], ranks)
                stretches[waiting, 0], stretches[waiting, 1] = start + first, start + ends[pile]
                stretches[waiting, 2] = used
                waiting, unsorted = waiting + 1, ends[pile]
            first = ends[pile]
        _insert(own_words[unsorted:], own_order[unsorted:], ranks)


@inline
def _extremes(words: OutWords) -> tuple[uint64, uint64]:
    lowest, highest = ~uint64(0), uint64(0)
    for at in range(len(words)):
        lowest, highest = min(lowest, words[at]), max(highest, words[at])
    return lowest, highest


@inline
def _deal(
    words: OutWords,
    order: OutInts,
    lowest: uint64,
    highest: uint64,
    spare_words: OutWords,
    spare_order: OutInts,
    ends: OutInts,
) -> int:
    """Sort rows by their words' first bits. Returns the number of piles, and notes their `ends`."""
    shift = uint64(0)
    while (highest - lowest) >> shift >= uint64(min(2 * len(words), len(ends))):
        shift += uint64(1)
    piles = int(np.int64((highest - lowest) >> shift)) + 1
    ends[:piles] = 0
    for word in words:
        ends[(word - lowest) >> shift] += 1
    total = 0
    for pile in range(piles):
        ends[pile], total = total, total + ends[pile]
    for at in range(len(words)):
        own_pile = (words[at] - lowest) >> shift
        to = uint64(ends[own_pile])
        spare_words[to], spare_order[to], ends[own_pile] = words[at], order[at], to + uint64(1)
    for at in range(len(words)):
        words[at], order[at] = spare_words[at], spare_order[at]
    return piles


@inline
def _insert(words: OutWords, order: OutInts, ranks: IntRows) -> None:
    """An insertion sort, which is quick where no row is far from its place."""
    one = uint64(1)
    for at in range(1, len(words)):
        word, row, to = words[uint64(at)], order[uint64(at)], uint64(at)
        while to and words[to - one] >= word:
            if words[to - one] == word and not _ranks_after(ranks, order[to - one], row):
                break
            words[to], order[to] = words[to - one], order[to - one]
            to -= one
        words[to], order[to] = word, row


@inline
def _ranks_after(ranks: IntRows, row: int, other: int) -> bool:
    for place in range(ranks.shape[1]):
        if ranks[uint64(row), place] != ranks[uint64(other), place]:
            return ranks[uint64(row), place] > ranks[uint64(other), place]
    return False
