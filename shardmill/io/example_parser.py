"""Kernels that find the features of serialized `tf.train.Example`s, and copy their values out."""

from dataclasses import dataclass

import numpy as np

from shardmill.columns import Texts, splits_of
from shardmill.io.wire import (
    BYTES_LIST,
    DELIMITED,
    FIXED32,
    FLOAT_LIST,
    INT64_LIST,
    NO_LIST,
    VARINT,
    read_field,
    read_varint,
)
from shardmill.kernels.compiler import (
    Bytes,
    Ints,
    OutBytes,
    OutIntRows,
    OutInts,
    Words,
    inline,
    kernel,
)
from shardmill.kernels.keys import KeyIndex, find_key, same_bytes
from shardmill.kernels.memory import copy_bytes, load32, store32, store64
from shardmill.kernels.xxh64 import xxh64

_FIRST, _SECOND = 1 << 3 | DELIMITED, 2 << 3 | DELIMITED
_ONE_FLOAT, _ONE_INT = 1 << 3 | FIXED32, 1 << 3 | VARINT


@inline
def _count_values(data: Bytes, at: int, stop: int, kind: int) -> int:
    """The number of values in a BytesList, FloatList or Int64List; -1 if it is malformed."""
    count = 0
    while at < stop:
        tag, start, at = read_field(data, at, stop)
        if tag < 0:
            return -1
        if tag != _FIRST:
            if tag == (_ONE_FLOAT if kind == FLOAT_LIST else _ONE_INT) and kind != BYTES_LIST:
                count += 1
        elif kind == BYTES_LIST:
            count += 1
        elif kind == FLOAT_LIST:
            if (at - start) & 3:
                return -1
            count += (at - start) >> 2
        else:
            while start < at:
                _, start = read_varint(data, start, at)
                if start < 0:
                    return -1
                count += 1
    return count


@inline
def read_feature(data: Bytes, at: int, stop: int) -> tuple[int, int, int]:
    """A Feature's kind, its number of values (-1 if malformed), and where its lists start.

    As in protobuf, a repeated list adds to one of the same kind and replaces one of another.
    """
    kind, count, first = NO_LIST, 0, at
    while at < stop:
        tag, start, end = read_field(data, at, stop)
        if tag < 0:
            return kind, -1, first
        if tag & 7 == DELIMITED and tag >> 3 <= INT64_LIST:
            if tag >> 3 != kind:
                kind, count, first = tag >> 3, 0, at
            more = _count_values(data, start, end, kind)
            if more < 0:
                return kind, -1, first
            count += more
        at = end
    return kind, count, first


@inline
def read_entry(data: Bytes, at: int, stop: int) -> tuple[int, int, int, int]:
    """The spans of a map entry's name and value. The first is -1 if it is malformed."""
    name = name_end = value = value_end = 0
    while at < stop:
        tag, start, at = read_field(data, at, stop)
        if tag == _FIRST:
            name, name_end = start, at
        elif tag == _SECOND and value == 0:
            value, value_end = start, at
        else:  # Parsers disagree on what anything else in an entry means.
            return -1, 0, 0, 0
    return name, name_end, value, value_end


@kernel
def _locate(
    data: Bytes,
    starts: Ints,
    stops: Ints,
    slots: Ints,
    name_offsets: Ints,
    names: Bytes,
    successors: OutInts,
    cells: OutIntRows,
    malformed: OutBytes,
    strangers: OutIntRows,
) -> int:
    stranger_count = 0
    for row in range(len(starts)):
        at, column = starts[row], -1
        while at < stops[row] and not malformed[row]:
            tag, entries, at = read_field(data, at, stops[row])
            malformed[row] = tag < 0
            while tag == _FIRST and entries < at:
                entry_tag, entry, entries = read_field(data, entries, at)
                if entry_tag >= 0 and entry_tag != _FIRST:
                    continue
                name, name_end, value, value_end = read_entry(data, entry, entries)
                if entry_tag < 0 or name < 0:
                    malformed[row] = True
                    break
                # Writers keep one order, so the feature that came next last time usually does.
                previous, column = column, successors[column + 1]
                if column < 0 or not same_bytes(
                    names, name_offsets[column], name_offsets[column + 1], data, name, name_end
                ):
                    digest = xxh64(data, name, name_end, np.uint64(0))
                    column = find_key(slots, name_offsets, names, data, name, name_end, digest)
                    successors[previous + 1] = column
                if column < 0:
                    if stranger_count < strangers.shape[1]:
                        strangers[0, stranger_count] = row
                        strangers[1, stranger_count] = name
                        strangers[2, stranger_count] = name_end
                    stranger_count += 1
                elif 2 * column < len(cells):
                    kind, count, first = read_feature(data, value, value_end)
                    if count < 0:
                        malformed[row] = True
                        break
                    cells[2 * column, row] = count << 2 | kind
                    cells[2 * column + 1, row] = first << 32 | value_end
    return stranger_count


@kernel
def _copy_values(data: Bytes, spans: Words, kind: int, values: OutBytes, offsets: OutInts) -> int:
    """Copy out lists that `read_feature` has checked. Returns the bytes written."""
    size = strings = 0
    for span in spans:
        at, stop = int(np.int64(span >> np.uint64(32))), int(np.int64(span)) & 0xFFFFFFFF
        while at < stop:
            list_tag, fields, at = read_field(data, at, stop)
            while list_tag == kind << 3 | DELIMITED and fields < at:
                tag, start, fields = read_field(data, fields, at)
                if kind == INT64_LIST:
                    while (tag == _FIRST or tag == _ONE_INT) and start < fields:  # noqa: SIM109
                        number, start = read_varint(data, start, fields)
                        store64(values, size, number)
                        size += 8
                elif tag == _FIRST or (tag == _ONE_FLOAT and kind == FLOAT_LIST):
                    if fields - start == 4:
                        store32(values, size, load32(data, start))
                    else:
                        copy_bytes(values, size, data, start, fields - start)
                    size += fields - start
                    if kind == BYTES_LIST:
                        strings += 1
                        offsets[strings] = size
    return size


@dataclass(frozen=True, eq=False)
class Cells:
    """One feature in each of some records: its list's kind and length, and where it lies."""

    data: Bytes
    kinds: Ints
    counts: Ints
    spans: Words  # The start in the high half, and the stop in the low half.

    def __getitem__(self, rows: np.ndarray) -> "Cells":
        return Cells(self.data, self.kinds[rows], self.counts[rows], self.spans[rows])

    def values(self, kind: int) -> np.ndarray | Texts:
        """The values of the lists of one kind, end to end."""
        cells = self if (self.kinds == kind).all() else self[self.kinds == kind]
        count = int(cells.counts.sum())
        if kind != BYTES_LIST:
            numbers = np.empty(count, np.float32 if kind == FLOAT_LIST else np.int64)
            _copy_values(
                self.data, cells.spans, kind, numbers.view(np.uint8), np.empty(0, np.int64)
            )
            return numbers
        text = np.empty(int(((cells.spans & 0xFFFFFFFF) - (cells.spans >> 32)).sum()), np.uint8)
        offsets = np.zeros(count + 1, np.int64)
        size = _copy_values(self.data, cells.spans, kind, text, offsets)
        return Texts.from_buffers(offsets, text[:size])


@dataclass(frozen=True, eq=False)
class Located:
    cells: dict[str, Cells]
    malformed: Ints  # Rows.
    strangers: dict[str, Ints]  # The rows that hold each feature which was not asked for.


class ExampleParser:
    """Finds `wanted` features, and passes over `ignored` ones without reading their values."""

    def __init__(self, wanted: list[str], ignored: list[str]) -> None:
        self._wanted = wanted
        names = Texts.from_list([name.encode() for name in (*wanted, *ignored)])
        self._names = KeyIndex(*names.buffers())
        self._successors = np.full(len(names) + 1, -1)

    def locate(self, data: Bytes, starts: Ints, stops: Ints, *, strangers: bool) -> Located:
        cells = np.zeros((2 * len(self._wanted), len(starts)), np.int64)

        def run(capacity: int) -> tuple[int, np.ndarray, np.ndarray]:
            malformed, spans = np.zeros(len(starts), np.uint8), np.empty((3, capacity), np.int64)
            names = self._names.slots, self._names.offsets, self._names.keys, self._successors
            return _locate(data, starts, stops, *names, cells, malformed, spans), malformed, spans

        stranger_count, malformed, spans = run(0)
        if strangers and stranger_count:
            _, malformed, spans = run(stranger_count)
        by_name = {
            name: Cells(data, sizes & 3, sizes >> 2, places.view(np.uint64))
            for name, sizes, places in zip(self._wanted, cells[::2], cells[1::2], strict=True)
        }
        return Located(by_name, np.flatnonzero(malformed), rows_by_name(data, spans))


def rows_by_name(data: Bytes, spans: np.ndarray) -> dict[str, Ints]:
    if not spans.size:
        return {}
    rows, starts, stops = spans
    offsets = splits_of(stops - starts)
    text = data[np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], stops - starts)]
    names = Texts.from_buffers(offsets, text).pool.dictionary_encode()
    codes = np.from_dlpack(names.indices)
    groups = np.split(rows[np.argsort(codes, kind="stable")], np.cumsum(np.bincount(codes))[:-1])
    return {
        name.decode(errors="backslashreplace"): group
        for name, group in zip(names.dictionary.to_pylist(), groups, strict=True)
    }
