"""TFRecord files of `tf.train.Example`s: plain, gzip or zlib."""

from collections.abc import Iterator

import numpy as np

from shardmill.errors import DataError
from shardmill.io import files, tfrecord
from shardmill.io.bad_records import BadRecord
from shardmill.io.example_decoder import ExampleDecoder, infer_schema, max_records
from shardmill.io.sources.format import Chunk, Format, Input, Piece, Request
from shardmill.schema import Schema

_SAMPLE_BYTES = 1 << 20


class TFRecordFormat(Format):
    def schema(self, source: Input) -> Schema:
        def keep_looking(record: BadRecord) -> None:
            if (record.offset or 0) + len(record.content) > _SAMPLE_BYTES:
                raise _NoSampleError

        with files.open_file(source.path) as stream:
            blocks = tfrecord.read_frames(
                stream, source.path, keep_looking, stop=source.size, block_bytes=_SAMPLE_BYTES
            )
            try:
                frames = next(blocks, None)
                return infer_schema(frames.data, frames.starts, frames.stops) if frames else {}
            except _NoSampleError:
                return {}
            except DataError as error:
                raise DataError(f"{source.path}: {error}") from None

    def cut(self, source: Input, piece_bytes: int) -> list[Piece]:
        if source.size > piece_bytes:
            with files.open_file(source.path) as stream:
                if not tfrecord.is_compressed(stream):
                    ranges = tfrecord.cut(stream, source.size, piece_bytes)
                    return [Piece(source, a, b, first, b - a) for a, b, first in ranges]
        return list(super().cut(source, piece_bytes))

    def read(self, piece: Piece, request: Request) -> Iterator[Chunk]:
        path = piece.input.path
        decoder = ExampleDecoder(
            request.columns, known=request.known, strict=request.strict, raw=self.spec.raw
        )
        with files.open_file(path) as stream:
            for frames in tfrecord.read_frames(
                stream,
                path,
                request.reject,
                start=piece.start,
                stop=piece.stop,
                first_record=piece.first_record,
                block_bytes=request.batch_bytes,
                max_records=max_records(len(request.columns)),
            ):
                columns, faults = decoder.decode(frames.data, frames.starts, frames.stops)
                for row in sorted(faults):
                    request.reject(frames.bad(path, row, *faults[row]))
                rows = np.delete(np.arange(len(frames.starts)), list(faults))
                yield Chunk(columns, rows + frames.first_record, frames.offsets[rows])


class _NoSampleError(Exception):
    """The file's start is all damage, which reading it will report."""
