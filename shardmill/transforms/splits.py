"""Hash splits. Which split a key falls in is a stored format: see docs/formats.md."""

import hashlib
import struct
from fractions import Fraction
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from shardmill.core.columns import Column
from shardmill.core.kernels.keys import TaggedKeys, group
from shardmill.core.rows import TRAIN
from shardmill.core.schema import FLOATS
from shardmill.spec.rows import VALIDATION, SplitSpec
from shardmill.transforms.expressions.backend import Backend
from shardmill.transforms.expressions.canonical import canonical_bytes, hash_rows
from shardmill.transforms.expressions.registry import operation


def assign(spec: SplitSpec, keys: list[Column]) -> NDArray[np.int64]:
    """Each row's position in `spec.names`, by the hash of its keys, given in order of name."""
    if spec.hash == "tfx":
        return _assign_like_tfx(keys[0], [int(weight) for weight in spec.fractions.values()])
    hashes = hash_rows(keys, spec.seed)
    names = sorted(name for name, share in spec.fractions.items() if share)
    totals = list(accumulate(Fraction(str(spec.fractions[name])) for name in names))
    bounds = np.array([int(total / totals[-1] * 2**64) for total in totals[:-1]], np.uint64)
    codes = np.array([spec.names.index(name) for name in names])
    splits = codes[np.searchsorted(bounds, hashes, side="right")]
    if spec.folds:
        held_out = (splits == spec.names.index(TRAIN)) & (hashes % spec.folds == spec.fold)
        splits[held_out] = spec.names.index(VALIDATION)
    return splits


@operation
def uniform(xp: Backend, *keys: Column, seed: int) -> Column:
    """A number in [0, 1) that depends only on the keys. Only filters use it."""
    return Column("float64", (hash_rows(keys, seed) >> 11) / 2.0**53)


def _assign_like_tfx(key: Column, weights: list[int]) -> NDArray[np.int64]:
    groups, leaders = group(TaggedKeys.of_strings(*canonical_bytes([key], exact=True)))
    distinct = key.take(leaders)
    values = distinct.values.flat().to_pylist() if key.dtype == "bytes" else distinct.values.ravel()
    items = np.arange(len(leaders) + 1) if distinct.offsets is None else distinct.offsets
    bounds = (items * key.type.width).tolist()
    buckets = [
        int.from_bytes(hashlib.sha256(_feature(key.dtype, values[start:stop])).digest())
        % sum(weights)
        for start, stop in pairwise(bounds)
    ]
    return np.searchsorted(np.cumsum(weights), buckets, side="right")[groups]


def _feature(dtype: str, values: list) -> bytes:
    """A serialized `tf.train.Feature`."""
    if dtype == "bytes":
        return _field(1, b"".join(_field(1, value) for value in values))
    if dtype in FLOATS:
        return _field(2, _field(1, struct.pack(f"<{len(values)}f", *values)))
    return _field(3, _field(1, b"".join(_varint(int(value) % 2**64) for value in values)))


def _field(number: int, content: bytes) -> bytes:
    return bytes([number << 3 | 2]) + _varint(len(content)) + content


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
