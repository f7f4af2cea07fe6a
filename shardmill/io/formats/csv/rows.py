"""Find the rows of a CSV, so that each has a place and Arrow's parser gets only sound ones."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.csv

from shardmill.core.kernels.compiler import Bytes, Ints, OutBytes, OutIntRows, inline, kernel
from shardmill.io.formats.bad_records import BadRecord, Faults, Reject
from shardmill.io.formats.byte_window import ByteWindow
from shardmill.io.formats.text.text_files import (
    MAX_LINE_BYTES,
    as_strings,
    blocks_of,
    joined,
    reject_damage,
)

_LF, _CR, _SPACE, _BACKSLASH = b"\n\r \\"
_START, _STOP, _LINE, _FIELDS, _FILLED, _TIDY_STOP = range(6)
_UNFINISHED, _BAD_QUOTE = -1, -2
_MAX_ROWS = 1 << 16


@dataclass(frozen=True)
class Syntax:
    delimiter: str
    quote: str  # Empty where quotes are ordinary text.
    backslash_escapes: bool


@inline
def _copy_quoted(
    data: Bytes, at: int, quote: int, escapes: bool, tidy: OutBytes, size: int
) -> tuple[int, int]:
    """Copy a field from its opening quote. Returns where both copies end; -1 if it never closes."""
    opened = size
    tidy[size] = quote
    at, size = at + 1, size + 1
    while at < len(data):
        byte, following = data[at], data[at + 1] if at + 1 < len(data) else 0
        tidy[size] = byte
        at, size = at + 1, size + 1
        if following == quote and (byte == quote or (escapes and byte == _BACKSLASH)):
            tidy[size - 1] = tidy[size] = quote
            at, size = at + 1, size + 1
        elif byte == quote:
            return at, size if size > opened + 2 else opened
        elif escapes and byte == following == _BACKSLASH:
            at += 1
    return -1, size


@inline
def _copy_row(
    data: Bytes, at: int, marks: Ints, tidy: OutBytes, size: int
) -> tuple[int, int, int, int]:
    """Copy a row without the spaces around its fields, or the delimiters past its last column.

    Returns where both copies end, its number of fields, and that up to the last one with a value.
    """
    delimiter, quote, escapes, width = marks[0], marks[1], marks[2] > 0, marks[3]
    fields = filled = 0
    while True:
        fields += 1
        opened = size
        while at < len(data) and data[at] == _SPACE != delimiter:
            at += 1
        is_quoted = at < len(data) and data[at] == quote
        if is_quoted:
            at, size = _copy_quoted(data, at, quote, escapes, tidy, size)
            if at < 0:
                return len(data), size, _UNFINISHED, 0
        kept = size
        while at < len(data) and data[at] != delimiter and data[at] != _LF and data[at] != _CR:
            tidy[size] = data[at]
            size += 1
            if data[at] != _SPACE:
                if is_quoted:
                    return at, size, _BAD_QUOTE, 0
                kept = size
            at += 1
        size = kept
        if size > opened:
            filled = fields
        if at == len(data) or data[at] != delimiter:
            return at, size, fields, filled
        at += 1
        if fields < width:
            tidy[size] = delimiter
            size += 1


@inline
def _ends_line(data: Bytes, at: int) -> bool:
    return data[at] == _LF or (data[at] == _CR and (at + 1 == len(data) or data[at + 1] != _LF))


@kernel
def _scan(
    data: Bytes, at: int, line: int, is_last: bool, marks: Ints, tidy: OutBytes, rows: OutIntRows
) -> tuple[int, int, int]:
    """Describe the whole rows that are not blank. Returns their count, their end and its line."""
    count = size = 0
    while at < len(data) and count < rows.shape[1]:
        stop, end, fields, filled = _copy_row(data, at, marks, tidy, size)
        if fields == _UNFINISHED and not is_last and stop - at <= MAX_LINE_BYTES:
            break
        if fields < 0:  # Give up only the first line, so that a stray quote costs one row.
            stop, end = at, size
        while stop < len(data) and not _ends_line(data, stop):
            stop += 1
        if not is_last and (stop == len(data) or (stop + 1 == len(data) and data[stop] == _CR)):
            break
        stop = min(stop + 1, len(data))
        if filled or fields < 0:
            tidy[end] = _LF
            size = end + 1
            for place, value in enumerate((at, stop, line, fields, filled, size)):
                rows[place, count] = value
            count += 1
        if marks[1] >= 0:
            for inside in range(at, stop - 2):
                line += data[inside] <= _CR and _ends_line(data, inside)
        at, line = stop, line + 1
    return count, at, line


@dataclass(frozen=True, eq=False)
class Rows:
    """Consecutive rows that are not blank."""

    data: Bytes
    data_offset: int
    first_record: int
    progress: int  # As `Chunk.progress`.
    _tidy: Bytes
    _table: np.ndarray

    def __len__(self) -> int:
        return self._table.shape[1]

    @property
    def offsets(self) -> Ints:
        return self._table[_START] + self.data_offset

    @property
    def stops(self) -> Ints:
        return self._table[_STOP] + self.data_offset

    @property
    def lines(self) -> Ints:
        """Where each row starts, counted from 1 as editors do."""
        return self._table[_LINE] + 1

    @property
    def fields(self) -> Ints:
        """Each row's number of fields; negative where its quotes are wrong."""
        return self._table[_FIELDS]

    @property
    def filled(self) -> Ints:
        """Each row's number of fields, up to the last one that has a value."""
        return self._table[_FILLED]

    def bad(self, path: str, row: int, cause: str, detail: str) -> BadRecord:
        start, stop = self._table[:2, row].tolist()
        place = path, self.first_record + row, self.data_offset + start
        detail = f"on line {self.lines[row]}, {detail}"
        return BadRecord(*place, cause, detail, self.data[start:stop].tobytes())

    def texts(self, width: int | None) -> tuple[pa.Array, Faults]:
        """Each row in standard syntax, and the faults of those that are not `width` fields."""
        texts, faults = as_strings(self._tidy, np.r_[0, self._table[_TIDY_STOP]])
        fields = self.fields
        wrong = fields < 0 if width is None else (fields < width) | (self.filled > width)
        for row in np.flatnonzero(wrong).tolist():
            if fields[row] < 0:
                detail = "a quote does not close at a field's end; if quotes are plain text here, "
                faults[row] = "malformed record", f'{detail}set source.csv.quote to ""'
            else:
                detail = f"there are {fields[row]} fields, but the header has {width}"
                faults[row] = "wrong length", detail
        return texts, faults


def read_rows(
    window: ByteWindow,
    path: str,
    syntax: Syntax,
    reject: Reject,
    *,
    width: int,
    first_line: int = 1,
    first_record: int = 0,
    block_bytes: int = 4 << 20,
) -> Iterator[Rows]:
    quote = ord(syntax.quote) if syntax.quote else -1
    marks = np.array([ord(syntax.delimiter), quote, syntax.backslash_escapes, width])
    line = first_line - 1
    for is_last in blocks_of(window, path, block_bytes):
        count = _MAX_ROWS
        while count == _MAX_ROWS:
            data, table = window.data, np.empty((6, _MAX_ROWS), np.int64)
            tidy = np.empty(len(data) - window.at + 1, np.uint8)
            count, window.at, line = _scan(data, window.at, line, is_last, marks, tidy, table)
            if count:
                yield Rows(
                    data, window.offset, first_record, window.progress, tidy, table[:, :count]
                )
                first_record += count
    reject_damage(window, path, first_record, reject)


def split_fields(
    texts: pa.Array, syntax: Syntax, names: list[str], wanted: list[str], missing: list[str]
) -> dict[str, pa.Array]:
    """The `wanted` fields, as strings, of rows that all have a field for each name."""
    if not wanted or not len(texts):
        return dict.fromkeys(wanted, pa.nulls(0, pa.large_string()))
    content = joined(texts)
    table = pa.csv.read_csv(
        content,
        pa.csv.ReadOptions(column_names=names, use_threads=False, block_size=content.size() + 1),
        pa.csv.ParseOptions(
            delimiter=syntax.delimiter, quote_char=syntax.quote or False, newlines_in_values=True
        ),
        pa.csv.ConvertOptions(
            check_utf8=False,
            column_types=dict.fromkeys(wanted, pa.large_string()),
            include_columns=wanted,
            null_values=["", *missing],
            strings_can_be_null=True,
        ),
    )
    return {name: table[name].combine_chunks() for name in wanted}
