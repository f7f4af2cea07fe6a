"""The kernel that finds a CSV's rows, and copies them in the standard syntax."""

from shardmill.core.kernels.compiler import Bytes, Ints, OutBytes, OutIntRows, inline, kernel
from shardmill.io.formats.text.text_files import MAX_LINE_BYTES

START, STOP, LINE, FIELDS, FILLED, TIDY_STOP = range(6)  # What is told of each row.

_LF, _CR, _SPACE, _BACKSLASH = b"\n\r \\"
_UNFINISHED, _BAD_QUOTE = -1, -2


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
def scan(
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
