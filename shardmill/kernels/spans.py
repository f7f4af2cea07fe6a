"""Build one byte string per row out of spans of other buffers."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from shardmill.columns import Column, splits_of
from shardmill.kernels.compiler import Bytes, Ints, OutBytes, OutInts, kernel
from shardmill.kernels.memory import copy_bytes, load32, load64, store32, store64


@dataclass(frozen=True, eq=False)
class Spans:
    """Row `i` is `sizes[i]` bytes of `data` from `starts[i]`, after a header if it has one."""

    data: Bytes
    starts: Ints
    sizes: Ints
    headers: Ints | None = None  # A negative one is left out.

    @classmethod
    def between(cls, offsets: Ints, data: Bytes) -> "Spans":
        return cls(data, offsets[:-1], np.diff(offsets))

    @classmethod
    def of(cls, column: Column, values: Any, length_bytes: int) -> "Spans":
        """Each row's `values`. A string follows its length, and a missing row has no bytes."""
        kind = column.type
        items = np.arange(len(column) + 1) if column.splits is None else column.splits
        if column.dtype == "bytes":
            offsets, data = values.buffers()
            strings = cls(data, offsets[:-1], np.diff(offsets), np.diff(offsets))
            offsets, data = interleave([strings], length_bytes)
            bounds = offsets[items * kind.width]
        else:
            data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
            bounds = items * (kind.width * values.itemsize)
        sizes = np.diff(bounds)
        return cls(data, bounds[:-1], sizes if column.valid is None else sizes * column.valid)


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
        at, start, size = cursors[row], starts[row], sizes[row]
        if header_bytes == 4 and headers[row] >= 0:
            store32(target, at, headers[row])
            at += 4
        elif header_bytes == 8 and headers[row] >= 0:
            store64(target, at, headers[row])
            at += 8
        if size == 4:
            store32(target, at, load32(data, start))
        elif size == 8:
            store64(target, at, load64(data, start))
        else:
            copy_bytes(target, at, data, start, size)
        cursors[row] = at + size


def interleave(parts: list[Spans], header_bytes: int = 0) -> tuple[Ints, Bytes]:
    """For each row, the parts end to end. Headers are little-endian, of 4 or 8 bytes."""
    sizes = np.zeros(len(parts[0].sizes), np.int64)
    for part in parts:
        sizes += part.sizes
        if part.headers is not None:
            sizes += (part.headers >= 0) * header_bytes
    offsets = splits_of(sizes)
    data, cursors = np.empty(offsets[-1], np.uint8), offsets[:-1].copy()
    for part in parts:
        headers = (part.sizes, 0) if part.headers is None else (part.headers, header_bytes)
        _append(data, cursors, part.data, part.starts, part.sizes, *headers)
    return offsets, data
