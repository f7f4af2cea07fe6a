"""Hash tables over keys, which take or answer a whole batch at a time.

Each key has a 64-bit tag. A number, or text of up to eight bytes, is its own tag, so finding
one reads a single slot and compares no bytes. Any other string's tag is a hash.
"""

from typing import NamedTuple

import numpy as np
from numpy import uint64

from shardmill.core.kernels.compiler import (
    Bytes,
    Ints,
    OutBytes,
    OutInts,
    OutWords,
    Words,
    inline,
    kernel,
)
from shardmill.core.kernels.memory import load64, prefetch
from shardmill.core.kernels.spans import append_string
from shardmill.core.kernels.xxh64 import avalanche, xxh64

_HASHED = uint64(0xFF << 56)  # Where a short string's tag has its length.
_AHEAD = 16  # A key's slot is fetched this many keys before it is compared.
_NOTHING = np.zeros(0, np.int64)

_Parts = tuple[Words, Ints, Ints, Bytes]  # `TaggedKeys`, inside a kernel.


@inline
def _same_bytes(left: Bytes, start: int, stop: int, right: Bytes, at: int, end: int) -> bool:
    """Whether two strings, of at least eight bytes each, are equal."""
    if stop - start != end - at:
        return False
    while start + 8 < stop:
        if load64(left, start) != load64(right, at):
            return False
        start += 8
        at += 8
    return load64(left, stop - 8) == load64(right, end - 8)


@inline
def _tag(data: Bytes, start: int, stop: int) -> uint64:
    size = stop - start
    # Eight bytes are their own tag, unless the last would read as a length or a hash's mark.
    if size == 8 and 8 <= data[uint64(start + 7)] < 0xFF:
        return load64(data, start)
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
    """A tag's first slot. A slot is two words: a tag, and its key's position plus 1 (0 if free)."""
    return int(np.int64(avalanche(tag))) & (len(slots) - 2)


@inline
def _probe(slots: Ints, tag: uint64, slot: int) -> int:
    """The first slot, from `slot` on, that is free or has the tag."""
    while (slots[uint64(slot)] != np.int64(tag)) & (slots[uint64(slot + 1)] != 0):
        slot = (slot + 2) & (len(slots) - 2)
    return slot


@inline
def _probe_text(slots: Ints, keys: _Parts, tag: uint64, data: Bytes, at: int, end: int) -> int:
    """The slot that holds `data[at:end]`, or else the free one where it belongs."""
    _, starts, stops, strings = keys
    slot = _probe(slots, tag, _home(slots, tag))
    while tag >= _HASHED and slots[slot + 1] != 0:
        key = slots[slot + 1] - 1
        if _same_bytes(strings, starts[key], stops[key], data, at, end):
            break
        slot = _probe(slots, tag, (slot + 2) & (len(slots) - 2))
    return slot


@inline
def _slot_of(slots: Ints, keys: _Parts, asked: _Parts, row: int) -> int:
    """The slot for one of the keys that are `asked` for in turn, be they numbers or strings."""
    tags, starts, stops, data = asked
    prefetch(slots, _home(slots, tags[min(row + _AHEAD, len(tags) - 1)]))
    tag = tags[row]
    if len(starts) and tag >= _HASHED:
        return _probe_text(slots, keys, tag, data, starts[row], stops[row])
    return _probe(slots, tag, _home(slots, tag))


@inline
def is_text(keys: _Parts, key: uint64, data: Bytes, at: int, end: int) -> bool:
    """Whether `data[at:end]` is the key at a position."""
    tags, starts, stops, strings = keys
    if end - at > 7:
        return _same_bytes(strings, starts[key], stops[key], data, at, end)
    return _tag(data, at, end) == tags[key]


@inline
def find_text(slots: Ints, keys: _Parts, data: Bytes, at: int, end: int) -> int:
    """The position of the key `data[at:end]`, or -1."""
    return slots[_probe_text(slots, keys, _tag(data, at, end), data, at, end) + 1] - 1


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
    data: Bytes,
    groups: OutInts,
    leaders: OutInts,
) -> int:
    keys, count = (tags, starts, stops, data), 0
    for row in range(len(tags)):
        slot = _slot_of(slots, keys, keys, row)
        if slots[slot + 1] == 0:
            slots[slot], slots[slot + 1] = tags[row], row + 1
            groups[row], leaders[count] = count, row
            count += 1
        else:
            groups[row] = groups[slots[slot + 1] - 1]
    return count


@kernel
def add_strings(
    slots: OutInts,
    offsets: OutInts,
    strings: OutBytes,
    count: int,
    tags: Words,
    starts: Ints,
    stops: Ints,
    data: Bytes,
    first: int,
    codes: OutInts,
) -> tuple[int, int]:
    """Find the keys from `first` on among `count` strings, and append those that are new.

    Returns the first key that there is no room for, and the new number of strings.
    """
    keys, asked = (tags, offsets, offsets[1:], strings), (tags, starts, stops, data)
    for row in range(first, len(tags)):
        slot = _slot_of(slots, keys, asked, row)
        if slots[uint64(slot + 1)] == 0:
            at, start, stop = offsets[count], starts[row], stops[row]
            if count + 1 == len(offsets) or at + stop - start > len(strings):
                return row, count
            count += 1
            offsets[count] = append_string(strings, at, data, start, stop)
            slots[slot], slots[slot + 1] = tags[row], count
        codes[uint64(row)] = slots[uint64(slot + 1)] - 1
    return len(tags), count


@kernel
def _find_each(
    slots: Ints,
    known: Words,
    starts: Ints,
    stops: Ints,
    strings: Bytes,
    tags: Words,
    ats: Ints,
    ends: Ints,
    data: Bytes,
    found: OutInts,
) -> None:
    keys, asked = (known, starts, stops, strings), (tags, ats, ends, data)
    for row in range(len(tags)):
        found[row] = slots[_slot_of(slots, keys, asked, row) + 1] - 1


@kernel
def _lead_each(offsets: Ints, data: Bytes, words: OutWords) -> None:
    for row in range(len(words)):
        start, word = offsets[row], uint64(0)
        for place in range(min(offsets[row + 1] - start, 8)):
            word |= uint64(data[start + place]) << uint64(56 - 8 * place)
        words[row] = word ^ uint64(1 << 63)  # So that it sorts as a signed integer.


def leading_words(offsets: Ints, data: Bytes) -> Ints:
    """The first eight bytes of each string as a number. A later string's is never smaller."""
    words = np.empty(len(offsets) - 1, uint64)
    _lead_each(offsets, data, words)
    return words.view(np.int64)


class TaggedKeys(NamedTuple):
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
        self.slots, self.keys = _build(keys)[0], keys

    def find(self, keys: TaggedKeys) -> Ints:
        """The first position of each key, or -1."""
        found = np.empty(len(keys.tags), np.int64)
        _find_each(self.slots, *self.keys, *keys, found)
        return found


def group(keys: TaggedKeys) -> tuple[Ints, Ints]:
    """Number the distinct keys in order of appearance.

    Returns each key's number, and each number's first position.
    """
    return _build(keys)[1:]


def slots_for(keys: TaggedKeys, capacity: int) -> tuple[Ints, int]:
    """A table of distinct keys that can grow to at least `capacity`, and to how many exactly."""
    slots = _build(keys, capacity)[0]
    return slots, len(slots) // 3


def _build(keys: TaggedKeys, capacity: int = 0) -> tuple[Ints, Ints, Ints]:
    rows = len(keys.tags)
    slots = np.zeros(4 << (max(rows, capacity) * 3 // 4).bit_length(), np.int64)
    groups, leaders = np.empty(rows, np.int64), np.empty(rows, np.int64)
    count = _insert(slots, *keys, groups, leaders)
    return slots, groups, leaders[:count]
