"""The rows of a CSV and their fields, and the kernels that find them.

A field's *span* is its start and its stop in one integer. It includes the field's quotes, but no
spaces around it and no padding at the row's end.
"""

from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy import uint64

from shardmill.core.columns import Texts, offsets_of
from shardmill.core.kernels.compiler import (
    Bytes,
    Flags,
    Ints,
    OutBytes,
    OutIntRows,
    OutInts,
    inline,
    kernel,
)
from shardmill.core.kernels.memory import load64
from shardmill.core.kernels.spans import append_string
from shardmill.io.formats.bad_records import BadRecord, Faults, Reject
from shardmill.io.formats.byte_window import ByteWindow
from shardmill.io.formats.text.text_files import (
    MAX_LINE_BYTES,
    as_strings,
    blocks_of,
    reject_damage,
    zeroed_bytes,
)

START, STOP, LINE, FIELDS, FILLED, FIRST_SPAN = range(6)  # The facts about each row.

_LF, _CR, _TAB, _SPACE, _BACKSLASH = b"\n\r\t \\"
_UNFINISHED, _BAD_QUOTE = -1, -2
_ONES = uint64(0x0101010101010101)
TILE_ROWS = 64  # So many rows stay in the cache while each column is copied out of them.

_MAX_ROWS = 1 << 16


@inline
def _is_escape(data: Bytes, at: int, quote: int, escapes: bool) -> bool:
    """Whether a byte inside quotes is an escape, which makes the next byte plain text."""
    byte, following = data[at], data[at + 1] if at + 1 < len(data) else 0
    if escapes and byte == _BACKSLASH:
        return (following == quote) | (following == byte)
    return byte == quote and following == quote


@inline
def _quoted_stop(data: Bytes, at: int, quote: int, escapes: bool) -> int:
    """The end of the quoted field that opens at `at`, or -1 if it never closes."""
    at += 1
    while at < len(data):
        if data[uint64(at)] == quote or data[uint64(at)] == _BACKSLASH:
            if _is_escape(data, at, quote, escapes):
                at += 1
            elif data[at] == quote:
                return at + 1
        at += 1
    return -1


@inline
def _scan_row(
    data: Bytes, at: int, marks: Ints, spans: OutInts, first: int
) -> tuple[int, int, int, bool]:
    """Note the spans of a row's fields.

    Returns the row's end, its number of fields, the number of fields up to the last that has a
    value, and whether any field is quoted.
    """
    delimiter, quote, escapes, padding = marks[0], marks[1], marks[2] > 0, marks[3]
    fields, filled, has_quotes = 0, 0, False
    while True:
        while at < len(data) and data[uint64(at)] == _SPACE != delimiter:
            at += 1
        start = closed = at
        if at < len(data) and data[uint64(at)] == quote:
            at = closed = _quoted_stop(data, at, quote, escapes)
            has_quotes = True
            if at < 0:
                return len(data), _UNFINISHED, 0, True
        while at < len(data):
            byte = data[uint64(at)]
            if byte == delimiter or (byte <= _CR and (byte == _LF) | (byte == _CR)):
                break
            at += 1
        stop, is_last = at, at == len(data) or data[uint64(at)] != delimiter
        while stop > closed:
            byte = data[uint64(stop - 1)]
            if not (byte == _SPACE or (is_last and (byte == _TAB) | (byte == padding))):
                break
            stop -= 1
        if start < closed < stop:
            return at, _BAD_QUOTE, 0, True
        spans[uint64(first + fields)] = start << 32 | stop
        fields += 1
        if stop - start > (2 if closed > start else 0):
            filled = fields
        if is_last:
            return at, fields, filled, has_quotes
        at += 1


@inline
def _ends_line(data: Bytes, at: int) -> bool:
    return data[at] == _LF or (data[at] == _CR and (at + 1 == len(data) or data[at + 1] != _LF))


@inline
def _has_byte(word: uint64, byte: int) -> bool:
    """Whether any of a word's eight bytes is this one."""
    word ^= _ONES * uint64(byte)
    return (word - _ONES) & ~word & (_ONES << uint64(7)) != 0


@inline
def _plain_row_stop(data: Bytes, at: int, marks: Ints, refused: int) -> int:
    """The end of a row that starts with a value and has no quote or `refused` byte, or else -1."""
    delimiter, quote, padding = marks[0], marks[1], marks[3]
    if data[at] <= _SPACE or data[at] == delimiter or data[at] == padding:
        return -1
    while at + 8 <= len(data):
        word = load64(data, at)
        has_mark = _has_byte(word, quote & 0xFF) | _has_byte(word, refused)
        if _has_byte(word, _LF) | _has_byte(word, _CR) | has_mark:
            break
        at += 8
    while at < len(data) and data[at] != _LF and data[at] != _CR:
        if data[at] == quote or data[at] == refused:
            return -1
        at += 1
    return at


@inline
def _split_plain_row(
    data: Bytes, at: int, stop: int, delimiter: int, spans: OutInts, first: int
) -> tuple[int, int]:
    """`_scan_row` for a row without quotes, spaces or padding. Returns its two counts of fields."""
    last = first
    for place in range(at, stop):  # No branch here, since field ends cannot be predicted.
        spans[uint64(last)] = place
        last += data[uint64(place)] == delimiter
    spans[uint64(last)], filled = stop, 0
    for field in range(first, last + 1):
        end = spans[uint64(field)]
        spans[uint64(field)] = at << 32 | end
        filled = field + 1 - first if at < end else filled
        at = end + 1
    return last + 1 - first, filled


@kernel
def scan(
    data: Bytes,
    at: int,
    line: int,
    is_last: bool,
    needs_fields: bool,
    marks: Ints,
    spans: OutInts,
    rows: OutIntRows,
) -> tuple[int, int, int]:
    """Describe the whole rows that are not blank. Returns their count, their end and its line.

    Without `needs_fields`, only a row's place is right, which is many times faster to find.
    """
    count = first = 0
    while at < len(data) and count < rows.shape[1]:
        stop = _plain_row_stop(data, at, marks, _SPACE if needs_fields else _LF)
        fields, filled, has_quotes = 0, 1, False
        end = data[stop - 1] if stop >= 0 else 0
        is_padded = end != marks[0] and (end == _TAB) | (end == marks[3])
        if stop < 0 or (needs_fields and is_padded):
            stop, fields, filled, has_quotes = _scan_row(data, at, marks, spans, first)
        elif needs_fields:
            fields, filled = _split_plain_row(data, at, stop, marks[0], spans, first)
        if fields == _UNFINISHED and not is_last and stop - at <= MAX_LINE_BYTES:
            break
        if fields < 0:  # Give up only the first line, so that a stray quote costs one row.
            stop = at
        while stop < len(data) and not _ends_line(data, stop):
            stop += 1
        if not is_last and (stop == len(data) or (stop + 1 == len(data) and data[stop] == _CR)):
            break
        stop = min(stop + 1, len(data))
        if filled or fields < 0 or (fields == marks[4] and (fields > 1 or has_quotes)):
            for place, value in enumerate((at, stop, line, fields, filled, first)):
                rows[place, count] = value
            count, first = count + 1, first + max(fields, 0)
        if has_quotes:
            for inside in range(at, stop - 2):
                line += data[inside] <= _CR and _ends_line(data, inside)
        at, line = stop, line + 1
    return count, at, line


@inline
def _is_word(text: OutBytes, start: int, stop: int, bounds: Ints, words: Bytes) -> bool:
    for word in range(len(bounds) - 1):
        if bounds[word + 1] - bounds[word] == stop - start:
            at = 0
            while start + at < stop and text[start + at] == words[bounds[word] + at]:
                at += 1
            if start + at == stop:
                return True
    return False


@inline
def _append_unquoted(
    text: OutBytes, size: int, data: Bytes, at: int, stop: int, marks: Ints
) -> int:
    """Copy the inside of a quoted field, and return its end in `text`."""
    at += 1
    while at < stop - 1:
        at += _is_escape(data, at, marks[1], marks[2] > 0)
        text[uint64(size)] = data[uint64(at)]
        at, size = at + 1, size + 1
    return size


@kernel
def _measure(spans: Ints, firsts: Ints, places: Ints, sizes: OutInts) -> None:
    """Add the sizes of the rows' spans at each place."""
    for first in firsts:
        for column in range(len(places)):
            span = spans[uint64(first + places[column])]
            sizes[column] += (span & 0xFFFFFFFF) - (span >> 32)


@kernel
def gather(
    data: Bytes,
    spans: Ints,
    firsts: Ints,
    places: Ints,
    marks: Ints,
    missing_bounds: Ints,
    missing: Bytes,
    keeps_quoted: Flags,
    bounds: Ints,
    offsets: OutIntRows,
    texts: OutBytes,
) -> None:
    """Copy the fields at each place, unquoted, into a column's own `bounds` of `texts`.

    A word for "missing" becomes an empty field, unless it is in quotes and the column
    `keeps_quoted`.
    """
    quote, initials = marks[1], 0  # The bits of the missing words' first bytes, modulo 64.
    for start in missing_bounds[:-1]:
        initials |= 1 << (missing[start] & 63)
    for top in range(0, len(firsts), TILE_ROWS):
        for column in range(len(places)):
            text, ends = texts[bounds[column] : bounds[column + 1]], offsets[column, 1:]
            size, place = offsets[column, top], places[column]
            for row in range(top, min(top + TILE_ROWS, len(firsts))):
                span = spans[uint64(firsts[uint64(row)] + place)]
                at, stop, start = span >> 32, span & 0xFFFFFFFF, size
                is_quoted = at < stop and data[uint64(at)] == quote
                if is_quoted:
                    size = _append_unquoted(text, size, data, at, stop, marks)
                else:
                    size = append_string(text, size, data, at, stop)
                may_be_word = size > start and initials >> (text[uint64(start)] & 63) & 1
                if may_be_word and not (is_quoted and keeps_quoted[column]):
                    size = start if _is_word(text, start, size, missing_bounds, missing) else size
                ends[uint64(row)] = size


@dataclass(frozen=True)
class Syntax:
    delimiter: str
    quote: str  # Empty where quotes are ordinary text.
    backslash_escapes: bool
    padding: str = "\t"  # Dropped from the end of a row, as tabs and spaces are.
    empty_width: int = 0  # A row of so many empty fields is kept, and not taken for a blank line.

    @property
    def marks(self) -> Ints:
        """The syntax as the array that the kernels take."""
        quote = ord(self.quote) if self.quote else -1
        marks = ord(self.delimiter), quote, self.backslash_escapes, ord(self.padding)
        return np.array([*marks, self.empty_width])


@dataclass(frozen=True, eq=False)
class CsvRows:
    """Consecutive rows that are not blank."""

    data: Bytes
    data_offset: int
    first_record: int
    progress: int  # As `Chunk.progress`.
    _marks: Ints
    spans: Ints
    _table: np.ndarray

    def __len__(self) -> int:
        return self._table.shape[1]

    @property
    def offsets(self) -> Ints:
        return self._table[START] + self.data_offset

    @property
    def stops(self) -> Ints:
        return self._table[STOP] + self.data_offset

    @property
    def lines(self) -> Ints:
        """Where each row starts, counted from 1 as editors do."""
        return self._table[LINE] + 1

    @property
    def fields(self) -> Ints:
        """Each row's number of fields; negative where its quotes are wrong."""
        return self._table[FIELDS]

    @property
    def filled(self) -> Ints:
        """Each row's number of fields, up to the last one that has a value."""
        return self._table[FILLED]

    @property
    def first_spans(self) -> Ints:
        """The place in `spans` of each row's first field."""
        return self._table[FIRST_SPAN]

    def fit(self, width: int) -> Flags:
        """Which rows can be cut into `width` fields."""
        return (self.fields >= width) & (self.filled <= width)

    def equal_to(self, line: bytes) -> Ints:
        """The rows that are written just so."""
        starts = self._table[START]
        rows = np.flatnonzero(self._table[STOP] - starts == len(line))
        for place, byte in enumerate(line):
            if not len(rows := rows[self.data[starts[rows] + place] == byte]):
                break
        return rows

    def end_in_tabs(self, rows: Ints, place: int) -> Flags:
        """Which of these rows have tabs after their last field, if that is at `place`."""
        ends = self.spans[self.first_spans[rows] + place] & 0xFFFFFFFF
        tabs = np.flatnonzero(self.data == _TAB)
        has_tabs = tabs.searchsorted(self._table[STOP, rows]) > tabs.searchsorted(ends)
        return has_tabs & (self.fields[rows] == place + 1)

    def bad(self, path: str, row: int, cause: str, detail: str) -> BadRecord:
        start, stop = self._table[:2, row].tolist()
        place = path, self.first_record + row, self.data_offset + start
        detail = f"on line {self.lines[row]}, {detail}"
        content = self.data[start:stop].tobytes()
        return BadRecord(*place, cause, detail, content, lost_bytes=zeroed_bytes(content))

    def texts(self) -> tuple[pa.Array, Faults]:
        """Each row as it is written, and the faults of those that cannot be cut into fields."""
        texts, faults = as_strings(self.data, np.r_[self._table[START], self._table[STOP, -1]])
        return texts, faults | self._quote_faults()

    def _quote_faults(self) -> Faults:
        detail = "a quote does not close at a field's end; if quotes are plain text here, set "
        fault = "malformed record", f'{detail}source.csv.quote to ""'
        return dict.fromkeys(np.flatnonzero(self.fields < 0).tolist(), fault)

    def faults(self, width: int) -> Faults:
        """The faults of the rows that cannot be cut into `width` fields."""
        is_ascii = self.data.max() < 0x80  # Much quicker to tell than that each row is UTF-8.
        faults = self._quote_faults() if is_ascii else self.texts()[1]
        wrong = (self.fields >= 0) & ~self.fit(width)
        for row in np.flatnonzero(wrong).tolist():
            detail = f"there are {self.fields[row]} fields, but the header has {width}"
            faults[row] = "wrong length", detail
        return faults

    def columns(
        self, rows: Ints, places: Iterable[int], missing: Sequence[str], texts: Container[int] = ()
    ) -> Iterator[pa.Array]:
        """The fields at each place, of rows without faults.

        Empty and `missing` ones are null, but for the words in quotes at the places `texts`.
        """
        wanted = np.fromiter(places, np.int64)
        fields, sizes = (self.spans, self.first_spans[rows], wanted), np.zeros_like(wanted)
        _measure(*fields, sizes)
        words = Texts.from_list([word.encode() for word in missing if word]).buffers()
        keeps_quoted = np.array([place in texts for place in wanted.tolist()], bool)
        bounds, by_column = offsets_of(sizes), np.zeros((len(wanted), len(rows) + 1), np.int64)
        content = np.empty(bounds[-1], np.uint8)
        gather(self.data, *fields, self._marks, *words, keeps_quoted, bounds, by_column, content)
        for start, offsets in zip(bounds, by_column, strict=False):
            text = content[start : start + offsets[-1]]
            valid = np.packbits(offsets[1:] > offsets[:-1], bitorder="little")
            buffers = [pa.py_buffer(part) for part in (valid, offsets, text)]
            yield pa.Array.from_buffers(pa.large_string(), len(rows), buffers)


def first_rows(sample: bytes, is_whole: bool, syntax: Syntax, most: int) -> CsvRows:
    """The whole rows at the start of a file."""
    data, table = np.frombuffer(sample, np.uint8), np.empty((6, most), np.int64)
    spans = np.empty(len(data) + 1, np.int64)
    count, _, _ = scan(data, 0, 0, is_whole, True, syntax.marks, spans, table)
    return CsvRows(data, 0, 0, 0, syntax.marks, spans, table[:, :count])


def read_rows(
    window: ByteWindow,
    path: str,
    syntax: Syntax,
    reject: Reject,
    *,
    first_line: int = 1,
    first_record: int = 0,
    block_bytes: int = 4 << 20,
    needs_fields: bool = True,
) -> Iterator[CsvRows]:
    """Blocks of rows. They share one buffer of spans, so each is good only until the next."""
    marks, line, spans = syntax.marks, first_line - 1, np.empty(0, np.int64)
    for is_last in blocks_of(window, path, block_bytes):
        count = _MAX_ROWS
        while count == _MAX_ROWS:
            data, table = window.data, np.empty((6, _MAX_ROWS), np.int64)
            if len(spans) <= len(data):  # Room for a field in each byte. Little of it is touched.
                spans = np.empty(len(data) + _MAX_ROWS, np.int64)
            count, window.at, line = scan(
                data, window.at, line, is_last, needs_fields, marks, spans, table
            )
            if count:
                place = window.offset, first_record, window.progress
                yield CsvRows(data, *place, marks, spans, table[:, :count])
                first_record += count
    reject_damage(window, path, first_record, reject)
