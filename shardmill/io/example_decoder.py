"""Serialized `tf.train.Example`s to columns: schema inference, and decoding against a schema."""

from collections.abc import Collection
from typing import Any

import numpy as np

from shardmill.columns import Column, Texts, splits_of
from shardmill.errors import DataError
from shardmill.io.example_parser import Cells, ExampleParser
from shardmill.io.wire import BYTES_LIST, FLOAT_LIST, INT64_LIST, NO_LIST
from shardmill.kernels.compiler import Bytes, Flags, Ints
from shardmill.schema import FLOATS, MAX_COLUMNS, UNKNOWN, ColumnType, Schema

# Row -> (cause, detail), for the records that were left out.
Faults = dict[int, tuple[str, str]]

_DTYPES = {BYTES_LIST: "bytes", FLOAT_LIST: "float32", INT64_LIST: "int64"}
_MAX_CELLS = 1 << 22
_DECLARE = "if that is right, declare it under source.schema"


def max_records(columns: int) -> int:
    """How many records to parse at once, so that very sparse ones stay small in memory."""
    return max(1, min(1 << 16, _MAX_CELLS // max(columns, 1)))


def infer_schema(data: Bytes, starts: Ints, stops: Ints) -> Schema:
    """The types that these records show. Unsound records are left for decoding to report."""
    found = ExampleParser([], []).locate(data, starts, stops, strangers=True)
    names = sorted(found.strangers)
    if len(names) > MAX_COLUMNS:
        raise DataError(f"its records have {len(names)} features, and the limit is {MAX_COLUMNS}")
    sound = np.delete(np.arange(len(starts)), found.malformed)[: max_records(len(names))]
    parser = ExampleParser(names, [])
    cells = parser.locate(data, starts[sound], stops[sound], strangers=False).cells
    in_sound = (
        name for name in names if np.isin(found.strangers[name], found.malformed).mean() < 1
    )
    return {name: infer_type(cells[name]) for name in (in_sound if len(found.malformed) else names)}


def infer_type(cells: Cells) -> ColumnType:
    filled = cells[cells.counts > 0]
    if not len(filled.counts):
        kind = int(cells.kinds.max(initial=NO_LIST))
        return ColumnType(_DTYPES.get(kind, "bytes"), UNKNOWN.shape)
    kind = int(np.bincount(filled.kinds).argmax())
    longest = int(filled.counts.max())
    if longest == 1:
        return ColumnType(_DTYPES[kind])  # Writers mark a missing scalar with an empty list, too.
    fixed = (cells.counts[cells.kinds == kind] == longest).all()
    return ColumnType(_DTYPES[kind], (longest if fixed else None,))


class ExampleDecoder:
    """Decodes `columns`. If `strict`, a feature outside them and `known` is a fault.

    Features named in `raw` hold one string of little-endian numbers.
    """

    def __init__(
        self,
        columns: Schema,
        *,
        known: Collection[str] = (),
        strict: bool = False,
        raw: Collection[str] = (),
    ) -> None:
        self._columns, self._strict, self._raw = columns, strict, raw
        self._parser = ExampleParser(list(columns), [name for name in known if name not in columns])

    def decode(self, data: Bytes, starts: Ints, stops: Ints) -> tuple[dict[str, Column], Faults]:
        """The columns of the sound records, and what is wrong with the others."""
        found = self._parser.locate(data, starts, stops, strangers=self._strict)
        faults: Faults = dict.fromkeys(
            found.malformed.tolist(), ("malformed record", "it is not a tf.train.Example")
        )
        for name, rows in found.strangers.items():
            for row in rows.tolist():
                detail = f"{name!r} is not in the schema; {_DECLARE}"
                faults.setdefault(row, ("unknown feature", detail))
        while True:  # Values can be judged only once they are read, so a fault means reading again.
            rows = np.delete(np.arange(len(starts)), list(faults))
            built = {}
            for name, kind in self._columns.items():
                builder = _Builder(name, kind, rows, faults)
                cells = found.cells[name] if len(rows) == len(starts) else found.cells[name][rows]
                built[name] = builder.from_raw(cells) if name in self._raw else builder.build(cells)
            if len(rows) + len(faults) == len(starts):
                return {
                    name: column for name, column in built.items() if column is not None
                }, faults


class _Builder:
    """Makes one column, or records why some rows do not fit it and gives None."""

    def __init__(self, name: str, kind: ColumnType, rows: Ints, faults: Faults) -> None:
        self._name, self._type, self._rows, self._faults = name, kind, rows, faults

    def build(self, cells: Cells) -> Column | None:
        dtype = self._type.dtype
        kind = BYTES_LIST if dtype == "bytes" else FLOAT_LIST if dtype in FLOATS else INT64_LIST
        foreign = (cells.kinds != kind) & (cells.counts > 0)
        promoted = dtype == "float64" and foreign.any()  # Integers that turn into floats later.
        if not self._check_kinds(cells, foreign & ~(promoted & (cells.kinds == INT64_LIST))):
            return None
        values: Any = cells.values(kind)
        if promoted:
            is_integer = np.repeat(foreign, cells.counts)
            floats, values = values, np.empty(len(is_integer))
            values[is_integer], values[~is_integer] = cells.values(INT64_LIST), floats
        elif dtype != "bytes" and values.dtype != self._type.numpy:
            stored, values = values, values.astype(self._type.numpy)
            if kind == INT64_LIST and (values != stored).any():
                rows = np.repeat(np.arange(len(cells.counts)), cells.counts)[values != stored]
                for row, value in zip(rows, stored[values != stored], strict=True):
                    self._fault(row, "wrong type", f"holds {value}")
                return None
        return self._shape(values, cells.counts, cells.kinds != NO_LIST, "values")

    def from_raw(self, cells: Cells) -> Column | None:
        foreign = (cells.counts > 0) & ((cells.kinds != BYTES_LIST) | (cells.counts > 1))
        if not self._check_kinds(cells, foreign):
            return None
        strings = cells.values(BYTES_LIST)
        assert isinstance(strings, Texts)
        offsets, data = strings.buffers()
        sizes = np.zeros(len(cells.counts), np.int64)
        sizes[cells.counts > 0] = np.diff(offsets)
        item = self._type.numpy
        if not self._check_lengths(sizes, self._type.width * item.itemsize, "bytes"):
            return None
        values = data[: offsets[-1]].view(item)
        return self._shape(values, sizes // item.itemsize, cells.kinds != NO_LIST, "values")

    def _shape(self, values: Any, counts: Ints, present: Flags, unit: str) -> Column | None:
        kind, width = self._type, self._type.width
        if not self._check_lengths(counts, width, unit):
            return None
        if kind.is_list:
            splits = splits_of(counts // width)
            valid = None if present.all() else present
            return Column(kind.dtype, values.reshape((splits[-1], *kind.item_shape)), valid, splits)
        if len(values) == len(counts) * width:
            return Column(kind.dtype, values.reshape((len(counts), *kind.item_shape)))
        if not len(values):
            return Column.missing(kind, len(counts))
        items = values.reshape((len(values) // width, *kind.item_shape))
        return Column(kind.dtype, items[np.maximum(np.cumsum(counts > 0) - 1, 0)], counts > 0)

    def _check_kinds(self, cells: Cells, wrong: Flags) -> bool:
        for row in np.flatnonzero(wrong):
            raw = cells.kinds[row] == BYTES_LIST and self._type.shape
            hint = " (list it under source.raw if they are packed numbers)" if raw else ""
            self._fault(row, "wrong type", f"holds {_DTYPES[cells.kinds[row]]} values{hint}")
        return not wrong.any()

    def _check_lengths(self, counts: Ints, width: int, unit: str) -> bool:
        wrong = counts % width != 0 if self._type.is_list else (counts != width) & (counts != 0)
        for row in np.flatnonzero(wrong):
            self._fault(row, "wrong length", f"holds {counts[row]} {unit}")
        return not wrong.any()

    def _fault(self, row: Any, cause: str, finding: str) -> None:
        detail = f"{self._name!r} {finding}, but its type is {self._type}; {_DECLARE}"
        self._faults.setdefault(int(self._rows[row]), (cause, detail))
