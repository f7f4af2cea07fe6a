"""Hash tables over keys, which are built once and then answer whole batches.

Each key has a 64-bit tag. A number, or a string of up to seven bytes, is its own tag, so finding
one reads a single slot and compares no bytes. A longer string's tag is a hash.
"""

from dataclasses import dataclass

import numpy as np
from numpy import uint64

from shardmill.kernels.compiler import Bytes, Ints, OutInts, OutWords, Words, inline, kernel
from shardmill.kernels.memory import load32, load64, prefetch
from shardmill.kernels.xxh64 import avalanche, xxh64

_HASHED = uint64(0xFF << 56)  # Where a short string's tag has its length.
_AHEAD = 16  # Keys, whose slots are fetched while this one is compared.
_NOTHING = np.zeros(0, np.int64)


@inline
def same_bytes(left: Bytes, start: int, stop: int, right: Bytes, at: int, end: int) -> bool:
    if stop - start != end - at:
        return False
    if stop - start >= 4:
        while start + 4 < stop:
            if load32(left, start) != load32(right, at):
                return False
            start += 4
            at += 4
        return load32(left, stop - 4) == load32(right, end - 4)
    for place in range(stop - start):
        if left[uint64(start + place)] != right[uint64(at + place)]:
            return False
    return True


@inline
def _tag(data: Bytes, start: int, stop: int) -> uint64:
    size = stop - start
    if size > 7:
        return xxh64(data, start, stop, uint64(0)) | _HASHED
    word = uint64(0)
    if start + 8 <= len(data):
        word = load64(data, start) & ((uint64(1) << uint64(8 * size)) - uint64(1))
    else:
        for place in range(size):
            word |= uint64(data[start + place]) << uint64(8 * place)
    return word | uint64(size) << uint64(56)


@inline
def _home(slots: Ints, tag: uint64) -> int:
    """A slot is two words: a tag, and its key's position plus one, or 0 if it is free."""
    return int(np.int64(avalanche(tag))) & (len(slots) - 2)


@inline
def _probe(slots: Ints, tag: uint64, slot: int) -> int:
    """From `slot` on, the first that is free or has the tag."""
    while (slots[uint64(slot)] != np.int64(tag)) & (slots[uint64(slot + 1)] != 0):
        slot = (slot + 2) & (len(slots) - 2)
    return slot


@inline
def _probe_text(
    slots: Ints, starts: Ints, stops: Ints, keys: Bytes, tag: uint64, data: Bytes, at: int, end: int
) -> int:
    """The slot that holds `data[at:end]`, or else the free one where it belongs."""
    slot = _probe(slots, tag, _home(slots, tag))
    while tag >= _HASHED and slots[slot + 1] != 0:
        key = slots[slot + 1] - 1
        if same_bytes(keys, starts[key], stops[key], data, at, end):
            break
        slot = _probe(slots, tag, (slot + 2) & (len(slots) - 2))
    return slot


@inline
def find_text(
    slots: Ints, starts: Ints, stops: Ints, keys: Bytes, data: Bytes, at: int, end: int
) -> int:
    """The position of the key `data[at:end]`, or -1."""
    slot = _probe_text(slots, starts, stops, keys, _tag(data, at, end), data, at, end)
    return slots[slot + 1] - 1


@kernel
def _tag_each(
    offsets: Ints, data: Bytes, codes: Ints, tags: OutWords, starts: OutInts, stops: OutInts
) -> None:
    for row in range(len(codes)):
        start, stop = offsets[uint64(codes[row])], offsets[uint64(codes[row] + 1)]
        tags[row], starts[row], stops[row] = _tag(data, start, stop), start, stop


@kernel
def _insert(
    slots: OutInts,
    tags: Words,
    starts: Ints,
    stops: Ints,
    keys: Bytes,
    groups: OutInts,
    leaders: OutInts,
) -> int:
    count = 0
    for row in range(len(tags)):
        prefetch(slots, _home(slots, tags[min(row + _AHEAD, len(tags) - 1)]))
        tag = tags[row]
        if len(starts) and tag >= _HASHED:
            slot = _probe_text(slots, starts, stops, keys, tag, keys, starts[row], stops[row])
        else:
            slot = _probe(slots, tag, _home(slots, tag))
        if slots[slot + 1] == 0:
            slots[slot], slots[slot + 1] = tag, row + 1
            groups[row], leaders[count] = count, row
            count += 1
        else:
            groups[row] = groups[slots[slot + 1] - 1]
    return count


@kernel
def _find_each(
    slots: Ints,
    starts: Ints,
    stops: Ints,
    keys: Bytes,
    tags: Words,
    ats: Ints,
    ends: Ints,
    data: Bytes,
    found: OutInts,
) -> None:
    for row in range(len(tags)):
        prefetch(slots, _home(slots, tags[min(row + _AHEAD, len(tags) - 1)]))
        tag = tags[row]
        if len(ats) and tag >= _HASHED:
            slot = _probe_text(slots, starts, stops, keys, tag, data, ats[row], ends[row])
        else:
            slot = _probe(slots, tag, _home(slots, tag))
        found[row] = slots[slot + 1] - 1


@dataclass(frozen=True, eq=False)
class TaggedKeys:
    tags: Words
    starts: Ints  # These three are empty for numbers.
    stops: Ints
    data: Bytes

    @classmethod
    def of_numbers(cls, words: Words) -> "TaggedKeys":
        return cls(words, _NOTHING, _NOTHING, _NOTHING.view(np.uint8))

    @classmethod
    def of_strings(cls, offsets: Ints, data: Bytes, codes: Ints | None = None) -> "TaggedKeys":
        """The strings `data[offsets[i]:offsets[i + 1]]`, or those that `codes` pick."""
        codes = np.arange(len(offsets) - 1) if codes is None else np.ascontiguousarray(codes)
        tags, (starts, stops) = np.empty(len(codes), uint64), np.empty((2, len(codes)), np.int64)
        _tag_each(offsets, data, codes, tags, starts, stops)
        return cls(tags, starts, stops, data)


class KeyIndex:
    """Finds keys among `keys`, which are of the same kind: numbers, or strings."""

    def __init__(self, keys: TaggedKeys) -> None:
        self.parts = _build(keys)[0], keys.starts, keys.stops, keys.data  # For `find_text`.

    def find(self, keys: TaggedKeys) -> Ints:
        """The first position of each key, or -1."""
        found = np.empty(len(keys.tags), np.int64)
        _find_each(*self.parts, keys.tags, keys.starts, keys.stops, keys.data, found)
        return found


def group(keys: TaggedKeys) -> tuple[Ints, Ints]:
    """Number the distinct keys in order of appearance.

    Returns each key's number, and each number's first position.
    """
    return _build(keys)[1:]


def _build(keys: TaggedKeys) -> tuple[Ints, Ints, Ints]:
    rows = len(keys.tags)
    slots = np.zeros(4 << (rows * 3 // 4).bit_length(), np.int64)
    groups, leaders = np.empty(rows, np.int64), np.empty(rows, np.int64)
    count = _insert(slots, keys.tags, keys.starts, keys.stops, keys.data, groups, leaders)
    return slots, groups, leaders[:count]
