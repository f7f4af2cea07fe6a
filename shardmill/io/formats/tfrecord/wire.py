"""The protocol buffer wire format, for kernels. Every read is checked against `stop`."""

import numpy as np

from shardmill.core.kernels.compiler import Bytes, OutBytes, inline
from shardmill.core.kernels.memory import store64

VARINT, FIXED64, DELIMITED, FIXED32 = 0, 1, 2, 5
FIRST, SECOND = 1 << 3 | DELIMITED, 2 << 3 | DELIMITED  # The tags of fields 1 and 2.

# The fields of tf.train.Feature, of which one is set.
NO_LIST, BYTES_LIST, FLOAT_LIST, INT64_LIST = range(4)


@inline
def read_varint(data: Bytes, at: int, stop: int) -> tuple[int, int]:
    """The value, and where it ends: -1 if it runs past `stop` or ten bytes."""
    value = shift = 0
    while at < stop and shift < 70:
        byte = int(data[np.uint64(at)])
        value |= (byte & 0x7F) << shift
        at += 1
        if byte < 0x80:
            return value, at
        shift += 7
    return 0, -1


# These two do not branch on a varint's length, which the CPU cannot guess in a list of token ids.


@inline
def count_varints(data: Bytes, start: int, stop: int) -> int:
    """How many varints fill the span: -1 if one runs past `stop` or ten bytes."""
    count = unfinished = most = 0
    for at in range(start, stop):
        goes_on = int(data[np.uint64(at)]) >> 7
        count += 1 - goes_on
        unfinished = (unfinished + 1) & -goes_on
        most = max(most, unfinished)
    return -1 if unfinished or most >= 10 else count


@inline
def copy_varints(out: OutBytes, to: int, data: Bytes, start: int, stop: int) -> int:
    """Write the varints of a span that has been counted as int64s. Returns where they end."""
    value = shift = 0
    for at in range(start, stop):
        byte = int(data[np.uint64(at)])
        value |= (byte & 0x7F) << shift
        store64(out, to, value)
        kept = -(byte >> 7)  # All ones while the varint goes on.
        to += 8 & ~kept
        value, shift = value & kept, (shift + 7) & kept
    return to


@inline
def read_field(data: Bytes, at: int, stop: int) -> tuple[int, int, int]:
    """The tag of the field at `at` and the span of its value. The tag is -1 if it is malformed."""
    if at + 2 <= stop:  # Nearly always, a one-byte tag and a one-byte length.
        tag, size = int(data[np.uint64(at)]), int(data[np.uint64(at + 1)])
        if tag & 0x87 == DELIMITED and tag >= 8 and size < 0x80 and at + 2 + size <= stop:
            return tag, at + 2, at + 2 + size
    tag, start = read_varint(data, at, stop)
    if start < 0 or start - at > 5 or not 8 <= tag < 1 << 32:
        return -1, stop, stop
    end = -1
    if tag & 7 == DELIMITED:
        size, after = read_varint(data, start, stop)
        if after >= 0 and 0 <= size <= stop - after:
            start, end = after, after + size
    elif tag & 7 == VARINT:
        _, end = read_varint(data, start, stop)
    elif tag & 7 == FIXED32:
        end = start + 4
    elif tag & 7 == FIXED64:
        end = start + 8
    if end < 0 or end > stop:
        return -1, stop, stop
    return tag, start, end


@inline
def varint_size(value: int) -> int:
    if value < 0:
        return 10
    size = 1
    while value >= 0x80:
        value >>= 7
        size += 1
    return size


@inline
def write_varint(data: OutBytes, at: int, value: int, size: int) -> int:
    """Write `value` in exactly `size` bytes, padding it if need be. Returns where it ends."""
    rest = np.uint64(value)
    for place in range(size - 1):
        data[np.uint64(at + place)] = rest | np.uint64(0x80)
        rest >>= np.uint64(7)
    data[np.uint64(at + size - 1)] = rest
    return at + size


@inline
def write_header(data: OutBytes, at: int, field: int, size: int) -> int:
    """Open a length-delimited field of `size` bytes."""
    data[np.uint64(at)] = field << 3 | DELIMITED
    return write_varint(data, at + 1, size, varint_size(size))


@inline
def field_size(size: int) -> int:
    """The size of a length-delimited field that holds `size` bytes."""
    return 1 + varint_size(size) + size
