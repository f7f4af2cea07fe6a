"""`.npy` files, alone (the column `x`) or aligned."""

from collections.abc import Iterator
from contextlib import ExitStack
from itertools import pairwise
from typing import BinaryIO

import numpy as np

from shardmill.columns import Column
from shardmill.errors import DataError
from shardmill.io import files
from shardmill.io.bad_records import BadRecord
from shardmill.io.files import File
from shardmill.io.npy import Header, read_header, read_rows
from shardmill.io.sources.format import Chunk, Format, Input, Piece, Request
from shardmill.schema import Schema


class NpyFormat(Format):
    aligns = True
    is_costly = False

    def schema(self, source: Input) -> Schema:
        schema = {}
        with ExitStack() as stack:
            for name, (file, _, header) in self._open(source, stack).items():
                if header.shape == (0,):
                    continue  # np.array([]) says nothing of the rows that it lacks.
                try:
                    sample = np.empty((0, *header.shape[1:]), header.dtype)
                    schema[name] = Column.from_numpy(sample).type
                except DataError as error:
                    raise DataError(f"{file.path}: {error}") from None
        return schema

    def cut(self, source: Input, piece_bytes: int) -> list[Piece]:
        with ExitStack() as stack:
            arrays = self._open(source, stack).values()
        rows = min(_whole_rows(file, header) for file, _, header in arrays)
        count = max(1, min(rows, round(source.size / piece_bytes)))
        bounds = [rows * index // count for index in range(count + 1)]
        bounds[-1] = next(iter(arrays))[2].shape[0]
        return [Piece(source, a, b, a, source.size // count) for a, b in pairwise(bounds)]

    def read(self, piece: Piece, request: Request) -> Iterator[Chunk]:
        with ExitStack() as stack:
            arrays = self._open(piece.input, stack)
            stop = piece.stop
            for file, _, header in arrays.values():
                if (whole := _whole_rows(file, header)) < stop:
                    stop, offset = whole, header.data_offset + whole * header.row_bytes
                    detail = f"it has {file.size} bytes, and its header needs {header.file_bytes}"
                    request.reject(BadRecord(file.path, whole, offset, "truncated file", detail))
            wanted = {name: arrays[name][1:] for name in request.columns if name in arrays}
            # Count 8 bytes a value, which is what arithmetic and hashing make of it.
            row_bytes = sum(
                header.row_bytes * max(1, 8 // (header.dtype.itemsize or 1))
                for _, header in wanted.values()
            )
            step = max(1, request.batch_bytes // max(row_bytes, 32))
            for start in range(piece.start, stop, step):
                end = min(start + step, stop)
                columns = {
                    name: Column.from_numpy(read_rows(stream, header, start, end))
                    for name, (stream, header) in wanted.items()
                }
                yield Chunk(columns, np.arange(start, end))

    def _open(self, source: Input, stack: ExitStack) -> dict[str, tuple[File, BinaryIO, Header]]:
        arrays = {}
        for name, file in zip(self.spec.arrays or ["x"], source.files, strict=True):
            stream = stack.enter_context(files.open_file(file.path))
            arrays[name] = file, stream, read_header(stream, file.path)
        (first, _, first_header), *others = arrays.values()
        for file, _, header in arrays.values():
            if file.size > header.file_bytes:
                raise DataError(
                    f"{file.path} has {file.size - header.file_bytes} bytes after its array, "
                    "as when np.save is called twice on one open file; save one array per file"
                )
        for file, _, header in others:
            if header.shape[0] != first_header.shape[0]:
                raise DataError(
                    f"{first.path} has {first_header.shape[0]} rows, "
                    f"but {file.path}, which is aligned with it, has {header.shape[0]}"
                )
        return arrays


def _whole_rows(file: File, header: Header) -> int:
    if file.size >= header.file_bytes:
        return header.shape[0]
    return 0 if header.fortran_order else (file.size - header.data_offset) // header.row_bytes
