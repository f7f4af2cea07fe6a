"""Stray quotes, which would join the rows between them into one field.

A field of several lines is doubted if its lines would also be rows of the table.
"""

from dataclasses import replace

import numpy as np

from shardmill.core.errors import DataError
from shardmill.core.kernels.compiler import Bytes, Flags, Ints, OutBytes, OutInts, inline, kernel
from shardmill.core.kernels.memory import copy_bytes
from shardmill.io.formats.csv.rows import CsvRows, Syntax, first_rows

_LF, _CR, _TAB, _SPACE, _STAND_IN = b"\n\r\t _"


@inline
def _has_line_end(data: Bytes, at: int, stop: int) -> bool:
    while at < stop and data[at] != _LF and data[at] != _CR:
        at += 1
    return at < stop


@kernel
def _copy_unquoted(
    data: Bytes,
    spans: Ints,
    starts: Ints,
    stops: Ints,
    firsts: Ints,
    counts: Ints,
    marks: Ints,
    copy: OutBytes,
    ends: OutInts,
) -> None:
    """Copy the rows that have a field of several lines, with its quotes made plain text.

    Prose is left out: there a space follows the delimiters inside that field, and none outside.
    """
    delimiter, quote, size = marks[0], marks[1], 0
    for row in range(len(starts)):
        start, has_lines = starts[row], False
        may_be_prose, has_spaces = delimiter != _TAB, False
        copy_bytes(copy, size, data, start, stops[row] - start)
        for span in spans[firsts[row] : firsts[row] + counts[row]]:
            at, stop = span >> 32, span & 0xFFFFFFFF
            may_be_prose &= at == start or data[at - 1] != _SPACE
            if not _has_line_end(data, at, stop):
                continue
            has_lines = True
            for place in range(at, stop):
                if data[place] == quote:
                    copy[size + place - start] = _STAND_IN
                elif data[place] == delimiter:
                    has_spaces |= data[place + 1] == _SPACE
                    may_be_prose &= data[place + 1] <= _SPACE
        if has_lines and not (may_be_prose and has_spaces):
            size += stops[row] - start
        ends[row] = size


def inner_lines(rows: CsvRows, syntax: Syntax) -> tuple[CsvRows, Ints] | None:
    """The lines of the rows that have several, each read as a row, and the row that each is of."""
    is_long = np.diff(rows.lines, append=rows.lines[-1] + 2) > 1
    chosen = np.flatnonzero(is_long & (rows.fields > 0))
    starts, stops = (edges[chosen] - rows.data_offset for edges in (rows.offsets, rows.stops))
    copy, ends = np.empty((stops - starts).sum(), np.uint8), np.empty(len(chosen), np.int64)
    places = starts, stops, rows.first_spans[chosen], rows.fields[chosen]
    _copy_unquoted(rows.data, rows.spans, *places, syntax.marks, copy, ends)
    if not ends.any():
        return None
    lines = _all_rows(copy[: ends[-1]], syntax)
    return lines, chosen[np.searchsorted(ends, lines.offsets, side="right")]


def needs_quotes(rows: CsvRows, syntax: Syntax, width: int) -> bool:
    """Whether one of these rows proves that the file quotes: read otherwise, it gives no rows."""
    data = rows.data[rows.offsets[0] - rows.data_offset : rows.stops[-1] - rows.data_offset]
    if not syntax.quote or ord(syntax.quote) not in data:
        return False
    lines = _all_rows(data, replace(syntax, quote=""))
    owners = np.searchsorted(rows.stops - rows.offsets[0], lines.offsets, side="right")
    counts, fitting = (
        np.bincount(owners, weights, len(rows)) for weights in (None, lines.fit(width))
    )
    return bool((rows.fit(width) & (fitting < np.minimum(counts, 2))).any())


def check_not_merged(
    rows: CsvRows, path: str, owners: Ints, is_row: Flags, *, least: int = 2, every: bool = False
) -> None:
    """Refuse a row if `least` of its `inner_lines` are rows, and with `every` if no other is."""
    counts, fitting = np.bincount(owners), np.bincount(owners, is_row)
    is_merged = (fitting >= least) & ((fitting == counts) | (not every))
    if is_merged.any():
        raise DataError(
            f"{path}: a quote on line {rows.lines[is_merged.argmax()]} closes on a later line, "
            "but those lines could also be rows of their own; if quotes are plain text "
            """here, set source.csv.quote to "", and if those lines are one field, to '"'"""
        )


def _all_rows(data: Bytes, syntax: Syntax) -> CsvRows:
    return first_rows(data.tobytes(), True, syntax, int(np.count_nonzero(data <= _CR)) + 1)
