"""A hash table over byte strings that is built once and then answers whole batches."""

import numpy as np

from shardmill.kernels.compiler import Bytes, Ints, OutInts, Words, inline, kernel
from shardmill.kernels.memory import load64
from shardmill.kernels.xxh64 import hash_strings

# A slot holds a key's position plus one, under the top bits of its hash; 0 is a free slot.
_POSITION_BITS = 36
_POSITION = (1 << _POSITION_BITS) - 1


@inline
def same_bytes(left: Bytes, start: int, stop: int, right: Bytes, at: int, end: int) -> bool:
    if stop - start != end - at:
        return False
    while start + 8 <= stop:
        if load64(left, start) != load64(right, at):
            return False
        start += 8
        at += 8
    while start < stop:
        if left[start] != right[at]:
            return False
        start += 1
        at += 1
    return True


@inline
def _slot_of(
    slots: Ints, offsets: Ints, keys: Bytes, data: Bytes, start: int, stop: int, digest: np.uint64
) -> int:
    mask = len(slots) - 1
    slot = np.int64(digest) & mask
    while slots[slot] != 0:
        if (slots[slot] ^ np.int64(digest)) >> _POSITION_BITS == 0:
            key = (slots[slot] & _POSITION) - 1
            if same_bytes(keys, offsets[key], offsets[key + 1], data, start, stop):
                break
        slot = (slot + 1) & mask
    return int(slot)


@inline
def find_key(
    slots: Ints, offsets: Ints, keys: Bytes, data: Bytes, start: int, stop: int, digest: np.uint64
) -> int:
    """The position of the key `data[start:stop]`, whose XXH64 is `digest`, or -1."""
    return (slots[_slot_of(slots, offsets, keys, data, start, stop, digest)] & _POSITION) - 1


@kernel
def _insert(slots: OutInts, offsets: Ints, keys: Bytes, hashes: Words, first: OutInts) -> None:
    for key in range(len(first)):
        slot = _slot_of(slots, offsets, keys, keys, offsets[key], offsets[key + 1], hashes[key])
        if slots[slot] == 0:
            slots[slot] = (np.int64(hashes[key]) & ~_POSITION) | (key + 1)
        first[key] = (slots[slot] & _POSITION) - 1


@kernel
def _find_each(
    slots: Ints,
    offsets: Ints,
    keys: Bytes,
    bounds: Ints,
    data: Bytes,
    hashes: Words,
    found: OutInts,
) -> None:
    for row in range(len(found)):
        found[row] = find_key(slots, offsets, keys, data, bounds[row], bounds[row + 1], hashes[row])


class KeyIndex:
    """Finds byte strings among `keys[offsets[i]:offsets[i + 1]]`."""

    def __init__(self, offsets: Ints, keys: Bytes) -> None:
        self.offsets, self.keys = offsets, keys
        self.slots, _ = _build(offsets, keys)

    def find(self, offsets: Ints, data: Bytes) -> Ints:
        """The first position of each string, or -1."""
        found = np.empty(len(offsets) - 1, np.int64)
        hashes = hash_strings(offsets, data)
        _find_each(self.slots, self.offsets, self.keys, offsets, data, hashes, found)
        return found


def group(offsets: Ints, keys: Bytes) -> tuple[Ints, Ints]:
    """Number the distinct strings in order of appearance.

    Returns each string's number, and each number's first position.
    """
    _, first = _build(offsets, keys)
    leaders = np.flatnonzero(first == np.arange(len(first)))
    numbers = np.empty(len(first), np.int64)
    numbers[leaders] = np.arange(len(leaders))
    return numbers[first], leaders


def _build(offsets: Ints, keys: Bytes) -> tuple[Ints, Ints]:
    count = len(offsets) - 1
    slots = np.zeros(2 << (count * 3 // 4).bit_length(), np.int64)
    first = np.empty(count, np.int64)
    _insert(slots, offsets, keys, hash_strings(offsets, keys), first)
    return slots, first
