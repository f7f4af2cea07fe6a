"""Parquet files. A piece is a range of row groups, and only the wanted columns are fetched."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.core.errors import DataError
from shardmill.core.schema import Schema
from shardmill.io.formats.arrow import nested
from shardmill.io.formats.bad_records import BadRecord, Faults
from shardmill.io.formats.format import Chunk, Format, Input, Piece, Request, sound_rows
from shardmill.io.storage import files

_SAMPLE_ROWS = 1000
_MAX_BATCH_ROWS = 1 << 16


class ParquetFormat(Format):
    sampled_files = 256

    def schema(self, source: Input, sample_bytes: int) -> Schema:
        arrays: dict[str, pa.Array] = {}
        with suppress(_DamageError), _open(source.path) as parquet:
            fields = parquet.schema_arrow
            arrays = nested.leaves(_no_rows(fields))
            lists = [field.name for field in fields if pa.types.is_nested(field.type)]
            if lists and parquet.metadata.num_rows:  # Only the values can show a fixed length.
                batches = parquet.iter_batches(_SAMPLE_ROWS, columns=lists, use_threads=False)
                arrays |= nested.leaves(next(batches))
        types = {name: nested.infer_type(array) for name, array in arrays.items()}
        return {name: kind for name, kind in types.items() if kind and not _is_row_label(name)}

    def cut(self, source: Input, piece_bytes: int) -> list[Piece]:
        pieces = []
        try:
            with _open(source.path) as parquet:
                groups = [parquet.metadata.row_group(i) for i in range(parquet.num_row_groups)]
        except _DamageError:
            return [Piece(source, 0, 0, 0, source.size)] if source.size else []
        start = first = rows = size = 0
        for index, group in enumerate(groups):
            rows, size = rows + group.num_rows, size + group.total_byte_size
            if size >= piece_bytes or index == len(groups) - 1:
                share = source.size * (rows - first) // max(parquet.metadata.num_rows, 1)
                pieces.append(Piece(source, start, index + 1, first, share))
                start, first, size = index + 1, rows, 0
        return pieces

    def read(self, piece: Piece, request: Request) -> Iterator[Chunk]:
        """Damage costs the rest of its row group, or the whole file if it is in the footer."""
        path, group, group_start = piece.input.path, piece.start, piece.first_record
        while True:
            record, rows = group_start, None
            try:
                with _open(path) as parquet:
                    names = _stored_names(parquet.schema_arrow, request, path)
                    while group < piece.stop:
                        rows = parquet.metadata.row_group(group).num_rows
                        for count, arrays in _batches(parquet, group, names, request):
                            yield _chunk(arrays, np.arange(record, record + count), path, request)
                            record += count
                        group, group_start = group + 1, group_start + rows
                return
            except _DamageError as error:
                lost = "all its" if rows is None else group_start + rows - record
                detail = f"{lost} rows cannot be read: {error}"
                request.reject(BadRecord(path, record, None, "damaged file", detail))
                if rows is None:
                    return
                group, group_start = group + 1, group_start + rows


def _no_rows(fields: pa.Schema) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays([pa.nulls(0, field.type) for field in fields], fields.names)


def _is_row_label(name: str) -> bool:
    """pandas saves its unnamed index under such a name, and would not show it as a column."""
    return name.startswith("__index_level_")


def _stored_names(fields: pa.Schema, request: Request, path: str) -> list[str]:
    """The file's top-level columns that hold the wanted ones."""
    empty, names = _no_rows(fields), []
    for index, name in enumerate(fields.names):
        if not _is_row_label(name):
            inner = nested.leaves(empty.select([index]))
            request.check_columns(inner, path)
            names += [name] if inner.keys() & request.columns.keys() else []
    return names


def _batches(
    parquet: pq.ParquetFile, group: int, names: list[str], request: Request
) -> Iterator[tuple[int, dict[str, pa.Array]]]:
    stored = parquet.metadata.row_group(group)
    row_bytes = max(
        stored.total_byte_size // max(stored.num_rows, 1),
        8 * sum(kind.width for kind in request.columns.values()),  # Encoding can hide most of it.
        1,
    )
    step = min(_MAX_BATCH_ROWS, max(1, request.batch_bytes // row_bytes))
    if not names:
        for start in range(0, stored.num_rows, step):
            yield min(step, stored.num_rows - start), {}
        return
    for batch in parquet.iter_batches(step, [group], names, use_threads=False):
        yield batch.num_rows, nested.leaves(batch)


def _chunk(arrays: dict[str, pa.Array], records: np.ndarray, path: str, request: Request) -> Chunk:
    wanted = {name: kind for name, kind in request.columns.items() if name in arrays}
    faults: Faults = {}
    for name, kind in wanted.items():
        faults = nested.misfits(name, arrays[name], kind) | faults
    request.reject_rows(faults, lambda row, *why: BadRecord(path, int(records[row]), None, *why))
    sound = sound_rows(len(records), faults)
    columns = {}
    for name, kind in wanted.items():
        try:
            columns[name] = nested.to_column(
                arrays[name].take(sound) if faults else arrays[name], kind
            )
        except (pa.ArrowException, DataError) as error:
            raise DataError(f"{path}: column {name!r} cannot be read as {kind}: {error}") from None
    return Chunk(columns, records[sound])


class _DamageError(Exception):
    """The bytes arrived, and are not sound Parquet."""


class _Watched(io.RawIOBase):
    """Arrow reports damage as an OSError, so a read that really failed must be told from it."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream, self.has_failed = stream, False

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._stream.seek(offset, whence)

    def read(self, size: Any = -1) -> bytes:
        try:
            return self._stream.read(size)
        except OSError:
            self.has_failed = True
            raise


@contextmanager
def _open(path: str) -> Iterator[pq.ParquetFile]:
    with files.open_content(path) as stream:
        watched = _Watched(stream)
        try:
            yield pq.ParquetFile(
                pa.PythonFile(watched, "r"),
                buffer_size=1 << 20,
                pre_buffer=False,
                page_checksum_verification=True,
            )
        except (OSError, pa.ArrowInvalid, UnicodeDecodeError) as error:
            if watched.has_failed:
                raise
            raise _DamageError(" ".join(str(error).split())) from None
