"""CSV and TSV files. A record is a row of data that is not blank, numbered from 0."""

import math
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.core.columns import Column
from shardmill.core.errors import SpecError
from shardmill.core.kernels.compiler import Ints
from shardmill.core.schema import ColumnType, Schema
from shardmill.io.formats.bad_records import Faults, Reject, ignore
from shardmill.io.formats.csv.header_words import unclear_header
from shardmill.io.formats.csv.integers import plain_integers
from shardmill.io.formats.csv.layout import Dialect, read_dialect
from shardmill.io.formats.csv.quotes import check_not_merged, inner_lines
from shardmill.io.formats.csv.rows import CsvRows, read_rows
from shardmill.io.formats.format import Chunk, Input, Piece, ReadRequest, sound_rows
from shardmill.io.formats.text.lines import CompressibleFormat
from shardmill.io.formats.text.looks import count_looks, infer_type, settle_times
from shardmill.io.formats.text.text_files import matches, open_text, reject_damage
from shardmill.io.formats.text.values import NUMERALS, TEXT, parse_column
from shardmill.spec.csv import MISSING
from shardmill.spec.source import SourceSpec

_SAMPLE_STEP = 4 << 20  # A sample is a multiple of this.
_INTEGER = ColumnType("int64")


@dataclass(frozen=True)
class CsvPiece(Piece):
    first_line: int
    dialect: Dialect

    def data_rows(self, rows: CsvRows) -> tuple[Ints, Faults]:
        """The rows of data that have the header's shape, and the faults of those that do not."""
        width = len(self.dialect.names)
        faults = rows.faults(width)
        # Files that were joined end to end repeat their header. A lone word may be a value.
        headers = rows.equal_to(self.dialect.header).tolist() if width > 1 else []
        return np.delete(np.arange(len(rows)), [*faults, *headers]), faults

    def places(self, wanted: Iterable[str]) -> dict[str, int]:
        """The place of each of these columns in a row."""
        places = {name: place for place, name in enumerate(self.dialect.names)}
        return {name: places[name] for name in wanted}


class CsvFormat(CompressibleFormat):
    """The reader of CSV files, each of which has a dialect of its own."""

    def __init__(self, spec: SourceSpec) -> None:
        super().__init__(spec)
        self._doubted_lines: dict[str, int] = {}  # Of the sampled files' headers, by path.

    def schema(self, source: Input, sample_bytes: int) -> Schema:
        for name, text in self.spec.types.items():
            if "[" in text:
                message = f"a CSV field holds one value, so it cannot be {text}"
                raise SpecError(message, ("source", "schema", name))
        if (piece := self._whole(source)) is None:
            return {}
        step = min(sample_bytes, _SAMPLE_STEP)
        stop, names = math.ceil(sample_bytes / step) * step, piece.dialect.names
        most_strays = (stop + step) // len(names) // 100 + 1  # Since a field takes a byte at least.
        looks = {name: Counter[str]() for name in names}
        if line := piece.dialect.doubted_line:
            self._doubted_lines[source.path] = line
        for rows in self._rows(piece, ignore, min(step, max(len(names) << 10, 1 << 20))):
            looks = {name: seen for name, seen in looks.items() if seen["text"] <= most_strays}
            if not looks:
                break
            sound, _ = piece.data_rows(rows)
            integers = self._integers(rows, sound, piece, looks)
            for name, column in integers.items():
                count = len(column) if column.valid is None else int(column.valid.sum())
                looks[name]["integer"] += count
            if others := [name for name in looks if name not in integers]:
                fields = self._fields(rows, sound, piece, others)
                counted = count_looks(list(fields.values()), piece.dialect.notation.day_first)
                for name, more in zip(fields, counted, strict=True):
                    looks[name] += more
            if rows.stops[-1] >= stop:
                break
        # The rest of a column that is surely text was not looked at, and may hold numbers.
        return {name: infer_type(looks[name]) if name in looks else NUMERALS for name in names}

    def settle(self, schemas: dict[str, Schema]) -> dict[str, Schema]:
        files_with = Counter(name for schema in schemas.values() for name in schema)
        for path, line in sorted(self._doubted_lines.items()):
            if any(files_with[name] == 1 for name in schemas.get(path, ())):
                raise unclear_header(path, line)
        return settle_times(schemas, self.spec)

    def cut(self, source: Input, piece_bytes: int) -> list[Piece]:
        is_divided = source.size > 1.5 * piece_bytes and self.is_plain(source)
        if not is_divided or (whole := self._whole(source)) is None:
            return list(super().cut(source, piece_bytes))
        marks = [(whole.start, 0, whole.first_line)]
        for rows in self._rows(whole, ignore, min(piece_bytes, 1 << 20), needs_fields=False):
            if rows.first_record and rows.offsets[0] - marks[-1][0] >= piece_bytes:
                marks.append((int(rows.offsets[0]), rows.first_record, int(rows.lines[0])))
        return [
            CsvPiece(source, start, stop, record, stop - start, line, whole.dialect)
            for (start, record, line), (stop, _, _) in pairwise([*marks, (source.size, 0, 0)])
        ]

    def read(self, piece: Piece, request: ReadRequest) -> Iterator[Chunk]:
        path = piece.input.path
        if not isinstance(piece, CsvPiece):
            piece = self._whole(piece.input) or piece
        if not isinstance(piece, CsvPiece):  # It has no rows, unless damage hides them.
            with open_text(path, self.spec.encoding, 0, piece.stop) as window:
                window.skip_to(sys.maxsize)
                reject_damage(window, path, 0, request.reject)
            return
        dialect = piece.dialect
        if dialect.doubted_line and not request.known.keys() >= set(dialect.names):
            raise unclear_header(path, dialect.doubted_line)
        request.check_columns(dialect.names, path)
        wanted = [name for name in dialect.names if name in request.columns]
        texts = [name for name in wanted if request.columns[name] == TEXT]
        integers = [name for name in wanted if request.columns[name] == _INTEGER]
        for rows in self._rows(piece, request.reject, request.batch_bytes):
            self._check_quotes(rows, piece, request.known)
            sound, faults = piece.data_rows(rows)
            self._check_keys_stay(rows, sound, piece, texts)
            columns = self._integers(rows, sound, piece, integers)
            others = [name for name in wanted if name not in columns]
            for name, strings in self._fields(rows, sound, piece, others, texts).items():
                columns[name], misfits = parse_column(
                    name, strings, request.columns[name], dialect.notation, self.spec
                )
                faults = {int(sound[row]): fault for row, fault in misfits.items()} | faults
            request.reject_rows(faults, partial(rows.bad, path))
            chunk = Chunk(columns, sound + rows.first_record, rows.offsets[sound], rows.progress)
            yield chunk.take(np.flatnonzero(~np.isin(sound, list(faults))))

    def _check_keys_stay(
        self, rows: CsvRows, sound: Ints, piece: CsvPiece, texts: list[str]
    ) -> None:
        """Refuse the values of `moving_keys` that an earlier release read otherwise."""
        names = piece.dialect.names
        for (name, kind), message in self.moving_keys.items():
            if name not in texts:
                continue
            if kind == "quoted missing word" and self.spec.csv.missing is None:
                strings = self._fields(rows, sound, piece, [name], texts)[name]
                found = np.asarray(pc.is_in(strings, pa.array(MISSING, strings.type)))
            elif kind == "tabs at the end" and name == names[-1]:
                found = rows.end_in_tabs(sound, len(names) - 1)
            else:
                continue
            if found.any():
                place = f"{piece.input.path}, line {rows.lines[sound[found.argmax()]]}"
                raise SpecError(f"{place}: {message}", ("source",))

    def _whole(self, source: Input) -> CsvPiece | None:
        if (dialect := read_dialect(source.files[0], self.spec)) is None:
            return None
        return CsvPiece(source, 0, source.size, 0, source.size, dialect.data_line, dialect)

    def _rows(
        self, piece: CsvPiece, reject: Reject, block_bytes: int, *, needs_fields: bool = True
    ) -> Iterator[CsvRows]:
        path, dialect = piece.input.path, piece.dialect
        with open_text(path, self.spec.encoding, piece.start, piece.stop) as window:
            window.skip_to(dialect.data_offset)
            yield from read_rows(
                window,
                path,
                dialect.syntax,
                reject,
                first_line=piece.first_line,
                first_record=piece.first_record,
                block_bytes=block_bytes,
                needs_fields=needs_fields,
            )

    @property
    def _missing(self) -> Sequence[str]:
        return MISSING if self.spec.csv.missing is None else self.spec.csv.missing

    def _integers(
        self, rows: CsvRows, sound: Ints, piece: CsvPiece, wanted: Iterable[str]
    ) -> dict[str, Column]:
        return dict(plain_integers(rows, sound, piece.places(wanted), self._missing))

    def _fields(
        self,
        rows: CsvRows,
        sound: Ints,
        piece: CsvPiece,
        wanted: list[str],
        texts: Iterable[str] = (),
    ) -> dict[str, pa.Array]:
        """The fields of the `sound` rows, by column."""
        text_places = set(piece.places(texts).values()) if self.spec.csv.missing is None else ()
        columns = rows.columns(sound, piece.places(wanted).values(), self._missing, text_places)
        return dict(zip(wanted, columns, strict=True))

    def _check_quotes(self, rows: CsvRows, piece: CsvPiece, schema: Schema) -> None:
        """Refuse a row that may be several, which stray quotes have joined."""
        dialect, path = piece.dialect, piece.input.path
        syntax, is_proven, width = dialect.syntax, dialect.needs_quotes, len(dialect.names)
        if width == 1 and ".tsv" in path:  # A lone column shows no delimiter.
            syntax, is_proven = replace(syntax, delimiter="\t"), False
        if self.spec.csv.quote is not None or (width == 1 and is_proven):
            return
        if (inner := inner_lines(rows, syntax)) is None:
            return
        lines, owners = inner
        is_row = np.zeros(len(lines), bool)
        is_row[sound := sound_rows(len(lines), lines.faults(width))] = True
        typed = [name for name in dialect.names if schema.get(name, TEXT) != TEXT]
        for name, strings in self._fields(lines, sound, piece, typed).items():
            _, misfits = parse_column(name, strings, schema[name], dialect.notation, self.spec)
            wrong = np.fromiter(misfits, np.int64)
            # Only a word rules a line out, since the sample did not see these lines' numbers.
            is_row[sound[wrong[matches(strings.take(wrong), r"\pL")]]] = False
        # Two lines of text often hold a comma each, which is no reason to doubt a file that quotes.
        is_plain_text = is_proven and not typed and syntax.delimiter != "\t"
        least = 3 if is_plain_text else 2
        check_not_merged(rows, path, owners, is_row, least=least, every=is_proven)
