"""What values that were saved as text look like, and the type that this gives their column."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.core.schema import ColumnType, Schema
from shardmill.core.times import TIME, read_times
from shardmill.io.formats.text.text_files import matches
from shardmill.io.formats.text.values import (
    EMPTY,
    MARKER,
    NUMBER,
    NUMERALS,
    SIGN,
    TEXT,
    TIMESTAMP,
    cast_or_null,
    overflows,
)
from shardmill.spec.source import SourceSpec

# A sample's type for times such as 31 Jan 2024, which are text if another file holds text there.
SPELLED = ColumnType("spelled")

ISO_DATE = r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d{1,9})?)?(Z|[-+]\d\d(:?\d\d)?)?)?"
_LOCAL_DATE = r"(\d\d?[./-]\d\d?[./-](19|20)\d\d|\d{4}/\d\d?/\d\d?)( \d\d?:\d\d(:\d\d)?)?"

# What a value looks like, by the first pattern that it matches.
_LOOKS = {
    "integer": rf"{SIGN}(0|[1-9]\d{{0,14}})",
    "id": rf"{SIGN}(0\d+(\.\d*)?|\d{{20,}})",
    "long": rf"{SIGN}\d+",  # A float would round it.
    "code": r"(0|\d\d+)[eE]\d+|\dE\d{3,}",  # No program writes a number as 12E34 or 7E210.
    "float": rf"{NUMBER}|{SIGN}(\d+,\d+|\d{{1,3}}([.,\pZ']\d{{3}})+[.,]\d+|\d{{1,3}}(,\d{{3}})+)",
    "bool": "(?i:true|false)",
    "timestamp": f"{ISO_DATE}|{_LOCAL_DATE}",
    "marker": MARKER,
}


def count_looks(columns: Sequence[pa.Array], day_first: bool | None) -> list[Counter[str]]:
    """How many of each column's values have each look.

    Columns are matched together, since compiling a pattern costs more than a small file does.
    """
    counted = [pc.value_counts(strings.drop_null()) for strings in columns]
    owners = np.repeat(np.arange(len(columns)), list(map(len, counted)))
    distinct = pa.concat_arrays(counted)
    values, counts = distinct.field("values"), np.asarray(distinct.field("counts"))
    looks = [Counter[str]() for _ in columns]

    def note(look: str, found: np.ndarray) -> None:
        totals = np.bincount(owners[found], counts[found])
        for owner in np.flatnonzero(totals).tolist():
            looks[owner][look] += int(totals[owner])

    is_huge = np.array(matches(values, r"\d[eE]\+?\d{3}"))
    if is_huge.any():
        strings = pc.utf8_trim_whitespace(values.filter(is_huge))
        is_number = matches(strings, f"^{NUMBER}$")
        numbers = cast_or_null(pc.if_else(is_number, strings, None), pa.float64())
        is_huge[is_huge] = overflows(strings, numbers)
        note("id", is_huge)
        values, counts, owners = values.filter(~is_huge), counts[~is_huge], owners[~is_huge]
    has_look = matches(values, rf"^\s*({'|'.join(_LOOKS.values())})\s*$")  # Most text has none.
    spelled = may_be_times(values) & ~has_look
    if spelled.any():
        spelled[spelled] = read_times(values.filter(spelled), day_first).is_valid()
    note("spelled", spelled)
    note("text", ~spelled & ~has_look)
    values, counts, owners = values.filter(has_look), counts[has_look], owners[has_look]
    for look, pattern in _LOOKS.items():
        if not len(values):
            break
        found = matches(values, rf"^\s*({pattern})\s*$")
        if look == "long" and found.any():
            rows = np.flatnonzero(found)
            fits = np.asarray(cast_or_null(values.take(rows), pa.int64()).is_valid())
            note("long", rows[fits])
            note("id", rows[~fits])
        else:
            note(look, found)
        values, counts, owners = values.filter(~found), counts[~found], owners[~found]
    return looks


def may_be_times(strings: pa.Array) -> np.ndarray:
    """Which strings are laid out as a time is."""
    found = np.array(matches(strings, r"^[^\n]{0,40}\d{4}"))  # Cheap, and most text fails it.
    if found.any():
        found[found] = matches(strings.filter(found), rf"^\s*{TIME}\s*$")
    return found


def infer_type(looks: Counter[str]) -> ColumnType:
    """A column's type. A few stray values do not make it text: reading will report them."""
    total = looks.total() - looks["marker"]
    numbers = looks["integer"] + looks["long"] + looks["float"] + looks["code"]
    has_ids = looks["id"] or (looks["long"] if looks["float"] else looks["code"])
    if not total:
        return EMPTY
    candidates = [(ColumnType("bool"), looks["bool"]), (TIMESTAMP, looks["timestamp"])]
    if not has_ids:
        candidates.append((ColumnType("float64" if looks["float"] else "int64"), numbers))
    candidates.append((SPELLED, looks["timestamp"] + looks["spelled"]))
    for kind, count in candidates:
        if total - count <= max(1, total // 100) and 2 * count > total:
            return kind
    return NUMERALS if numbers or looks["id"] else TEXT


def settle_times(schemas: dict[str, Schema], spec: SourceSpec) -> dict[str, Schema]:
    """The schemas with each `SPELLED` column as times, or as text if any file holds other text."""
    columns = [column for schema in schemas.values() for column in schema.items()]
    spelled = {name for name, kind in columns if kind == SPELLED}
    spelled -= {name for name, kind in columns if kind not in (SPELLED, TIMESTAMP, EMPTY)}

    def settled(name: str, kind: ColumnType) -> ColumnType:
        if name in spelled or (name in spec.time_format and not kind.shape):
            return TIMESTAMP
        return NUMERALS if kind == SPELLED else kind

    return {
        path: {name: settled(name, kind) for name, kind in schema.items()}
        for path, schema in schemas.items()
    }
