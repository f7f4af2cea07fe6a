"""A spec's inputs as one table: its schema, its pieces, and their rows."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.core.columns import Column
from shardmill.core.errors import DataError, SpecError, did_you_mean
from shardmill.core.schema import FLOATS, MAX_COLUMNS, ROW_ID, SPLIT, ColumnType, Schema
from shardmill.io.formats.bad_records import BadRecord, Faults, Reject, fail, ignore, leave_out
from shardmill.io.formats.format import (
    Chunk,
    Conversion,
    Format,
    Input,
    Piece,
    ReadRequest,
    sound_rows,
)
from shardmill.io.formats.text.text_files import as_strings
from shardmill.io.formats.text.values import parse_times
from shardmill.io.formats.tfrecord.framing import MAX_RECORD_BYTES
from shardmill.io.formats.unify import check_meaning_stays, conform
from shardmill.io.sources.inference import infer, input_name, spread
from shardmill.io.sources.listing import list_inputs
from shardmill.io.sources.name_columns import NameColumns, names_with_equals
from shardmill.io.sources.windows import WindowPiece, read_windows, window_pieces, windowed_schema
from shardmill.io.storage import files
from shardmill.spec.source import SourceSpec

_MEASURED_INPUTS = 8


def with_times(schema: Schema, spec: SourceSpec) -> Schema:
    """The schema in which each column that has a format holds timestamps."""
    for name in spec.time_format:
        place = ("source", "time_format", name)
        if name not in schema:
            raise SpecError(f"no input has a column {name!r}; {did_you_mean(name, schema)}", place)
        if schema[name].dtype in (*FLOATS, "bool"):
            raise SpecError(f"{name!r} is {schema[name]}, and not text", place)
    return schema | {name: ColumnType("timestamp", schema[name].shape) for name in spec.time_format}


def read_formatted_times(chunk: Chunk, spec: SourceSpec, path: str, reject: Reject) -> Chunk:
    """The chunk with those columns as timestamps, and without the rows that do not fit."""
    columns = dict(chunk.columns)
    faults: Faults = {}
    for name in _still_text(columns, spec.time_format):
        column = columns[name]
        owners = _owners(column)
        present = np.ones(len(owners), bool) if column.valid is None else column.valid[owners]
        strings = _strings(column).take(pa.array(np.arange(len(owners)), mask=~present))
        times, wrong = parse_times(name, strings, spec)
        faults = {int(owners[item]): fault for item, fault in wrong.items()} | faults
        values = times.values.reshape(column.values.shape)
        columns[name] = replace(column, dtype="timestamp", values=values)
    for row in sorted(faults):
        offset = None if chunk.offsets is None else int(chunk.offsets[row])
        reject(BadRecord(path, int(chunk.records[row]), offset, *faults[row]))
    return replace(chunk, columns=columns).take(sound_rows(len(chunk.records), faults))


def _still_text(columns: dict[str, Column], names: Collection[str]) -> list[str]:
    return [name for name in names if name in columns and columns[name].dtype != "timestamp"]


def _owners(column: Column) -> np.ndarray:
    """The row of each value."""
    items = 1 if column.offsets is None else np.diff(column.offsets)
    return np.repeat(np.arange(len(column)), items * column.type.width)


def _strings(column: Column) -> pa.Array:
    if column.dtype != "bytes":
        return pa.array(column.values.reshape(-1)).cast(pa.large_string())
    offsets, data = column.values.buffers()
    return as_strings(data, offsets)[0]


@dataclass(frozen=True)
class Source:
    """A table that cuts and reads its inputs. Their list is kept apart, as workers get a copy."""

    format: Format
    schema: Schema
    derived: frozenset[str]  # Columns made from a file's name or place.
    conversions: dict[str, Conversion]  # The columns that are stored as something else.
    _stored: Schema  # The columns that the format reads, before any windows are cut.
    _origins: dict[str, str]  # Where each stored column's type was seen.
    _named: Schema  # The columns that come from paths, before `time_format` is applied.

    @classmethod
    def open(cls, spec: SourceSpec) -> tuple["Source", list[Input]]:
        """List the inputs, and infer the schema from a sample of them."""
        reader, inputs = list_inputs(spec)
        return cls.of(reader, inputs), inputs

    @classmethod
    def of(cls, reader: Format, inputs: list[Input]) -> "Source":
        spec, found = reader.spec, infer(reader, inputs)
        own = windowed_schema(found.stored, spec.window) if spec.window else found.stored
        schema = with_times(own | found.named, spec)
        _check_schema(schema, spec, inputs[0].path)
        derived = reader.derived.intersection(own).union(found.named)
        conversions = {name: kind for name, kind in reader.conversions.items() if name in schema}
        for name in names_with_equals(inputs) & found.named.keys():
            conversions[name] = "folder with ="
        return cls(reader, schema, derived, conversions, found.stored, found.origins, found.named)

    @property
    def readable(self) -> Schema:
        """The columns of `schema`, and the hidden ones of a staged table."""
        return self._stored | self.schema

    @property
    def passed_over(self) -> dict[str, int]:
        """How many files the globs matched that are not read, by reason."""
        return self.format.passed_over

    def cut(self, source: Input, piece_bytes: int) -> Iterable[Piece]:
        self._check_unchanged(source)
        is_encoded = any(file.encoding for file in source.files)
        if is_encoded and not self.format.row_is_file:
            piece_bytes = 1 << 62  # Each piece would fetch and unpack the whole object.
        pieces = self.format.cut(source, piece_bytes)
        return list(window_pieces(list(pieces))) if self.format.spec.window else pieces

    def read(
        self, piece: Piece, names: Collection[str], *, strict: bool = False, reject: Reject = fail
    ) -> Iterator[Chunk]:
        """The named columns, each with exactly its type in the schema."""
        spec = self.format.spec
        wanted = {name: self._stored[name] for name in names if name in self._stored}
        request = ReadRequest(wanted, self._stored, strict, reject, spec.ignores)
        if spec.window:
            assert isinstance(piece, WindowPiece)
            chunks = read_windows(self._read_rows, piece, request, spec.window)
        else:
            chunks = self._read_rows(piece, request)
        from_paths = {name: self._named[name] for name in names if name not in wanted}
        named = NameColumns(self.format).columns(piece.input, from_paths) if from_paths else {}
        self._check_unchanged(piece.input)
        self._check_keys_stay(piece.input)
        try:
            for chunk in chunks:
                owners = chunk.records if self.format.row_is_file else np.zeros_like(chunk.records)
                columns = {
                    name: chunk.columns[name] if name in wanted else named[name].take(owners)
                    for name in names
                }
                chunk = replace(chunk, columns=columns)
                if spec.time_format:
                    chunk = read_formatted_times(chunk, spec, piece.input.path, reject)
                if len(chunk.records):
                    yield chunk
        except Exception:
            self._check_unchanged(
                piece.input
            )  # A file that was changed while it was read looks damaged.
            raise
        self._check_unchanged(piece.input)

    def decoded_bytes(self, inputs: list[Input], names: Collection[str]) -> int:
        """About how much memory the named columns of all rows take, judged from a few inputs."""
        spec = self.format.spec
        wanted = {name: self._stored[name] for name in names if name in self._stored}
        request = ReadRequest(wanted, self._stored, False, ignore, spec.ignores)
        by_size = sorted((source for source in inputs if source.size), key=lambda s: -s.size)
        sample = spread(by_size, _MEASURED_INPUTS)
        decoded = sum(self.format.decoded_bytes(source, request) for source in sample)
        if spec.window and spec.window.stride:
            decoded = decoded * spec.window.size // spec.window.stride
        sampled_bytes = sum(source.size for source in sample)
        return decoded * sum(source.size for source in inputs) // max(sampled_bytes, 1)

    def _check_keys_stay(self, source: Input) -> None:
        """Refuse a file, sampled or not, whose stored types would move a key of an earlier fit."""
        reader = self.format
        if not (reader.stores_conversions and reader.moving_keys):
            return
        reader.schema(source, 0)
        for (name, kind), message in reader.moving_keys.items():
            if reader.conversions.get(name) == kind:
                raise SpecError(message, ("source",))

    def _check_unchanged(self, source: Input) -> None:
        if self.format.row_is_file:  # `files.read_listed` checks, and needs no request for it.
            return
        for file in source.files:
            with suppress(FileNotFoundError):
                if files.system(file.path).stat(file.path) == file:
                    continue
            raise files.changed(file)

    def _read_rows(self, piece: Piece, request: ReadRequest) -> Iterator[Chunk]:
        for chunk in self.format.read(piece, request):
            if len(chunk.records):
                columns = {
                    name: self._conform(chunk, name, piece.input) for name in request.columns
                }
                yield replace(chunk, columns=columns)

    def _conform(self, chunk: Chunk, name: str, source: Input) -> Column:
        wanted = self._stored[name]
        if name not in chunk.columns:
            return Column.missing(wanted, len(chunk.records))
        column, spec = chunk.columns[name], self.format.spec
        try:
            if not spec.declares(name):
                check_meaning_stays(column, wanted, may_round=name in spec.types)
            return conform(column, wanted)
        except ValueError as error:
            raise DataError(
                f"column {name!r} is {wanted} in {self._origins[name]}, but "
                f"{column.type} in {input_name(self.format, source)}, and {error}; "
                "if one type can hold both, declare it under source.schema"
            ) from None


def row_ids(source: Input, chunk: Chunk) -> NDArray[np.uint64]:
    """An id for each row that is unique in the run, and the same however the input is cut."""
    return chunk.records.astype(np.uint64) + np.uint64(source.first_id)


def _check_schema(schema: Schema, spec: SourceSpec, path: str) -> None:
    if not schema:
        advice = "to keep a column and lose only its bad records, set `on_error: quarantine`"
        raise SpecError(f"no column of {path} is left; {advice}", ("source", "ignore"))
    if len(schema) > MAX_COLUMNS:
        raise DataError(f"{path} has {len(schema)} columns; the limit is {MAX_COLUMNS}")
    for name in schema.keys() & {ROW_ID, SPLIT}:
        raise DataError(f"{path}: the column name {name!r} is reserved; {leave_out(name)}")
    sizes = {name: kind.width * kind.numpy.itemsize for name, kind in schema.items()}
    if sum(sizes.values()) > MAX_RECORD_BYTES:
        name = max(sizes, key=lambda name: sizes[name])
        size = f"a row takes {sum(sizes.values()):,} bytes, and the limit is 256 MiB"
        cause = f"{size}: {name!r} is {schema[name]}"
        if spec.declares(name):
            raise SpecError(cause, ("source", "schema", name))
        if spec.window:
            raise SpecError(f"{cause}; use smaller windows", ("source", "window"))
        other = f", or {leave_out(name)}" if len(schema) > 1 else ""
        raise DataError(f"{path}: {cause}; save it as more and smaller rows{other}")
