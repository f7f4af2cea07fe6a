"""Build one byte string per row out of spans of other buffers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy import uint64

from shardmill.core.columns import Column, Texts, offsets_of, string_buffers
from shardmill.core.kernels.compiler import Bytes, Ints, OutBytes, OutInts, inline, kernel
from shardmill.core.kernels.memory import copy_bytes, load32, load64, prefetch, store32, store64

_AHEAD = 8  # A row's place in the target is fetched this many rows before it is copied.


@inline
def _put_header(target: OutBytes, at: int, header: int, header_bytes: int) -> int:
    if header < 0 or header_bytes == 0:
        return at
    if header_bytes == 4:
        store32(target, at, header)
    else:
        store64(target, at, header)
    return at + header_bytes


@inline
def put_bytes(target: OutBytes, at: int, data: Bytes, start: int, size: int) -> int:
    """Copy some bytes, and return their end in `target`."""
    if size == 4:
        store32(target, at, load32(data, start))
    elif size == 8:
        store64(target, at, load64(data, start))
    else:
        copy_bytes(target, at, data, start, size)
    return at + size


@inline
def append_string(target: OutBytes, at: int, data: Bytes, start: int, stop: int) -> int:
    """Copy a string, and return its end in `target`. Bytes after that may be overwritten too."""
    if stop - start <= 8 and start + 8 <= len(data) and at + 8 <= len(target):
        store64(target, at, load64(data, start))
    else:
        copy_bytes(target, at, data, start, stop - start)
    return at + stop - start


@kernel
def _measure_strings(offsets: Ints, codes: Ints, bounds: OutInts) -> None:
    for row in range(len(codes)):
        bounds[row + 1] = bounds[row] + offsets[codes[row] + 1] - offsets[codes[row]]


@kernel
def _gather_strings(offsets: Ints, data: Bytes, codes: Ints, target: OutBytes) -> None:
    at = 0
    for code in codes:
        at = append_string(target, at, data, offsets[code], offsets[code + 1])


@kernel
def _append(
    target: OutBytes,
    cursors: OutInts,
    data: Bytes,
    starts: Ints,
    sizes: Ints,
    headers: Ints,
    header_bytes: int,
) -> None:
    for row in range(len(cursors)):
        prefetch(target, cursors[uint64(min(row + _AHEAD, len(cursors) - 1))])
        at = _put_header(target, cursors[row], headers[row], header_bytes)
        cursors[row] = put_bytes(target, at, data, starts[row], sizes[row])


@kernel
def _append_even(
    target: OutBytes, cursors: OutInts, data: Bytes, size: int, header: int, header_bytes: int
) -> None:
    for row in range(len(cursors)):
        at = _put_header(target, cursors[row], header, header_bytes)
        cursors[row] = put_bytes(target, at, data, row * size, size)


@dataclass(frozen=True, eq=False)
class ByteSpans:
    """A span of bytes for each row.

    Row `i` is `sizes[i]` bytes of `data` from `starts[i]`, after its header if it has one.

    Rows of one size that lie end to end need no arrays: `starts` is None, and the rest are ints.
    """

    data: Bytes
    starts: Ints | None
    sizes: Any
    headers: Any = -1  # A negative header is left out.

    @classmethod
    def between(cls, offsets: Ints, data: Bytes) -> "ByteSpans":
        return cls(data, offsets[:-1], np.diff(offsets))

    @classmethod
    def of(cls, column: Column, values: Any, length_bytes: int) -> "ByteSpans":
        """Each row's `values`. A string follows its length, and a missing row has no bytes."""
        width = column.type.width
        if column.dtype != "bytes":
            data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
            if column.offsets is None and column.valid is None:
                return cls(data, None, width * values.itemsize)
        items = np.arange(len(column) + 1) if column.offsets is None else column.offsets
        if column.dtype == "bytes":
            offsets, data = values.buffers()
            strings = cls(data, offsets[:-1], np.diff(offsets), np.diff(offsets))
            offsets, data = interleave([strings], len(offsets) - 1, length_bytes)
            bounds = offsets[items * width]
        else:
            bounds = items * (width * values.itemsize)
        sizes = np.diff(bounds)
        return cls(data, bounds[:-1], sizes if column.valid is None else sizes * column.valid)

    def write(self, target: OutBytes, cursors: OutInts, header_bytes: int = 0) -> None:
        """Copy each row to its cursor, which moves past it."""
        if self.starts is None:
            _append_even(target, cursors, self.data, self.sizes, self.headers, header_bytes)
        else:
            headers = (self.headers, header_bytes) if np.ndim(self.headers) else (self.sizes, 0)
            _append(target, cursors, self.data, self.starts, self.sizes, *headers)

    def gathered(self) -> tuple[Ints, Bytes]:
        """The offsets and the bytes of the rows, laid end to end."""
        offsets = offsets_of(self.sizes)
        self.write(data := np.empty(offsets[-1], np.uint8), offsets[:-1].copy())
        return offsets, data


def compact(column: Column) -> Column:
    """Text in a pool of its own, in order. For short strings, this is quicker than Arrow's take."""
    if column.dtype != "bytes":
        return column
    (offsets, data), codes = string_buffers(column.values.pool), column.values.codes.ravel()
    bounds = np.zeros(len(codes) + 1, np.int64)
    _measure_strings(offsets, codes, bounds)
    target = np.empty(bounds[-1], np.uint8)
    _gather_strings(offsets, data, codes, target)
    return replace(column, values=Texts.from_buffers(bounds, target).reshape(column.values.shape))


@kernel
def _lay_out(sizes: Ints, order: Ints, offsets: OutInts, starts: OutInts) -> None:
    offsets[0] = 0
    for place in range(len(order)):
        later = order[uint64(min(place + 2 * _AHEAD, len(order) - 1))]
        prefetch(sizes, later)
        prefetch(starts, later)
        row = uint64(order[place])
        starts[row], offsets[place + 1] = offsets[place], offsets[place] + sizes[row]


def lay_out(sizes: Ints, order: Ints) -> tuple[Ints, Ints]:
    """The offsets of rows that are stored in `order`, and where each of them then starts."""
    offsets, starts = np.empty(len(order) + 1, np.int64), np.empty(len(order), np.int64)
    _lay_out(sizes, order, offsets, starts)
    return offsets, starts


def interleave(
    parts: Sequence[ByteSpans], rows: int, header_bytes: int, order: Ints | None = None
) -> tuple[Ints, Bytes]:
    """For each row, the parts end to end. Headers are little-endian, of 4 or 8 bytes."""
    # The even parts first, since they add up as plain ints.
    uneven_last = sorted(parts, key=lambda part: part.starts is not None)
    sizes = sum(part.sizes + (part.headers >= 0) * header_bytes for part in uneven_last)
    sizes = np.ascontiguousarray(np.broadcast_to(sizes, rows), np.int64)
    offsets, cursors = lay_out(sizes, np.arange(rows) if order is None else order)
    data = np.empty(offsets[-1], np.uint8)
    for part in parts:
        part.write(data, cursors, header_bytes)
    return offsets, data
