"""Numbers, booleans and timestamps that were saved as text: their type, and their values."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.core.columns import Column
from shardmill.core.schema import FLOATS, ColumnType
from shardmill.io.formats.bad_records import Faults, misfit
from shardmill.io.formats.text.text_files import matches

# Types that only a sample has. `unify` turns both into text, unless another file knows better.
EMPTY = ColumnType("empty")
NUMERALS = ColumnType("numerals")  # Text, such as 00123, that other files may hold as numbers.

_SIGN = "[-+\N{MINUS SIGN}]?"
_TIME = r"( \d\d?:\d\d(:\d\d)?)?"
_ZONE = r"(Z|[-+]\d\d(:?\d\d)?)"
ISO_DATE = rf"\d{{4}}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d{{1,9}})?)?{_ZONE}?)?"
_LOCAL_DATE = rf"(\d\d?[./-]\d\d?[./-](19|20)\d\d|\d{{4}}/\d\d?/\d\d?){_TIME}"
NUMBER = rf"{_SIGN}((\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|(?i:inf|infinity))"

# What a value looks like, by the first pattern that it matches.
_LOOKS = {
    "integer": rf"{_SIGN}(0|[1-9]\d{{0,14}})",
    "id": rf"{_SIGN}(0\d+(\.\d*)?|\d{{20,}})",
    "long": rf"{_SIGN}\d+",  # A float would round it.
    "float": rf"{NUMBER}|{_SIGN}(\d+,\d+|\d{{1,3}}([.,\pZ']\d{{3}})+[.,]\d+|\d{{1,3}}(,\d{{3}})+)",
    "bool": "(?i:true|false)",
    "timestamp": f"{ISO_DATE}|{_LOCAL_DATE}",
    "marker": r"[?.-]+|#[A-Z/0]+[!?]",  # Stands for a missing value in a column of any type.
}


@dataclass(frozen=True)
class Notation:
    """How a file writes numbers and dates."""

    decimal: str = "."
    grouped: bool = False  # Whether the other marks are known to group thousands.
    day_first: bool | None = None


def count_looks(strings: pa.Array) -> Counter[str]:
    counted = pc.value_counts(strings.drop_null())
    values, counts = counted.field("values"), np.asarray(counted.field("counts"))
    looks = Counter[str]()
    for look, pattern in _LOOKS.items():
        found = matches(values, rf"^\s*({pattern})\s*$")
        if look == "long" and _cast(values.filter(found), pa.int64()).null_count:
            look = "id"
        looks[look] += int(counts[found].sum())
        values, counts = values.filter(~found), counts[~found]
        if not len(values):
            break
    looks["text"] = int(counts.sum())
    return looks


def infer_type(looks: Counter[str]) -> ColumnType:
    """A few stray values do not make a column text: they are reported when it is read."""
    total = looks.total() - looks["marker"]
    numbers = looks["integer"] + looks["long"] + looks["float"]
    if not total:
        return EMPTY
    candidates = [("bool", looks["bool"]), ("timestamp", looks["timestamp"])]
    if not looks["id"] and not (looks["long"] and looks["float"]):
        candidates.append(("float64" if looks["float"] else "int64", numbers))
    for dtype, count in candidates:
        if total - count <= max(1, total // 100) and 2 * count > total:
            return ColumnType(dtype)
    return NUMERALS if numbers or looks["id"] else ColumnType("bytes")


def parse_column(
    name: str, strings: pa.Array, kind: ColumnType, notation: Notation | None, *, declared: bool
) -> tuple[Column, Faults]:
    """The strings as a scalar column of `kind`, and the rows that are not.

    Only a CSV has a `notation`, and the options that the hints name.
    """
    if kind.dtype == "bytes":
        return Column.from_arrow(strings), {}
    if kind.dtype == "timestamp":
        values = _timestamps(strings, notation or Notation())
    else:
        values = _numbers(strings, kind, notation or Notation())
        if not declared:  # 007 and 7 may be two ids, and so may two long ones that round alike.
            too_long = r"|\d{16,}\s*$" if kind.dtype in FLOATS else ""
            is_id = matches(strings, rf"^\s*[-+]?(0[0-9xX]{too_long})")
            values = pc.if_else(is_id, None, values) if is_id.any() else values
    faults: Faults = {}
    if values.null_count > strings.null_count:
        rows = np.flatnonzero(np.asarray(pc.and_(values.is_null(), strings.is_valid())))
        failed = strings.take(rows)
        hints = _hints(failed, kind) if notation else [""] * len(rows)
        for row, text, hint in zip(rows, failed.to_pylist(), hints, strict=True):
            faults[int(row)] = "wrong type", misfit(name, kind, f"holds {text[:80]!r}") + hint
    return Column.from_arrow(values), faults


def _hints(failed: pa.Array, kind: ColumnType) -> np.ndarray:
    hints = np.full(len(failed), "", object)
    hints[matches(failed, rf"^(\pL+|{_LOOKS['marker']})$")] = (
        "; if it means no value, list it under source.csv.missing"
    )
    if kind.dtype == "timestamp":
        hints[matches(failed, r"^\d\d?[./-]")] = (
            "; for dates like 01/02/2024, set source.csv.day_first to true or false"
        )
    else:
        hints[matches(failed, r"^[-+]?\d[\d.,\pZ']*[,\pZ'.]\d{3}|\d,\d")] = (
            '; for a decimal comma or grouped digits, set source.csv.decimal to "," or "."'
        )
    return hints


def _numbers(strings: pa.Array, kind: ColumnType, notation: Notation) -> pa.Array:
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
    return _cast(strings, kind.arrow)


def _timestamps(strings: pa.Array, notation: Notation) -> pa.Array:
    """A time without a zone is taken to be UTC."""
    utc, naive = ColumnType("timestamp").arrow, pa.timestamp("ns")
    if (local := matches(strings, f"^{_LOCAL_DATE}$")).any():
        rewrites = {r"\b(\d)\b": r"0\1", r"^(\d{4})/(\d\d)/": r"\1-\2-"}
        if notation.day_first is not None:
            order = r"\3-\2-\1" if notation.day_first else r"\3-\1-\2"
            rewrites[r"^(\d\d)[./-](\d\d)[./-](\d{4})"] = order
        rewritten = strings
        for pattern, replacement in rewrites.items():
            rewritten = pc.replace_substring_regex(rewritten, pattern, replacement)
        strings = pc.if_else(local, rewritten, strings)
    zoned = matches(strings, rf":[\d.]+{_ZONE}$")
    with_zone = _cast(pc.if_else(zoned, strings, None), utc)
    return pc.coalesce(with_zone, _cast(pc.if_else(zoned, None, strings), naive).view(utc))


def _cast(strings: pa.Array, target: pa.DataType) -> pa.Array:
    """Null where a string cannot be cast. Arrow fails all or none, so halve what fails."""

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
