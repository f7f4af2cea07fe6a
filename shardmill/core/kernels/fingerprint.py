"""FarmHash's Fingerprint64, by which TensorFlow puts strings into hash buckets."""

import numpy as np
from numpy import uint64

from shardmill.core.kernels.compiler import Bytes, Ints, OutWords, Words, inline, kernel
from shardmill.core.kernels.memory import load32, load64
from shardmill.core.kernels.xxh64 import rotate_left

_K0 = uint64(0xC3A5C85C97CB3127)
_K1 = uint64(0xB492B66FBE98F273)
_K2 = uint64(0x9AE16A3B2F90404F)


@inline
def _turn(word: uint64, bits: int) -> uint64:
    return rotate_left(word, 64 - bits)


@inline
def _fold(word: uint64) -> uint64:
    return word ^ (word >> uint64(47))


@inline
def _join(low: uint64, high: uint64, factor: uint64) -> uint64:
    return _fold((high ^ _fold((low ^ high) * factor)) * factor) * factor


@inline
def _short(data: Bytes, start: int, stop: int) -> uint64:
    size = stop - start
    factor = _K2 + uint64(2 * size)
    if size >= 8:
        head, tail = load64(data, start) + _K2, load64(data, stop - 8)
        return _join(_turn(tail, 37) * factor + head, (_turn(head, 25) + tail) * factor, factor)
    if size >= 4:
        head = uint64(size) + (load32(data, start) << uint64(3))
        return _join(head, load32(data, stop - 4), factor)
    if size == 0:
        return _K2
    front = uint64(data[start] + 256 * data[start + size // 2])
    return _fold(front * _K2 ^ uint64(size + 4 * data[stop - 1]) * _K0) * _K2


@inline
def _medium(data: Bytes, start: int, stop: int) -> uint64:
    factor = _K2 + uint64(2 * (stop - start))
    a = load64(data, start) * (_K1 if stop - start <= 32 else _K2)
    b, c = load64(data, start + 8), load64(data, stop - 8) * factor
    low = _turn(a + b, 43) + _turn(c, 30) + load64(data, stop - 16) * _K2
    outer = _join(low, a + _turn(b + _K2, 18) + c, factor)
    if stop - start <= 32:
        return outer
    e, f = load64(data, start + 16) * factor, load64(data, start + 24)
    g, h = (low + load64(data, stop - 32)) * factor, (outer + load64(data, stop - 24)) * factor
    return _join(_turn(e + f, 43) + _turn(g, 30) + h, e + _turn(f + a, 18) + g, factor)


@inline
def _half_block(data: Bytes, at: int, a: uint64, b: uint64) -> tuple[uint64, uint64]:
    first, last = a + load64(data, at), load64(data, at + 24)
    total = first + load64(data, at + 8) + load64(data, at + 16)
    return total + last, _turn(b + first + last, 21) + _turn(total, 44) + first


@inline
def _long(data: Bytes, start: int, stop: int) -> uint64:
    x, y = uint64(81) * _K2 + load64(data, start), uint64(81) * _K1 + uint64(113)
    z = _fold(y * _K2 + uint64(113)) * _K2
    v0 = v1 = w0 = w1 = uint64(0)
    factor, weight = _K1, uint64(1)
    for block in range(start, stop, 64):
        at = min(block, stop - 64)
        if block + 64 >= stop:  # The last block ends with the string, and mixes harder.
            factor, weight = _K1 + ((z & uint64(0xFF)) << uint64(1)), uint64(9)
            w0 += uint64((stop - start - 1) & 63)
            v0 += w0
            w0 += v0
        x = _turn(x + y + v0 + load64(data, at + 8), 37) * factor ^ w1 * weight
        y = _turn(y + v1 + load64(data, at + 48), 42) * factor + v0 * weight + load64(data, at + 40)
        z = _turn(z + w0, 33) * factor
        v0, v1 = _half_block(data, at, v1 * factor, x + w0)
        w0, w1 = _half_block(data, at + 32, z + w1, y + load64(data, at + 16))
        x, z = z, x
    return _join(_join(v0, w0, factor) + _fold(y) * _K0 + z, _join(v1, w1, factor) + x, factor)


@kernel
def _fingerprint_each(offsets: Ints, data: Bytes, prints: OutWords) -> None:
    for row in range(len(prints)):
        start, stop = offsets[row], offsets[row + 1]
        if stop - start <= 16:
            prints[row] = _short(data, start, stop)
        elif stop - start <= 64:
            prints[row] = _medium(data, start, stop)
        else:
            prints[row] = _long(data, start, stop)


def fingerprint(offsets: Ints, data: Bytes) -> Words:
    prints = np.empty(len(offsets) - 1, uint64)
    _fingerprint_each(offsets, data, prints)
    return prints
