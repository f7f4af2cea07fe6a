"""The canonical bytes of a row's values, and their hash. A stored format: see docs/formats.md."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from shardmill.columns import Column, string_buffers
from shardmill.kernels.compiler import Bytes, Floats, Ints, OutWords, Words, kernel
from shardmill.kernels.keys import TaggedKeys
from shardmill.kernels.spans import Spans, interleave
from shardmill.kernels.xxh64 import hash_strings
from shardmill.schema import FLOATS


@kernel
def _float_words(values: Floats, bits: Words, words: OutWords) -> None:
    for at in range(len(words)):
        word = np.uint64(0) if values[at] == 0 else bits[at]
        words[at] = word if values[at] == values[at] else np.uint64(0x7FF8 << 48)


def number_words(column: Column, *, exact: bool) -> Words:
    """Eight bytes a number: its float64, with one zero and one NaN.

    An integer that float64 would round stays as it is, and so does every integer if `exact`.
    """
    values = column.values.reshape(-1)
    if column.dtype in FLOATS:
        floats, words = np.ascontiguousarray(values, np.float64), np.empty(len(values), np.uint64)
        _float_words(floats, floats.view(np.uint64), words)
        return words
    integers = values.astype(np.int64).view(np.uint64)
    if exact:
        return integers
    floats = values.astype(np.float64)
    if values.itemsize < 8:
        return floats.view(np.uint64)
    in_range = floats < float(np.iinfo(values.dtype).max)
    unrounded = in_range & (np.where(in_range, floats, 0).astype(values.dtype) == values)
    return np.where(unrounded, floats.view(np.uint64), integers)


def canonical_bytes(columns: Sequence[Column], *, exact: bool) -> tuple[Ints, Bytes]:
    """For each column the number of its values, then the values; a string follows its length.

    Unless `exact`, a column without values is skipped and 7 equals 7.0. If `exact`, two rows of
    one schema have the same bytes only when they are equal.
    """
    parts = []
    for column in columns:
        values = column.values if column.dtype == "bytes" else number_words(column, exact=exact)
        lengths = (
            np.ones(len(column), np.int64) if column.splits is None else np.diff(column.splits)
        )
        counts = lengths * column.type.width * (1 if column.valid is None else column.valid)
        headers = counts if exact else np.where(counts > 0, counts, -1)
        parts.append(replace(Spans.of(column, values, 8), headers=headers))
    return interleave(parts, 8)


def hash_rows(columns: Sequence[Column], seed: int) -> Words:
    return hash_strings(*canonical_bytes(columns, exact=False), seed)


def tag_keys(keys: Sequence[Column]) -> TaggedKeys:
    """Scalar keys, for a hash table in memory. A single key needs no framing."""
    if len(keys) > 1:
        return TaggedKeys.of_strings(*canonical_bytes(keys, exact=True))
    (key,) = keys
    if key.dtype == "bytes":
        return TaggedKeys.of_strings(*string_buffers(key.values.pool), key.values.codes)
    return TaggedKeys.of_numbers(number_words(key, exact=True))
