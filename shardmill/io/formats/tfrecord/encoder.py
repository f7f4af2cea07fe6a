"""Packed rows to TFRecords of `tf.train.Example`."""

import numpy as np
import pyarrow as pa

from shardmill.core.columns import Column, Texts
from shardmill.core.kernels.compiler import Bytes, IntRows, Ints, OutBytes, OutInts, inline, kernel
from shardmill.core.kernels.memory import copy_bytes, load32, load64, prefetch, store32
from shardmill.core.kernels.spans import append_string
from shardmill.io.formats.tfrecord.features import Feature, RecordLayout, Slot, feature_of, pack
from shardmill.io.formats.tfrecord.framing import FOOTER, HEADER, seal
from shardmill.io.formats.tfrecord.wire import (
    BYTES_LIST,
    DELIMITED,
    FIRST,
    FLOAT_LIST,
    INT64_LIST,
    SECOND,
    field_size,
    varint_size,
    write_header,
    write_varint,
)

_AHEAD = 12  # How many rows ahead to prefetch, since shuffled rows lie far apart in memory.
_RAW = 4  # A bytes list of one value.
_KINDS = {"bytes_list": BYTES_LIST, "float_list": FLOAT_LIST, "int64_list": INT64_LIST, "raw": _RAW}


@inline
def _fetch_later_row(rows: Bytes, starts: Ints, row: int, size: int) -> None:
    """Prefetch the start of a row that is some way ahead, and has at most about this size."""
    later = starts[np.uint64(min(row + _AHEAD, len(starts) - 1))]
    for line in range(later, later + min(size, 512) + 32, 64):
        prefetch(rows, line)


@inline
def _size_at(rows: Bytes, at: int) -> int:
    return int(np.int64(load32(rows, at)))


@inline
def _int_bytes(size: int, width: int) -> int:
    """The size of each packed integer, from that of all of them. A list's `width` is zero."""
    return 4 if size == 4 * width else 8


@inline
def _int_at(rows: Bytes, at: int, int_bytes: int) -> int:
    return int(np.int64(load32(rows, at) if int_bytes == 4 else load64(rows, at)))


@inline
def _number_size(value: int) -> int:
    """`varint_size` without its loop, whose end the processor cannot foresee in a run of ids."""
    if value >> 35:
        return varint_size(value)
    return 1 + (value >= 1 << 7) + (value >= 1 << 14) + (value >= 1 << 21) + (value >= 1 << 28)


@inline
def _values_size(rows: Bytes, at: int, stop: int, kind: int, padding: int, width: int) -> int:
    """The encoded size of one feature's values."""
    size = 0
    if kind == INT64_LIST:
        int_bytes = _int_bytes(stop - at, width)
        while at < stop:
            size += max(padding, _number_size(_int_at(rows, at, int_bytes)))
            at += int_bytes
    elif kind == BYTES_LIST:
        while at < stop:
            size += field_size(_size_at(rows, at))
            at += 4 + _size_at(rows, at)
    else:
        size = stop - at
    return size


@inline
def _list_size(values_size: int, kind: int) -> int:
    bare = kind == BYTES_LIST or (values_size == 0 and kind != _RAW)
    return values_size if bare else field_size(values_size)


@inline
def _entry_size(name_size: int, list_size: int) -> int:
    return field_size(name_size) + field_size(field_size(list_size))


@inline
def _is_short(name_size: int, values_size: int, kind: int) -> bool:
    """Whether a feature is its name and its values behind five headers, each of two bytes."""
    return kind != BYTES_LIST and values_size > 0 and name_size + values_size < 120


@inline
def _features_size(
    rows: Bytes, at: int, kinds: Ints, paddings: Ints, widths: Ints, name_offsets: Ints
) -> int:
    total = 0
    for column in range(len(kinds)):
        size, at = _size_at(rows, at) - 1, at + 4
        if size >= 0:
            values_size = _values_size(
                rows, at, at + size, kinds[column], paddings[column], widths[column]
            )
            name_size = name_offsets[column + 1] - name_offsets[column]
            if _is_short(name_size, values_size, kinds[column]):
                total += name_size + values_size + 10
            else:
                total += field_size(_entry_size(name_size, _list_size(values_size, kinds[column])))
            at += size
    return total


@kernel
def _measure(
    rows: Bytes,
    starts: Ints,
    kinds: Ints,
    paddings: Ints,
    widths: Ints,
    name_offsets: Ints,
    sizes: OutInts,
) -> None:
    for row in range(len(starts)):
        _fetch_later_row(rows, starts, row, 64)
        features_size = _features_size(rows, starts[row], kinds, paddings, widths, name_offsets)
        sizes[row] = HEADER + field_size(features_size) + FOOTER


@inline
def _open_feature(
    out: OutBytes, to: int, names: Bytes, name: int, name_end: int, values_size: int, kind: int
) -> int:
    """Write all that precedes a feature's values, and return where they begin."""
    name_size, field = name_end - name, BYTES_LIST if kind == _RAW else kind
    if _is_short(name_size, values_size, kind):
        entry_size = name_size + values_size + 8
        store32(out, to, FIRST | entry_size << 8 | FIRST << 16 | name_size << 24)
        to = append_string(out, to + 4, names, name, name_end)
        store32(out, to, SECOND | (values_size + 4) << 8 | (field << 3 | DELIMITED) << 16)
        store32(out, to + 3, (values_size + 2) | FIRST << 8 | values_size << 16)
        return to + 6
    list_size = _list_size(values_size, kind)
    to = write_header(out, to, 1, _entry_size(name_size, list_size))
    to = write_header(out, to, 1, name_size)
    copy_bytes(out, to, names, name, name_size)
    to = write_header(out, to + name_size, 2, field_size(list_size))
    to = write_header(out, to, field, list_size)
    return write_header(out, to, 1, values_size) if list_size > values_size else to


@kernel
def _encode(
    rows: Bytes,
    starts: Ints,
    sizes: Ints,
    kinds: Ints,
    paddings: Ints,
    widths: Ints,
    name_offsets: Ints,
    names: Bytes,
    out: OutBytes,
    value_starts: OutInts,
) -> None:
    """Write the records, and in `value_starts` where each feature's values lie in the last."""
    to = 0
    for row in range(len(starts)):
        _fetch_later_row(rows, starts, row, sizes[row])
        at, payload_size = starts[row], sizes[row] - HEADER - FOOTER
        features_size = payload_size - 2
        while field_size(features_size) > payload_size:
            features_size -= 1
        to = write_header(out, to + HEADER, 1, features_size)
        for column in range(len(kinds)):
            stop, at = at + 3 + _size_at(rows, at), at + 4
            if stop < at:
                continue
            kind, name, name_end = kinds[column], name_offsets[column], name_offsets[column + 1]
            values_size = _values_size(rows, at, stop, kind, paddings[column], widths[column])
            to = _open_feature(out, to, names, name, name_end, values_size, kind)
            value_starts[column] = to
            int_bytes = _int_bytes(stop - at, widths[column])
            while at < stop:
                if kind == INT64_LIST:
                    number, at = _int_at(rows, at, int_bytes), at + int_bytes
                    to = write_varint(out, to, number, max(paddings[column], _number_size(number)))
                    continue
                size = stop - at
                if kind == BYTES_LIST:
                    size, at = _size_at(rows, at), at + 4
                    to = write_header(out, to, 1, size)
                to, at = append_string(out, to, rows, at, at + size), at + size
        to += FOOTER
    # Checksumming a record just after its narrow stores would stall on them.
    to = 0
    for size in sizes:
        seal(out, to + HEADER, to + size - FOOTER)
        to += size


@kernel
def _fill(rows: Bytes, starts: Ints, template: Bytes, slots: IntRows, out: OutBytes) -> None:
    """Write each row into a copy of the template.

    A slot says where a feature's values go in the record, the size of a varint, and their number.
    """
    for row in range(len(starts)):
        record = row * len(template)
        _fetch_later_row(rows, starts, row, len(template))
        copy_bytes(out, record, template, 0, len(template))
        at = starts[row]
        for column in range(len(slots)):
            size, at = _size_at(rows, at) - 1, at + 4
            to, padding, width = record + slots[column, 0], slots[column, 1], slots[column, 2]
            if padding:
                int_bytes = _int_bytes(size, width)
                for item in range(width):
                    number = _int_at(rows, at + item * int_bytes, int_bytes)
                    to = write_varint(out, to, number, padding)
            elif size == 4:
                store32(out, to, load32(rows, at))
            else:
                copy_bytes(out, to, rows, at, size)
            at += size
    for record in range(0, len(out), len(template)):
        seal(out, record + HEADER, record + len(template) - FOOTER)  # Afterwards, as above.


class ExampleEncoder:
    """Encodes the packed rows that start at given positions of a buffer."""

    def __init__(
        self, features: dict[str, Feature], paddings: dict[str, int] | None = None
    ) -> None:
        self._kinds = np.array([_KINDS[feature.encoding] for feature in features.values()])
        self._paddings = np.array([(paddings or {}).get(name, 0) for name in features])
        types = [feature.type for feature in features.values()]
        self._widths = np.array([0 if kind.is_list else kind.width for kind in types])
        # The blanks at the end let `append_string` copy the last name in one word too.
        names = Texts.from_list([*map(str.encode, features), bytes(8)])
        self._name_offsets, self._names = names.buffers()
        self._value_starts = np.zeros(len(features), np.int64)

    def sizes(self, rows: Bytes, starts: Ints) -> Ints:
        sizes = np.empty(len(starts), np.int64)
        _measure(rows, starts, self._kinds, self._paddings, self._widths, self._name_offsets, sizes)
        return sizes

    def encode(self, rows: Bytes, starts: Ints) -> Bytes:
        sizes = self.sizes(rows, starts)
        out = np.empty(sizes.sum(), np.uint8)
        names = self._name_offsets, self._names
        columns = self._kinds, self._paddings, self._widths
        _encode(rows, starts, sizes, *columns, *names, out, self._value_starts)
        return out


class ConstantLengthEncoder(ExampleEncoder):
    """Encodes numbers of fixed shape, none missing, by filling a template's slots.

    `paddings` gives each integer feature the size of its longest varint.
    """

    def __init__(self, features: dict[str, Feature], paddings: dict[str, int]) -> None:
        super().__init__(features, paddings)
        zeros = {
            name: Column(feature.dtype, np.zeros((1, *feature.type.item_shape), feature.dtype))
            for name, feature in features.items()
        }
        self._template = super().encode(pack(zeros, features)[1], np.zeros(1, np.int64))
        item_sizes = np.array([np.dtype(feature.dtype).itemsize for feature in features.values()])
        self._slots = np.stack([self._value_starts, self._paddings, self._widths], axis=1)
        slots = zip(
            self._value_starts, np.where(self._paddings, self._paddings, item_sizes), strict=True
        )
        self.layout = RecordLayout(
            record_bytes=len(self._template),
            slots={
                name: Slot(offset=int(offset), value_bytes=int(size))
                for name, (offset, size) in zip(features, slots, strict=True)
            },
        )

    def encode(self, rows: Bytes, starts: Ints) -> Bytes:
        out = np.empty(len(starts) * len(self._template), np.uint8)
        _fill(rows, starts, self._template, self._slots, out)
        return out


def encode_records(batch: pa.RecordBatch) -> Bytes:
    """A batch as the bytes of a TFRecord file."""
    columns = {name: Column.from_arrow(batch[name]) for name in batch.schema.names}
    features = {name: feature_of(column.type) for name, column in columns.items()}
    offsets, rows = pack(columns, features)
    return ExampleEncoder(features).encode(rows, offsets[:-1])
