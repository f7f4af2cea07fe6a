"""XXH64, as specified by the xxHash project, and a cheap bijective mixer."""

import numpy as np
from numpy import uint64

from shardmill.core.kernels.compiler import Bytes, Ints, OutWords, Words, inline, kernel
from shardmill.core.kernels.memory import load32, load64

_P1 = uint64(0x9E3779B185EBCA87)
_P2 = uint64(0xC2B2AE3D27D4EB4F)
_P3 = uint64(0x165667B19E3779F9)
_P4 = uint64(0x85EBCA77C2B2AE63)
_P5 = uint64(0x27D4EB2F165667C5)


@inline
def rotate_left(word: uint64, bits: int) -> uint64:
    return (word << uint64(bits)) | (word >> uint64(64 - bits))


@inline
def _absorb(lane: uint64, word: uint64) -> uint64:
    return rotate_left(lane + word * _P2, 31) * _P1


@inline
def avalanche(state: uint64) -> uint64:
    state = (state ^ (state >> uint64(33))) * _P2
    state = (state ^ (state >> uint64(29))) * _P3
    return state ^ (state >> uint64(32))


@inline
def xxh64(data: Bytes, start: int, stop: int, seed: uint64) -> uint64:
    at = start
    state = seed + _P5
    if stop - start >= 32:
        a, b, c, d = seed + _P1 + _P2, seed + _P2, seed, seed - _P1
        while at + 32 <= stop:
            a = _absorb(a, load64(data, at))
            b = _absorb(b, load64(data, at + 8))
            c = _absorb(c, load64(data, at + 16))
            d = _absorb(d, load64(data, at + 24))
            at += 32
        state = rotate_left(a, 1) + rotate_left(b, 7) + rotate_left(c, 12) + rotate_left(d, 18)
        for lane in (a, b, c, d):
            state = (state ^ _absorb(uint64(0), lane)) * _P1 + _P4
    state += uint64(stop - start)
    while at + 8 <= stop:
        state = rotate_left(state ^ _absorb(uint64(0), load64(data, at)), 27) * _P1 + _P4
        at += 8
    if at + 4 <= stop:
        state = rotate_left(state ^ (load32(data, at) * _P1), 23) * _P2 + _P3
        at += 4
    while at < stop:
        state = rotate_left(state ^ (uint64(data[at]) * _P5), 11) * _P1
        at += 1
    return avalanche(state)


@kernel
def _hash_each(offsets: Ints, data: Bytes, seed: uint64, hashes: OutWords) -> None:
    for row in range(len(hashes)):
        hashes[row] = xxh64(data, offsets[row], offsets[row + 1], seed)


def hash_strings(offsets: Ints, data: Bytes, seed: int = 0) -> Words:
    """XXH64 of each `data[offsets[i]:offsets[i + 1]]`."""
    hashes = np.empty(len(offsets) - 1, uint64)
    _hash_each(offsets, data, uint64(seed), hashes)
    return hashes


@kernel
def _scramble_each(words: Words, seed: uint64, scrambled: OutWords) -> None:
    salt = avalanche(seed + _P5)
    for row in range(len(words)):
        scrambled[row] = avalanche(avalanche(words[row] * _P1 + salt) ^ salt)


def scramble(words: Words, seed: int) -> Words:
    """A seeded permutation of the 64-bit integers: distinct words stay distinct."""
    scrambled = np.empty(len(words), uint64)
    _scramble_each(np.ascontiguousarray(words), uint64(seed), scrambled)
    return scrambled
