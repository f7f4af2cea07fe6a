"""Cells: what one `tf.train.Feature` holds and where, and kernels that copy its values out."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from shardmill.core.columns import Texts
from shardmill.core.kernels.compiler import Bytes, Ints, OutBytes, OutInts, inline, kernel
from shardmill.core.kernels.memory import copy_bytes, prefetch, store32, store64
from shardmill.core.kernels.spans import append_string
from shardmill.io.formats.tfrecord.wire import (
    BYTES_LIST,
    DELIMITED,
    FIRST,
    FIXED32,
    FLOAT_LIST,
    INT64_LIST,
    NO_LIST,
    VARINT,
    copy_varints,
    count_varints,
    read_field,
)

_ONE_FLOAT, _ONE_INT = 1 << 3 | FIXED32, 1 << 3 | VARINT

# A cell is two words. Its head is a count of values, the bit below, and the kind of list. Its
# place is the span of the lists: the start in the high half, and the stop in the low half.
SINGLE = 4  # The place is instead the one number itself, or the span of the one string.


@inline
def _count_values(data: Bytes, at: int, stop: int, kind: int) -> int:
    """The number of values in a BytesList, FloatList or Int64List; -1 if it is malformed."""
    count = 0
    while at < stop:
        tag, start, at = read_field(data, at, stop)
        if tag < 0:
            return -1
        if tag != FIRST:
            if tag == (_ONE_FLOAT if kind == FLOAT_LIST else _ONE_INT) and kind != BYTES_LIST:
                count += 1
        elif kind == BYTES_LIST:
            count += 1
        elif kind == FLOAT_LIST:
            if (at - start) & 3:
                return -1
            count += (at - start) >> 2
        else:
            more = count_varints(data, start, at)
            if more < 0:
                return -1
            count += more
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
        if heads[cell] & SINGLE:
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
                    if tag == FIRST or tag == _ONE_INT:  # noqa: SIM109
                        size = copy_varints(values, size, data, start, fields)
                elif tag == FIRST or (tag == _ONE_FLOAT and kind == FLOAT_LIST):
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
