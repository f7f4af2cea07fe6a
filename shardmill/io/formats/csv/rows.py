"""Find the rows of a CSV, so that each has a place and Arrow's parser gets only sound ones."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.csv

from shardmill.core.kernels.compiler import Bytes, Ints
from shardmill.core.schema import MAX_COLUMNS
from shardmill.io.formats.bad_records import BadRecord, Faults, Reject
from shardmill.io.formats.byte_window import ByteWindow
from shardmill.io.formats.csv.scan import FIELDS, FILLED, LINE, START, STOP, TIDY_STOP, scan
from shardmill.io.formats.text.text_files import as_strings, blocks_of, joined, reject_damage

_MAX_ROWS = 1 << 16


@dataclass(frozen=True)
class Syntax:
    delimiter: str
    quote: str  # Empty where quotes are ordinary text.
    backslash_escapes: bool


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

    def bad(self, path: str, row: int, cause: str, detail: str) -> BadRecord:
        start, stop = self._table[:2, row].tolist()
        place = path, self.first_record + row, self.data_offset + start
        detail = f"on line {self.lines[row]}, {detail}"
        return BadRecord(*place, cause, detail, self.data[start:stop].tobytes())

    def texts(self, width: int | None) -> tuple[pa.Array, Faults]:
        """Each row in standard syntax, and the faults of those that are not `width` fields."""
        texts, faults = as_strings(self._tidy, np.r_[0, self._table[TIDY_STOP]])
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


def first_rows(sample: bytes, is_whole: bool, syntax: Syntax, most: int) -> Rows:
    """The whole rows at the start of a file."""
    data, table = np.frombuffer(sample, np.uint8), np.empty((6, most), np.int64)
    tidy = np.empty(len(data) + 1, np.uint8)
    count, _, _ = scan(data, 0, 0, is_whole, _marks(syntax, MAX_COLUMNS + 1), tidy, table)
    return Rows(data, 0, 0, 0, tidy, table[:, :count])


def _marks(syntax: Syntax, width: int) -> Ints:
    quote = ord(syntax.quote) if syntax.quote else -1
    return np.array([ord(syntax.delimiter), quote, syntax.backslash_escapes, width])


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
    marks, line = _marks(syntax, width), first_line - 1
    for is_last in blocks_of(window, path, block_bytes):
        count = _MAX_ROWS
        while count == _MAX_ROWS:
            data, table = window.data, np.empty((6, _MAX_ROWS), np.int64)
            tidy = np.empty(len(data) - window.at + 1, np.uint8)
            count, window.at, line = scan(data, window.at, line, is_last, marks, tidy, table)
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
