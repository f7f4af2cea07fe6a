"""The kernels that find a CSV's rows and fields, and gather the fields of one column.

A field's *span* is its start and its stop in one integer. It includes the field's quotes, and not
the spaces around it.
"""

from numpy import uint64

from shardmill.core.kernels.compiler import (
    Bytes,
    Ints,
    OutBytes,
    OutIntRows,
    OutInts,
    inline,
    kernel,
)
from shardmill.core.kernels.memory import prefetch
from shardmill.core.kernels.spans import append_string
from shardmill.io.formats.text.text_files import MAX_LINE_BYTES

START, STOP, LINE, FIELDS, FILLED, FIRST_SPAN = range(6)  # What is told of each row.

_LF, _CR, _SPACE, _BACKSLASH = b"\n\r \\"
_UNFINISHED, _BAD_QUOTE = -1, -2
_AHEAD = 16  # Rows. A column's fields lie far apart, and are fetched while earlier ones are copied.


@inline
def _is_escape(data: Bytes, at: int, quote: int, escapes: bool) -> bool:
    """Whether this byte, inside quotes, only says that the next one is plain text."""
    byte, following = data[at], data[at + 1] if at + 1 < len(data) else 0
    if escapes and byte == _BACKSLASH:
        return (following == quote) | (following == byte)
    return byte == quote and following == quote


@inline
def _quoted_stop(data: Bytes, at: int, quote: int, escapes: bool) -> int:
    """Where the field that opens here has been closed, or -1 if it never is."""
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

    Returns where it ends, its number of fields, that up to the last one with a value, and whether
    any is quoted.
    """
    delimiter, quote, escapes = marks[0], marks[1], marks[2] > 0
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
        stop = at
        while stop > closed and data[uint64(stop - 1)] == _SPACE:
            stop -= 1
        if start < closed < stop:
            return at, _BAD_QUOTE, 0, True
        spans[uint64(first + fields)] = start << 32 | stop
        fields += 1
        if stop - start > (2 if closed > start else 0):
            filled = fields
        if at == len(data) or data[uint64(at)] != delimiter:
            return at, fields, filled, has_quotes
        at += 1


@inline
def _ends_line(data: Bytes, at: int) -> bool:
    return data[at] == _LF or (data[at] == _CR and (at + 1 == len(data) or data[at + 1] != _LF))


@kernel
def scan(
    data: Bytes, at: int, line: int, is_last: bool, marks: Ints, spans: OutInts, rows: OutIntRows
) -> tuple[int, int, int]:
    """Describe the whole rows that are not blank. Returns their count, their end and its line."""
    count = first = 0
    while at < len(data) and count < rows.shape[1]:
        stop, fields, filled, has_quotes = _scan_row(data, at, marks, spans, first)
        if fields == _UNFINISHED and not is_last and stop - at <= MAX_LINE_BYTES:
            break
        if fields < 0:  # Give up only the first line, so that a stray quote costs one row.
            stop = at
        while stop < len(data) and not _ends_line(data, stop):
            stop += 1
        if not is_last and (stop == len(data) or (stop + 1 == len(data) and data[stop] == _CR)):
            break
        stop = min(stop + 1, len(data))
        if filled or fields < 0:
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


@kernel
def gather(
    data: Bytes,
    spans: Ints,
    firsts: Ints,
    marks: Ints,
    missing_bounds: Ints,
    missing: Bytes,
    offsets: OutInts,
    text: OutBytes,
) -> None:
    """Copy each row's span at `firsts`, unquoted. A word for "missing" becomes an empty field."""
    quote, escapes = marks[1], marks[2] > 0
    initials = size = offsets[0] = 0  # The bits of the missing words' first bytes, modulo 64.
    for start in missing_bounds[:-1]:
        initials |= 1 << (missing[start] & 63)
    for row in range(len(firsts)):
        if row + 2 * _AHEAD < len(firsts):
            prefetch(spans, firsts[uint64(row + 2 * _AHEAD)])
            prefetch(data, spans[uint64(firsts[uint64(row + _AHEAD)])] >> 32)
        span = spans[uint64(firsts[row])]
        at, stop, start = span >> 32, span & 0xFFFFFFFF, size
        if at < stop and data[uint64(at)] == quote:
            at += 1
            while at < stop - 1:
                at += _is_escape(data, at, quote, escapes)
                text[uint64(size)] = data[uint64(at)]
                at, size = at + 1, size + 1
        else:
            size = append_string(text, size, data, at, stop)
        may_be_word = size > start and initials >> (text[uint64(start)] & 63) & 1
        if may_be_word and _is_word(text, start, size, missing_bounds, missing):
            size = start
        offsets[row + 1] = size
