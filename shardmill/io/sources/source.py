"""A spec's inputs as one table: its schema, its pieces, and their rows."""

from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from shardmill.columns import Column
from shardmill.errors import DataError
from shardmill.io import files
from shardmill.io.bad_records import Reject, fail
from shardmill.io.sources.format import Chunk, Format, Input, Piece, Request
from shardmill.io.sources.listing import list_inputs
from shardmill.io.sources.registry import choose_format
from shardmill.io.sources.spec import SourceSpec
from shardmill.io.sources.unify import conform, unify
from shardmill.schema import MAX_COLUMNS, ROW_ID, SPLIT, ColumnType, Schema

_SAMPLED_FILES = 64
_RECORD_BITS = 40


@dataclass(frozen=True)
class Source:
    """Small enough to send to every worker: it does not hold the list of inputs."""

    format: Format
    schema: Schema
    origins: dict[str, str]  # Where each column's type was seen.
    derived: frozenset[str] = frozenset()  # Columns made from a file's name or place.

    @classmethod
    def open(cls, spec: SourceSpec) -> tuple["Source", list[Input]]:
        """List the inputs, and infer the schema from a sample of them."""
        inputs = list_inputs(spec)
        reader = choose_format(spec, [file.path for source in inputs for file in source.files])
        filled = [source for source in inputs if source.size] or inputs
        picks = np.unique(np.linspace(0, len(filled) - 1, _SAMPLED_FILES).round().astype(int))
        sample = [filled[pick] for pick in picks]
        with ThreadPoolExecutor(8) as pool:
            schemas = dict(zip(map(_name, sample), pool.map(reader.schema, sample), strict=True))
        declared = {name: ColumnType.parse(text) for name, text in spec.types.items()}
        source = cls(reader, *unify(schemas, declared))
        if not source.schema:
            for piece in (piece for one in sample for piece in source.cut(one, one.size + 1)):
                list(source.read(piece, [], strict=True))  # Damage is the likelier cause.
            raise DataError(f"there are no rows in {inputs[0].path} or any other input")
        if len(source.schema) > MAX_COLUMNS:
            count = len(source.schema)
            raise DataError(f"{inputs[0].path} has {count} columns; the limit is {MAX_COLUMNS}")
        if reserved := source.schema.keys() & {ROW_ID, SPLIT}:
            raise DataError(f"{inputs[0].path}: the column name {reserved.pop()!r} is reserved")
        return source, inputs

    def cut(self, source: Input, piece_bytes: int) -> Iterable[Piece]:
        _check_unchanged(source)
        return self.format.cut(source, piece_bytes)

    def read(
        self, piece: Piece, names: Collection[str], *, strict: bool = False, reject: Reject = fail
    ) -> Iterator[Chunk]:
        """The named columns, each with exactly its type in the schema."""
        request = Request({name: self.schema[name] for name in names}, self.schema, strict, reject)
        _check_unchanged(piece.input)
        try:
            for chunk in self.format.read(piece, request):
                if len(chunk.records):
                    columns = {name: self._conform(chunk, name, piece.input) for name in names}
                    yield replace(chunk, columns=columns)
        except Exception:
            _check_unchanged(piece.input)  # A file that was changed under us looks damaged.
            raise
        _check_unchanged(piece.input)

    def _conform(self, chunk: Chunk, name: str, source: Input) -> Column:
        wanted = self.schema[name]
        if name not in chunk.columns:
            return Column.missing(wanted, len(chunk.records))
        try:
            return conform(chunk.columns[name], wanted)
        except ValueError as error:
            raise DataError(
                f"column {name!r} is {wanted} in {self.origins[name]}, but "
                f"{chunk.columns[name].type} in {_name(source)}, and {error}; "
                "if one type can hold both, declare it under source.schema"
            ) from None


def row_ids(source: Input, chunk: Chunk) -> NDArray[np.uint64]:
    """An id for each row that is unique in the run, and the same however the input is cut."""
    return chunk.records.astype(np.uint64) | np.uint64(source.ordinal << _RECORD_BITS)


def _name(source: Input) -> str:
    return " + ".join(file.path for file in source.files)


def _check_unchanged(source: Input) -> None:
    for file in source.files:
        try:
            if files.system(file.path).stat(file.path) == file:
                continue
        except FileNotFoundError:
            pass
        raise DataError(f"{file.path} changed while the job was running; run it again")
