"""Packed rows: each row's values side by side, so that moving a row is one copy whatever its width.

For each column a row holds a uint32, which is the size of its values plus one, or zero if it is
missing. The values follow, and each string follows its length.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from shardmill.core.columns import Column, Texts, offsets_of
from shardmill.core.kernels.compiler import Bytes, Flags, Ints, OutBytes, OutInts, kernel
from shardmill.core.kernels.memory import load32, prefetch
from shardmill.core.kernels.spans import ByteSpans, interleave, put_bytes
from shardmill.core.schema import ColumnType, Schema

_AHEAD = 16  # Rows, which are fetched while an earlier one is read.


@kernel
def _read_sizes(data: Bytes, cursors: OutInts, starts: OutInts, sizes: OutInts) -> None:
    for row in range(len(cursors)):
        prefetch(data, cursors[min(row + _AHEAD, len(cursors) - 1)])
        starts[row], sizes[row] = cursors[row] + 4, np.int64(load32(data, cursors[row])) - 1
        cursors[row] = starts[row] + max(sizes[row], 0)


@kernel
def _read_numbers(
    data: Bytes, cursors: OutInts, size: int, values: OutBytes, present: OutBytes
) -> None:
    """Copy each row's `size` bytes, unless it is missing."""
    for row in range(len(cursors)):
        prefetch(data, cursors[np.uint64(min(row + _AHEAD, len(cursors) - 1))])
        is_present, at = load32(data, cursors[row]) > 0, cursors[row] + 4
        if is_present:
            put_bytes(values, row * size, data, at, size)
        cursors[row], present[row] = at + size * is_present, is_present


@kernel
def _find_strings(
    data: Bytes, starts: Ints, sizes: Ints, counts: OutInts, firsts: OutInts, lengths: OutInts
) -> None:
    """Count each row's strings, and note where they lie as far as there is room."""
    found = 0
    for row in range(len(starts)):
        at, counts[row] = starts[row], 0
        while at < starts[row] + sizes[row]:
            length = np.int64(load32(data, at))
            if found < len(firsts):
                firsts[found], lengths[found] = at + 4, length
            at, found = at + 4 + length, found + 1
            counts[row] += 1


def pack_columns(
    columns: Sequence[Column], rows: int, order: Ints | None = None
) -> tuple[Ints, Bytes]:
    """The offsets and the bytes of the packed rows, in their own order or in the one given."""
    parts = []
    for column in columns:
        spans = ByteSpans.of(column, column.values, 4)
        present = 1 if column.valid is None else column.valid
        parts.append(replace(spans, headers=spans.sizes + present))
    return interleave(parts, rows, 4, order)


def unpack_columns(schema: Schema, data: Bytes, starts: Ints) -> dict[str, Column]:
    """The columns of the rows that begin at `starts`."""
    cursors, columns = starts.copy(), {}
    for name, kind in schema.items():
        unpack = _unpack_uneven if kind.is_list or kind.dtype == "bytes" else _unpack_even
        columns[name] = unpack(kind, data, cursors)
    return columns


def spread(column: Column, present: Flags, stand_in: Column) -> Column:
    """A row for each flag: the column's next one where it is set, and else the one stand-in."""
    if present.all():
        return column
    places = offsets_of(present)[1:] * present
    return Column.concatenate([stand_in, column]).take(places)


def _unpack_even(kind: ColumnType, data: Bytes, cursors: Ints) -> Column:
    values = np.zeros((len(cursors), *kind.item_shape), kind.numpy)
    present, size = np.empty(len(cursors), bool), kind.width * kind.numpy.itemsize
    _read_numbers(data, cursors, size, values.reshape(-1).view(np.uint8), present.view(np.uint8))
    return Column(kind.dtype, values, None if present.all() else present)


def _unpack_uneven(kind: ColumnType, data: Bytes, cursors: Ints) -> Column:
    starts, sizes = np.empty_like(cursors), np.empty_like(cursors)
    _read_sizes(data, cursors, starts, sizes)
    if (present := sizes >= 0).all():
        return _column(kind, data, starts, sizes)
    found = _column(kind, data, starts[present], sizes[present])
    return spread(found, present, Column.missing(kind, 1))


def _column(kind: ColumnType, data: Bytes, starts: Ints, sizes: Ints) -> Column:
    if kind.dtype == "bytes":
        counts, nowhere = np.full(len(starts), kind.width), np.empty(0, np.int64)
        if kind.is_list:
            _find_strings(data, starts, sizes, counts, nowhere, nowhere)
        firsts, lengths = np.empty((2, counts.sum()), np.int64)
        _find_strings(data, starts, sizes, counts, firsts, lengths)
        values: Any = Texts.from_buffers(*ByteSpans(data, firsts, lengths).gathered())
    else:
        counts = sizes // kind.numpy.itemsize
        values = ByteSpans(data, starts, sizes).gathered()[1].view(kind.numpy)
    offsets = offsets_of(counts // kind.width) if kind.is_list else None
    items = len(starts) if offsets is None else offsets[-1]
    return Column(kind.dtype, values.reshape((items, *kind.item_shape)), None, offsets)
