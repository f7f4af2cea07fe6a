"""Numbers, booleans and timestamps that were saved as text."""

import sys
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.core.columns import Column, Texts, string_buffers
from shardmill.core.kernels.compiler import Bytes, Ints, OutBytes, kernel
from shardmill.core.schema import FLOATS, ColumnType
from shardmill.core.times import read_formatted, read_times
from shardmill.io.formats.bad_records import Faults, misfit
from shardmill.io.formats.text.text_files import matches
from shardmill.spec.source import SourceSpec

# Types that only a sample has. `unify` turns both into text, unless another file knows better.
EMPTY = ColumnType("empty")
NUMERALS = ColumnType("numerals")  # Text, such as 00123, that other files may hold as numbers.

TEXT, TIMESTAMP = ColumnType("bytes"), ColumnType("timestamp")

SIGN = "[-+\N{MINUS SIGN}]?"
NUMBER = rf"{SIGN}((\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|(?i:inf|infinity))"
GROUPED_BY_POINT = r"[-+]?[1-9]\d?\d?\.\d{3}"
MARKER = r"[?.-]+|#[A-Z/0]+[!?]"  # Stands for a missing value in a column of any type.

_SPACE, _COMMA, _MINUS, _ZERO, _NINE, _X = b" ,-09x"

# The option of a CSV that would read a field, by the field's pattern.
_MISSING_HINT = {rf"^(\pL+|{MARKER})$": "; if it means no value, list it under source.csv.missing"}
_TIME_HINTS = _MISSING_HINT | {
    r"^\d\d?[./-]\d\d?[./-]\d{4}": (
        "; for dates like 01/02/2024, set source.csv.day_first to true or false"
    )
}
_NUMBER_HINTS = _MISSING_HINT | {
    r"^[-+]?\d[\d.,\pZ']*[,\pZ'.]\d{3}|\d,\d": (
        '; for a decimal comma or grouped digits, set source.csv.decimal to "," or "."'
    )
}


@dataclass(frozen=True)
class Notation:
    """How a file writes numbers and dates."""

    decimal: str = "."
    grouped: bool = False  # Whether the other marks are known to group thousands.
    day_first: bool | None = None
    doubts_points: bool = False  # Whether 1.234 could also be a thousand and more.


def parse_column(
    name: str, strings: pa.Array, kind: ColumnType, notation: Notation, spec: SourceSpec
) -> tuple[Column, Faults]:
    """A CSV's fields as a scalar column of `kind`, and the rows that are not."""
    if kind == TEXT:
        # A missing field is empty already, which spares `Column.from_arrow`'s copy.
        offsets, text = string_buffers(strings)
        valid = offsets[1:] > offsets[:-1] if strings.null_count else None
        return Column("bytes", Texts.from_buffers(offsets, text), valid), {}
    if kind == TIMESTAMP:
        return parse_times(name, strings, spec, notation.day_first, _TIME_HINTS)
    values = _numbers(strings, kind, notation)
    if kind.dtype in FLOATS and (is_huge := overflows(strings, values)).any():
        values = pc.if_else(is_huge, None, values)
    if not spec.declares(name):  # 007 and 7 may be two ids, and so may long ones that round alike.
        is_id = _ids(strings, kind)
        values = pc.if_else(is_id, None, values) if is_id.any() else values
    return Column.from_arrow(values), _faults(strings, values, _misfit(name, kind), _NUMBER_HINTS)


def parse_times(
    name: str,
    strings: pa.Array,
    spec: SourceSpec,
    day_first: bool | None = None,
    hints: dict[str, str] | None = None,
) -> tuple[Column, Faults]:
    """Text as timestamps, by the column's `time_format` if it has one, and the rows that fail."""
    if time_format := spec.time_format.get(name):
        values = read_formatted(strings, time_format)
        detail = f"is not a time of the years 1678 to 2261 in its source.time_format, {time_format}"
        faults = _faults(strings, values, lambda text: f"{name!r} holds {text}, which {detail}", {})
    else:
        values = read_times(strings, day_first)
        hints = {r"\d": "; or give its format under source.time_format"} | (hints or {})
        faults = _faults(strings, values, _misfit(name, TIMESTAMP), hints)
    return Column.from_arrow(values), faults


def overflows(strings: pa.Array, floats: pa.Array) -> np.ndarray:
    """Which strings gave an infinity without spelling one, as the code 7E410 does."""
    found = np.isinf(floats.to_numpy(zero_copy_only=False))
    if found.any():
        found[found] = matches(strings.filter(found), r"\d")
    return found


def _ids(strings: pa.Array, kind: ColumnType) -> np.ndarray:
    """Which strings have a leading zero, or more digits than a float of this kind holds."""
    found = np.empty(len(strings), bool)
    longest = 15 if kind.dtype in FLOATS else sys.maxsize
    _find_ids(*string_buffers(strings), longest, found.view(np.uint8))
    return found


@kernel
def _find_ids(offsets: Ints, text: Bytes, longest: int, found: OutBytes) -> None:
    for row in range(len(found)):
        at, stop = offsets[row], offsets[row + 1]
        while at < stop and text[at] <= _MINUS and text[at] != _COMMA:  # Spaces and signs.
            at += 1
        while at < stop and text[stop - 1] <= _SPACE:
            stop -= 1
        is_id = stop - at > 1 and text[at] == _ZERO
        is_id = is_id and (_ZERO <= text[at + 1] <= _NINE or text[at + 1] | 0x20 == _X)
        if not is_id and stop - at > longest:
            while at < stop and _ZERO <= text[at] <= _NINE:
                at += 1
            is_id = at == stop
        found[row] = is_id


def _misfit(name: str, kind: ColumnType) -> Callable[[str], str]:
    return lambda text: misfit(name, kind, f"holds {text}")


def _faults(
    strings: pa.Array, values: pa.Array, describe: Callable[[str], str], hints: dict[str, str]
) -> Faults:
    """The rows whose text gave no value, each with the last hint whose pattern it matches."""
    if values.null_count == strings.null_count:
        return {}
    rows = np.flatnonzero(np.asarray(pc.and_(values.is_null(), strings.is_valid())))
    failed, endings = strings.take(rows), np.full(len(rows), "", object)
    for pattern, hint in hints.items():
        endings[matches(failed, pattern)] = hint
    return {
        row: ("wrong type", describe(repr(text[:80])) + ending)
        for row, text, ending in zip(rows.tolist(), failed.to_pylist(), endings, strict=True)
    }


def _numbers(strings: pa.Array, kind: ColumnType, notation: Notation) -> pa.Array:
    if notation.doubts_points:
        strings = pc.if_else(matches(strings, rf"^\s*{GROUPED_BY_POINT}\s*$"), None, strings)
    if notation.decimal == ".":
        try:
            return strings.cast(kind.arrow)
        except pa.ArrowInvalid:
            pass
    strings = pc.replace_substring(pc.utf8_trim_whitespace(strings), "\N{MINUS SIGN}", "-")
    if notation.grouped:
        mark = r"[.\pZ']" if notation.decimal == "," else r"[,\pZ']"
        grouped = matches(strings, rf"^[-+]?[1-9]\d?\d?({mark}\d{{3}})+([{notation.decimal}]\d+)?$")
        strings = pc.if_else(grouped, pc.replace_substring_regex(strings, mark, ""), strings)
    if notation.decimal == ",":
        strings = pc.if_else(matches(strings, r"\."), None, pc.replace_substring(strings, ",", "."))
    if kind.dtype not in FLOATS:
        strings = pc.replace_substring_regex(strings, r"^\+?(-?\d+)(\.0*)?$", r"\1")
    return cast_or_null(strings, kind.arrow)


def cast_or_null(strings: pa.Array, target: pa.DataType) -> pa.Array:
    """The strings as `target`, or null. Arrow casts all or none, so halve what fails."""

    def halving(values: pa.Array) -> list[pa.Array]:
        try:
            return [values.cast(target)]
        except pa.ArrowInvalid:
            if len(values) == 1:
                return [pa.nulls(1, target)]
        return halving(values[: len(values) // 2]) + halving(values[len(values) // 2 :])

    try:
        return strings.cast(target)
    except pa.ArrowInvalid:
        distinct = strings.dictionary_encode()
        return pa.concat_arrays(halving(distinct.dictionary)).take(distinct.indices)
