"""Columns of plain integers, parsed where they lie. Most numeric columns are such."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
from numpy import uint64

from shardmill.core.columns import Column
from shardmill.core.kernels.compiler import Bytes, Ints, OutBytes, OutIntRows, inline, kernel
from shardmill.io.formats.csv.rows import TILE_ROWS, CsvRows

_MINUS, _ZERO = b"-0"
_MAX_DIGITS = 15  # A longer number may be an id, which is for `parse_column` to judge.


@inline
def _parse(data: Bytes, at: int, stop: int) -> tuple[int, bool]:
    """A field's value, and whether the field is a plain integer."""
    is_negative = data[uint64(at)] == _MINUS
    at += is_negative
    if not 0 < stop - at <= _MAX_DIGITS or (data[uint64(at)] == _ZERO) & (stop - at > 1):
        return 0, False
    value = 0
    for place in range(at, stop):
        digit = data[uint64(place)] - _ZERO
        if not 0 <= digit <= 9:
            return 0, False
        value = 10 * value + digit
    return -value if is_negative else value, True


@kernel
def _parse_columns(
    data: Bytes,
    spans: Ints,
    firsts: Ints,
    places: Ints,
    values: OutIntRows,
    valid: OutBytes,
    is_plain: OutBytes,
) -> None:
    for top in range(0, len(firsts), TILE_ROWS):
        for column in range(len(places)):
            if not is_plain[column]:
                continue
            for row in range(top, min(top + TILE_ROWS, len(firsts))):
                span = spans[uint64(firsts[uint64(row)] + places[column])]
                at, stop = span >> 32, span & 0xFFFFFFFF
                value, is_integer = _parse(data, at, stop) if at < stop else (0, True)
                values[column, uint64(row)] = value
                valid[uint64(column * len(firsts) + row)] = at < stop
                if not is_integer:
                    is_plain[column] = False
                    break


def plain_integers(
    rows: CsvRows, sound: Ints, places: dict[str, int], missing: Sequence[str]
) -> Iterator[tuple[str, Column]]:
    """Those of the columns whose fields are all empty or like `-12`, in the `sound` rows."""
    if any(re.fullmatch(r"-?\d+", word) for word in missing):
        return
    wanted, shape = np.fromiter(places.values(), np.int64), (len(places), len(sound))
    values, valid = np.empty(shape, np.int64), np.empty(shape, bool)
    is_plain = np.ones(len(places), np.uint8)
    fields = rows.data, rows.spans, rows.first_spans[sound], wanted
    _parse_columns(*fields, values, valid.view(np.uint8).ravel(), is_plain)
    for at, name in enumerate(places):
        if is_plain[at]:
            yield name, Column("int64", values[at], None if valid[at].all() else valid[at])
