"""A spec's inputs as one table: its schema, its pieces, and their rows."""

from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from shardmill.core import locations
from shardmill.core.columns import Column
from shardmill.core.errors import DataError, SpecError, did_you_mean
from shardmill.core.schema import MAX_COLUMNS, ROW_ID, SPLIT, ColumnType, Schema
from shardmill.io.formats.bad_records import Reject, fail
from shardmill.io.formats.format import Chunk, Format, Input, Piece, Request
from shardmill.io.formats.unify import conform, unify
from shardmill.io.sources.listing import list_inputs
from shardmill.io.sources.name_columns import NameColumns
from shardmill.io.sources.windows import WindowPiece, read_windows, window_pieces, windowed_schema
from shardmill.io.storage import files
from shardmill.spec.source import SourceSpec

_SAMPLE_BYTES = 64 << 20  # Shared by the sampled files.
_RECORD_BITS = 40


@dataclass(frozen=True)
class Source:
    """Small enough to send to every worker: it does not hold the list of inputs."""

    format: Format
    schema: Schema
    derived: frozenset[str]  # Columns made from a file's name or place.
    _stored: Schema  # The columns that the format reads, before any windows are cut.
    _origins: dict[str, str]  # Where each of their types was seen.

    @classmethod
    def open(cls, spec: SourceSpec) -> tuple["Source", list[Input]]:
        """List the inputs, and infer the schema from a sample of them."""
        reader, inputs = list_inputs(spec)
        declared = {name: ColumnType.parse(text) for name, text in spec.types.items()}
        named: Schema = {}
        if spec.pattern:
            paths = [path for source in inputs for path in _named_paths(reader, source)]
            named = NameColumns(spec.pattern).schema(paths, declared)
        declared = {name: kind for name, kind in declared.items() if name not in named}
        stored, origins = _infer(reader, inputs, declared)
        for name in named.keys() & stored.keys():
            message = f"{origins[name]} already has a column {name!r}; choose another name"
            raise SpecError(message, ("source", "pattern"))
        schema = (windowed_schema(stored, spec.window) if spec.window else stored) | named
        if len(schema) > MAX_COLUMNS:
            count = len(schema)
            raise DataError(f"{inputs[0].path} has {count} columns; the limit is {MAX_COLUMNS}")
        if reserved := schema.keys() & {ROW_ID, SPLIT}:
            raise DataError(f"{inputs[0].path}: the column name {reserved.pop()!r} is reserved")
        return cls(reader, schema, reader.derived.union(named), stored, origins), inputs

    def cut(self, source: Input, piece_bytes: int) -> Iterable[Piece]:
        _check_unchanged(source)
        pieces = self.format.cut(source, piece_bytes)
        return list(window_pieces(list(pieces))) if self.format.spec.window else pieces

    def read(
        self, piece: Piece, names: Collection[str], *, strict: bool = False, reject: Reject = fail
    ) -> Iterator[Chunk]:
        """The named columns, each with exactly its type in the schema."""
        spec = self.format.spec
        wanted = {name: self._stored[name] for name in names if name in self._stored}
        request = Request(wanted, self._stored, strict, reject, spec.ignores)
        if spec.window:
            assert isinstance(piece, WindowPiece)
            chunks = read_windows(self._read_rows, piece, request, spec.window)
        else:
            chunks = self._read_rows(piece, request)
        named = {}
        if spec.pattern and len(wanted) < len(names):
            paths = _named_paths(self.format, piece.input)
            named = NameColumns(spec.pattern).columns(paths, self.schema)
        _check_unchanged(piece.input)
        try:
            for chunk in chunks:
                owners = chunk.records if self.format.row_is_file else np.zeros_like(chunk.records)
                columns = {
                    name: chunk.columns[name] if name in wanted else named[name].take(owners)
                    for name in names
                }
                yield replace(chunk, columns=columns)
        except Exception:
            _check_unchanged(piece.input)  # A file that was changed under us looks damaged.
            raise
        _check_unchanged(piece.input)

    def _read_rows(self, piece: Piece, request: Request) -> Iterator[Chunk]:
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
        try:
            return conform(chunk.columns[name], wanted)
        except ValueError as error:
            raise DataError(
                f"column {name!r} is {wanted} in {self._origins[name]}, but "
                f"{chunk.columns[name].type} in {_name(self.format, source)}, and {error}; "
                "if one type can hold both, declare it under source.schema"
            ) from None


def row_ids(source: Input, chunk: Chunk) -> NDArray[np.uint64]:
    """An id for each row that is unique in the run, and the same however the input is cut."""
    return chunk.records.astype(np.uint64) | np.uint64(source.ordinal << _RECORD_BITS)


def _infer(reader: Format, inputs: list[Input], declared: Schema) -> tuple[Schema, dict[str, str]]:
    filled = [source for source in inputs if source.size]
    picks = np.linspace(0, len(filled) - 1, min(len(filled), reader.sampled_files))
    sample = [filled[round(pick)] for pick in picks]
    # Threads hide latency. For a few local files, their buffers cost more than that saves.
    is_near = len(sample) <= 16 and locations.is_local(inputs[0].path)
    with ThreadPoolExecutor(1 if is_near else 8) as pool:
        found = pool.map(lambda one: reader.schema(one, _SAMPLE_BYTES // len(sample)), sample)
        schemas = {_name(reader, one): schema for one, schema in zip(sample, found, strict=True)}
    seen = {name: None for schema in schemas.values() for name in schema}
    schemas = {
        path: {name: kind for name, kind in schema.items() if not reader.spec.ignores(name)}
        for path, schema in schemas.items()
    }
    if not seen:  # Damage is the likelier cause, and reading names it.
        for piece in (piece for one in sample for piece in reader.cut(one, one.size + 1)):
            next(reader.read(piece, Request({}, declared, True, fail, reader.spec.ignores)), None)
        if not (sample and declared):
            raise DataError(f"there are no rows in {inputs[0].path} or any other input")
    elif reader.has_header and len(sample) == len(filled):
        for name in declared.keys() - seen.keys():
            message = f"no input has a column {name!r}; {did_you_mean(name, seen)}"
            raise SpecError(message, ("source", "schema", name))
    return unify(schemas, declared)


def _named_paths(reader: Format, source: Input) -> list[str]:
    return [file.path for file in source.files] if reader.row_is_file else [source.path]


def place_of(row_id: int) -> tuple[int, int]:
    """The input's ordinal and the record's number."""
    return divmod(row_id, 1 << _RECORD_BITS)


def _name(reader: Format, source: Input) -> str:
    return source.path if reader.row_is_file else " + ".join(file.path for file in source.files)


def _check_unchanged(source: Input) -> None:
    for file in source.files:
        try:
            if files.system(file.path).stat(file.path) == file:
                continue
        except FileNotFoundError:
            pass
        raise DataError(f"{file.path} changed while the job was running; run it again")
