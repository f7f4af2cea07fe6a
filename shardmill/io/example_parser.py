"""Kernels that find the features of serialized `tf.train.Example`s, and copy their values out."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from shardmill.columns import Texts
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
from shardmill.kernels.keys import KeyIndex, TaggedKeys, find_text, group, is_text
from shardmill.kernels.memory import copy_bytes, load32, load64, prefetch, store32, store64
from shardmill.kernels.spans import append_string

_FIRST, _SECOND = 1 << 3 | DELIMITED, 2 << 3 | DELIMITED
_ONE_FLOAT, _ONE_INT = 1 << 3 | FIXED32, 1 << 3 | VARINT

# A cell is two words. Its head is a count of values, the bit below, and the kind of list. Its
# place is the span of the lists: the start in the high half, and the stop in the low half.
_SINGLE = 4  # The place is instead the one number itself, or the span of the one string.
_ONE = 1 << 3 | _SINGLE

# The six bytes before a single value, if it had no bytes and no kind, and where its size is added.
_HEADERS = int.from_bytes([_SECOND, 4, DELIMITED, 2, _FIRST, 0], "little")
_LENGTHS = int.from_bytes([0, 1, 0, 1, 0, 1], "little")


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
def read_feature(data: Bytes, at: int, stop: int) -> tuple[int, int]:
    """A Feature's cell. The head is -1 if it is malformed.

    As in protobuf, a repeated list adds to one of the same kind and replaces one of another.
    """
    kind, count, first = NO_LIST, 0, at
    while at < stop:
        tag, start, end = read_field(data, at, stop)
        if tag < 0:
            return -1, 0
        if tag & 7 == DELIMITED and tag >> 3 <= INT64_LIST:
            if tag >> 3 != kind:
                kind, count, first = tag >> 3, 0, at
            more = _count_values(data, start, end, kind)
            if more < 0:
                return -1, 0
            count += more
        at = end
    return count << 3 | kind, first << 32 | stop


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


@inline
def _read_single(data: Bytes, at: int, stop: int) -> tuple[int, int, int, int]:
    """The commonest entry: one value, in the fewest bytes. Its head is 0 if it is any other.

    Returns the end of its name, its own end, and its cell. The name starts four bytes in.
    """
    if at + 12 > stop:
        return 0, 0, 0, 0
    opening = int(np.int64(load32(data, at)))
    end, name_end = at + 2 + (opening >> 8 & 0xFF), at + 4 + (opening >> 24)
    value = name_end + 6
    size = end - value
    if opening & 0xFF80FF != _FIRST << 16 | _FIRST or size < 1 or end > stop:
        return 0, 0, 0, 0
    # Three pairs of tag and length: the Feature, its list, and the value.
    headers = int(np.int64(load64(data, value - 8) >> np.uint64(16))) - size * _LENGTHS
    if headers == _HEADERS | FLOAT_LIST << 19 and size == 4:
        return name_end, end, _ONE | FLOAT_LIST, int(np.int64(load32(data, value)))
    if headers == _HEADERS | BYTES_LIST << 19:
        return name_end, end, _ONE | BYTES_LIST, value << 32 | end
    if headers == _HEADERS | INT64_LIST << 19:
        number, number_end = read_varint(data, value, end)
        if number_end == end:
            return name_end, end, _ONE | INT64_LIST, number
    return 0, 0, 0, 0


@inline
def _read_singles(
    data: Bytes,
    at: int,
    stop: int,
    column: int,
    names: tuple[Words, Ints, Ints, Bytes],
    successors: Ints,
    heads: OutIntRows,
    places: OutIntRows,
    row: int,
) -> tuple[int, int]:
    """Go on while entries are single values, of the features that came next last time.

    Returns where that ends, and the last feature.
    """
    while successors[np.uint64(column + 1)] >= 0:
        expected = successors[np.uint64(column + 1)]
        name_end, end, head, place = _read_single(data, at, stop)
        if not head or not is_text(names, np.uint64(expected), data, at + 4, name_end):
            break
        if expected < len(heads):
            cell = np.uint64(expected), np.uint64(row)
            heads[cell], places[cell] = head, place
        at, column = end, expected
    return at, column


@kernel
def _locate(
    data: Bytes,
    starts: Ints,
    stops: Ints,
    slots: Ints,
    name_tags: Words,
    name_starts: Ints,
    name_stops: Ints,
    name_data: Bytes,
    successors: OutInts,
    heads: OutIntRows,
    places: OutIntRows,
    malformed: OutBytes,
    strangers: OutIntRows,
) -> tuple[int, bool]:
    names = name_tags, name_starts, name_stops, name_data
    stranger_count, has_lists = 0, False
    for row in range(len(starts)):
        at, column = starts[row], -1
        while at < stops[row] and not malformed[row]:
            tag, entries, at = read_field(data, at, stops[row])
            malformed[row] = tag < 0
            has_lists |= tag == _SECOND
            while tag == _FIRST and entries < at:
                entries, column = _read_singles(
                    data, entries, at, column, names, successors, heads, places, row
                )
                if entries == at:
                    break
                _, _, head, place = _read_single(data, entries, at)
                entry_tag, entry, entries = read_field(data, entries, at)
                if entry_tag >= 0 and entry_tag != _FIRST:
                    continue
                name, name_end, value, value_end = read_entry(data, entry, entries)
                if entry_tag < 0 or name < 0:
                    malformed[row] = True
                    break
                # Writers keep one order, so the feature that came next last time usually does.
                previous, column = column, successors[column + 1]
                if column < 0 or not is_text(names, np.uint64(column), data, name, name_end):
                    column = find_text(slots, names, data, name, name_end)
                    successors[previous + 1] = column
                if column < 0:
                    if stranger_count < strangers.shape[1]:
                        strangers[0, stranger_count] = row
                        strangers[1, stranger_count] = name
                        strangers[2, stranger_count] = name_end
                    stranger_count += 1
                elif column < len(heads):
                    if not head:
                        head, place = read_feature(data, value, value_end)
                    if head < 0:
                        malformed[row] = True
                        break
                    heads[column, row], places[column, row] = head, place
    return stranger_count, has_lists


@kernel
def _copy_values(
    data: Bytes, heads: Ints, places: Ints, kind: int, values: OutBytes, offsets: OutInts
) -> int:
    """Copy out the lists of one kind, which have been checked. Returns the bytes written."""
    size = strings = 0
    for cell in range(len(heads)):
        if heads[cell] & 3 != kind:
            continue
        at, stop = places[cell] >> 32 & 0xFFFFFFFF, places[cell] & 0xFFFFFFFF
        if heads[cell] & _SINGLE:
            if kind == BYTES_LIST:
                prefetch(data, places[min(cell + 16, len(heads) - 1)] >> 32)
                size, strings = append_string(values, size, data, at, stop), strings + 1
                offsets[strings] = size
            elif kind == FLOAT_LIST:
                store32(values, size, places[cell])
                size += 4
            else:
                store64(values, size, places[cell])
                size += 8
            continue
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
                    copy_bytes(values, size, data, start, fields - start)
                    size += fields - start
                    if kind == BYTES_LIST:
                        strings += 1
                        offsets[strings] = size
    return size


@kernel
def _bound(heads: Ints, places: Ints, kind: int) -> tuple[int, int]:
    """How many values the lists of one kind hold, and at most how many bytes their strings do."""
    count = size = 0
    for cell in range(len(heads)):
        if heads[cell] & 3 == kind:
            count += heads[cell] >> 3
            size += (places[cell] & 0xFFFFFFFF) - (places[cell] >> 32 & 0xFFFFFFFF)
    return count, size


@dataclass(frozen=True, eq=False)
class Cells:
    """One feature in each of some records: its list's kind and length, and where it lies."""

    data: Bytes
    heads: Ints
    places: Ints
    single_kind: int = NO_LIST  # Set if each record is known to have one value, of this kind.

    @cached_property
    def kinds(self) -> Ints:
        return self.heads & 3

    @cached_property
    def counts(self) -> Ints:
        return self.heads >> 3

    def __getitem__(self, rows: np.ndarray) -> "Cells":
        return Cells(self.data, self.heads[rows], self.places[rows], self.single_kind)

    def followed_by(self, other: "Cells") -> "Cells":
        return Cells(self.data, np.r_[self.heads, other.heads], np.r_[self.places, other.places])

    def values(self, kind: int) -> np.ndarray | Texts:
        """The values of the lists of one kind, end to end."""
        if kind == self.single_kind == INT64_LIST:
            return self.places.copy()
        if kind == self.single_kind == FLOAT_LIST:
            return self.places.astype(np.uint32).view(np.float32)
        cells = self.heads, self.places, kind
        count, size = _bound(*cells)
        if kind != BYTES_LIST:
            numbers = np.empty(count, np.float32 if kind == FLOAT_LIST else np.int64)
            _copy_values(self.data, *cells, numbers.view(np.uint8), np.empty(0, np.int64))
            return numbers
        text, offsets = np.empty(size, np.uint8), np.zeros(count + 1, np.int64)
        return Texts.from_buffers(offsets, text[: _copy_values(self.data, *cells, text, offsets)])


@dataclass(frozen=True, eq=False)
class Located:
    cells: dict[str, Cells]
    malformed: Ints  # Rows.
    strangers: dict[str, Ints]  # The rows that hold each feature which was not asked for.
    has_lists: bool  # Whether some record is a SequenceExample with feature lists.


class ExampleParser:
    """Finds `wanted` features, and passes over `ignored` ones without reading their values."""

    def __init__(self, wanted: list[str], ignored: list[str]) -> None:
        self._wanted = wanted
        names = Texts.from_list([name.encode() for name in (*wanted, *ignored)])
        self._names = KeyIndex(TaggedKeys.of_strings(*names.buffers()))
        self._successors = np.full(len(names) + 1, -1)

    def locate(self, data: Bytes, starts: Ints, stops: Ints, *, strangers: bool) -> Located:
        heads = np.zeros((len(self._wanted), len(starts)), np.int64)
        places, malformed = np.empty_like(heads), np.zeros(len(starts), np.uint8)
        given = (
            data,
            starts,
            stops,
            self._names.slots,
            *self._names.keys,
            self._successors,
            heads,
            places,
        )
        spans = np.empty((3, 0), np.int64)
        stranger_count, has_lists = _locate(*given, malformed, spans)
        if strangers and stranger_count:
            spans = np.empty((3, stranger_count), np.int64)
            _locate(*given, np.zeros_like(malformed), spans)
        lowest = heads.min(axis=1, initial=1 << 62)
        is_single = (lowest == heads.max(axis=1, initial=0)) & (lowest & _SINGLE > 0)
        kinds = np.where(is_single, lowest & 3, NO_LIST).tolist()
        cells = {
            name: Cells(data, heads[column], places[column], kinds[column])
            for column, name in enumerate(self._wanted)
        }
        return Located(cells, np.flatnonzero(malformed), rows_by_name(data, spans), has_lists)


def rows_by_name(data: Bytes, spans: np.ndarray) -> dict[str, Ints]:
    if not spans.size:
        return {}
    rows, starts, stops = spans
    names = TaggedKeys.of_strings(spans[1:].T.ravel(), data, np.arange(0, 2 * len(rows), 2))
    codes, leaders = group(names)
    groups = np.split(rows[np.argsort(codes, kind="stable")], np.cumsum(np.bincount(codes))[:-1])
    return {
        data[starts[leader] : stops[leader]].tobytes().decode(errors="backslashreplace"): members
        for leader, members in zip(leaders, groups, strict=True)
    }
