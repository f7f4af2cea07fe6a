"""Parquet files, and their arrays as the columns that a spec asks for.

A piece is a range of row groups, and only the wanted columns are fetched.
"""

import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count, pairwise, repeat

import numpy as np
import pyarrow as pa

from shardmill.core.errors import DataError
from shardmill.core.schema import Schema, is_within
from shardmill.io.formats.arrow import nested, scalars
from shardmill.io.formats.arrow.decoder import Arrays, ArrowDecoder, blanks, conversions
from shardmill.io.formats.arrow.row_groups import DamageError, RowGroups, open_row_groups
from shardmill.io.formats.bad_records import BadRecord, leave_out
from shardmill.io.formats.format import (
    RECORD_BITS,
    Chunk,
    Format,
    Input,
    Piece,
    ReadRequest,
)
from shardmill.io.formats.text.values import EMPTY
from shardmill.io.formats.uneven import stem_of
from shardmill.io.storage import files
from shardmill.spec.source import SourceSpec

_log = logging.getLogger(__name__)
_MAGIC = b"PAR1"
_SAMPLE_ROWS, _SAMPLE_BYTES = 1000, 64 << 20


@dataclass(frozen=True)
class _GroupsPiece(Piece):
    """Some row groups, or a share of their rows. The rows before that share are decoded in vain."""

    rows: int
    share: range = range(1 << RECORD_BITS)  # Of records.

    def divided(self, parts: int) -> list[Piece]:
        if (parts := min(parts, self.rows)) < 2:
            return [self]
        bounds = [self.first_record + self.rows * part // parts for part in range(parts + 1)]
        size = self.size // parts
        return [replace(self, size=size, share=range(*share)) for share in pairwise(bounds)]


class ParquetFormat(Format):
    sampled_files = 256
    stores_conversions = True

    def __init__(self, spec: SourceSpec) -> None:
        super().__init__(spec)
        self._decoder = ArrowDecoder(spec)

    def schema(self, source: Input, sample_bytes: int) -> Schema:
        arrays: Arrays = {}
        with suppress(DamageError), open_row_groups(source.path) as file:
            tops = self._leaves_by_top(file.fields, source)
            arrays = {name: array for leaves in tops.values() for name, array in leaves.items()}
            fields = {field.name: field for field in file.fields}
            for top, leaves in tops.items():
                self.conversions |= conversions(fields[top], leaves)
            lists = [
                top for top, leaves in tops.items() if any(map(self._has_lists, leaves.items()))
            ]
            if lists and file.metadata.num_rows:  # Only the values can show a fixed length.
                first = next(at for at in count() if file.metadata.row_group(at).num_rows)
                rows = min(_SAMPLE_ROWS, file.batching(first, lists, _SAMPLE_BYTES)[0])
                arrays |= nested.leaves(next(file.batches(rows, lists)))
        if source.stored and source.stored.table:
            arrays = _as_in_table(arrays, source.stored.table)
        schema = {}
        for name, array in arrays.items():
            if kind := nested.infer_type(array):
                is_float = nested.needs_nan(array)
                schema[name] = replace(kind, dtype="float64") if is_float else kind
                self._decoder.check_unit(name, array.type, source.path)
            elif self.spec.ignores(name):
                schema[name] = EMPTY
            else:
                self.unsupported[name] = str(array.type)
        return schema

    def settle(self, schemas: dict[str, Schema]) -> dict[str, Schema]:
        if self.unsupported:
            _log.warning("The input has %s.", _describe_unsupported(self.unsupported))
        return schemas

    def cut(self, source: Input, piece_bytes: int) -> list[Piece]:
        pieces: list[Piece] = []
        try:
            with open_row_groups(source.path) as file:
                groups = [file.metadata.row_group(i) for i in range(file.metadata.num_row_groups)]
        except DamageError:
            return [_GroupsPiece(source, 0, 0, 0, source.size, 0)] if source.size else []
        start = first = rows = size = 0
        for index, group in enumerate(groups):
            rows, size = rows + group.num_rows, size + group.total_byte_size
            # A short last group stays with the one before it, so that the pieces are alike.
            is_near_end = 4 * (file.metadata.num_rows - rows) < rows - first
            if (size >= piece_bytes and not is_near_end) or index == len(groups) - 1:
                stored = source.size * (rows - first) // max(file.metadata.num_rows, 1)
                pieces.append(_GroupsPiece(source, start, index + 1, first, stored, rows - first))
                start, first, size = index + 1, rows, 0
        return pieces

    def read(self, piece: Piece, request: ReadRequest) -> Iterator[Chunk]:
        """The piece's rows. Damage costs the rest of its row group, or in the footer the file."""
        assert isinstance(piece, _GroupsPiece)
        path, group, group_start = piece.input.path, piece.start, piece.first_record
        while True:
            record, rows = group_start, None
            try:
                with open_row_groups(path) as file:
                    names = self._stored_names(file.fields, request, piece.input)
                    while group < piece.stop:
                        rows = file.metadata.row_group(group).num_rows
                        record = max(group_start, piece.share.start)
                        stop = min(group_start + rows, piece.share.stop)
                        own = range(record - group_start, stop - group_start)
                        for length, arrays, exact in self._batches(
                            file, group, own, names, request
                        ):
                            records = np.arange(record, record + length)
                            yield self._decoder.chunk(arrays, exact, records, path, request)
                            record += length
                        group, group_start = group + 1, group_start + rows
                return
            except DamageError as error:
                lost = None if rows is None else stop - record
                request.reject(_damage(piece.input, record, lost, error))
                if rows is None:
                    return
                group, group_start = group + 1, group_start + rows

    def decoded_bytes(self, source: Input, request: ReadRequest) -> int:
        with suppress(DamageError), open_row_groups(source.path) as file:
            return file.decoded_bytes(self._stored_names(file.fields, request, source))
        return source.size

    def _leaves_by_top(self, fields: pa.Schema, source: Input) -> dict[str, Arrays]:
        """For each top-level column, the flat ones that it gives, with no rows."""
        if source.stored and source.stored.table:
            names = set(source.stored.table.names)
            fields = pa.schema(field for field in fields if field.name in names)
        return {
            field.name: nested.leaves(pa.record_batch([pa.nulls(0, field.type)], [field.name]))
            for field in fields
            if not field.name.startswith("__index_level_")  # pandas would not show its row labels.
        }

    def _has_lists(self, leaf: tuple[str, pa.Array]) -> bool:
        kind = nested.infer_type(leaf[1])
        return bool(kind and (kind.is_list or not kind.width)) and not self.spec.ignores(leaf[0])

    def _stored_names(self, fields: pa.Schema, request: ReadRequest, source: Input) -> list[str]:
        """The file's top-level columns that hold the wanted ones. Refuses to lose any other."""
        names = []
        lost: Arrays = {}
        stems = set(map(stem_of, request.columns))
        for top, leaves in self._leaves_by_top(fields, source).items():
            blank = blanks(leaves, request)
            lost |= {n: a for n, a in leaves.items() if request.would_lose(n) and n not in blank}
            if any(name in request.columns or name in stems for name in leaves) or any(
                is_within(name, outer) for outer in blank for name in request.columns
            ):
                names.append(top)
        if kinds := {
            n: str(array.type) for n, array in lost.items() if not nested.infer_type(array)
        }:
            raise DataError(f"{source.path} has {_describe_unsupported(kinds)}")
        request.check_columns(lost, source.path)
        return names

    def _batches(
        self, file: RowGroups, group: int, own: range, names: list[str], request: ReadRequest
    ) -> Iterator[tuple[int, Arrays, Arrays]]:
        """For some rows of a group: each batch's length, its columns, and its INT96 times in ns."""
        if not own:
            return
        widest = request.batch_bytes // (8 * sum(k.width for k in request.columns.values()) or 1)
        step, coded = file.batching(group, names, request.batch_bytes)
        step = max(1, min(step, widest))
        if not names:
            yield from ((min(step, own.stop - start), {}, {}) for start in own[::step])
            return
        int96, start = file.int96_names(names), 0
        exact = file.nanosecond_batches(step, int96, group) if int96 else repeat(pa.table({}))
        for batch, times in zip(file.batches(step, names, [group], coded), exact, strict=False):
            kept = slice(max(own.start - start, 0), own.stop - start)
            start += batch.num_rows
            if length := batch[kept].num_rows:
                yield length, nested.leaves(batch[kept]), nested.leaves(times[kept])
            if start >= own.stop:
                return


def _as_in_table(arrays: Arrays, table: pa.Schema) -> Arrays:
    """A file's sample in its table's columns and types. Only lists need their values."""
    described = nested.leaves(table.empty_table())
    for name, empty in described.items():
        if name in arrays and nested.item_type(empty.type) != empty.type:
            described[name] = arrays[name]
        elif nested.item_type(empty.type) != empty.type:  # The files that have it give its shape.
            described[name] = pa.array([], pa.list_(pa.list_(nested.item_type(empty.type))))
        elif name in arrays and scalars.is_moment(arrays[name].type):  # They keep their unit.
            described[name] = arrays[name]
    return described


def _damage(source: Input, record: int, lost: int | None, error: DamageError) -> BadRecord:
    """The bad record for `lost` rows, or for a file whose footer cannot be read."""
    detail = f"{'all its' if lost is None else lost} rows cannot be read: {error}"
    bad = BadRecord(source.path, record, None, "damaged file", detail)
    if lost is not None:
        return replace(bad, count=max(lost, 1))
    with files.open_content(source.path) as stream:
        stream.seek(max(0, stream.seek(0, os.SEEK_END) - len(_MAGIC)))
        return replace(bad, lost_bytes=source.size, is_cut=stream.read() != _MAGIC)


def _describe_unsupported(types: dict[str, str]) -> str:
    listed = ", ".join(f"{name!r} ({kind})" for name, kind in types.items())
    what = "a column whose type is" if len(types) == 1 else "columns whose types are"
    return f"{what} not supported: {listed}; {leave_out(*types)}"
