"""Image files, still encoded, each labelled with the name of its folder."""

import posixpath
import re
from collections.abc import Iterator

import numpy as np

from shardmill.core.columns import Column, Texts
from shardmill.core.errors import SpecError
from shardmill.core.schema import ColumnType, Schema
from shardmill.io.formats.bad_records import BadRecord
from shardmill.io.formats.format import Chunk, Format, Input, Piece, Request
from shardmill.io.formats.shaping import text_column
from shardmill.io.formats.tfrecord.framing import MAX_RECORD_BYTES
from shardmill.io.storage import files
from shardmill.io.storage.files import File

_SIGNATURE = re.compile(rb"\xff\xd8\xff|\x89PNG\r\n|GIF8[79]a|BM|RIFF....WEBP", re.DOTALL)
_SIGNATURE_BYTES = 12


class ImageFormat(Format):
    """A piece is a range of an input's files."""

    row_is_file = True
    derived = frozenset({"label"})

    def schema(self, source: Input, sample_bytes: int) -> Schema:
        if self.spec.window:
            raise SpecError("images have no rows to cut into windows", ("source", "window"))
        return {"image": ColumnType("bytes"), "label": ColumnType("bytes")}

    def cut(self, source: Input, piece_bytes: int) -> Iterator[Piece]:
        for span, size in _spans(source.files, range(len(source.files)), piece_bytes):
            yield Piece(source, span.start, span.stop, span.start, size)

    def read(self, piece: Piece, request: Request) -> Iterator[Chunk]:
        members, is_wanted = piece.input.files, "image" in request.columns
        label = text_column([posixpath.basename(posixpath.dirname(piece.input.path))])
        for span, _ in _spans(members, range(piece.start, piece.stop), request.batch_bytes):
            images = {record: _read(members[record], is_wanted, request) for record in span}
            sound = {record: image for record, image in images.items() if image is not None}
            columns = {
                "image": Column("bytes", Texts.from_list(list(sound.values()))),
                "label": label.take(np.zeros(len(sound), np.int64)),
            }
            yield Chunk(columns, np.array(list(sound), np.int64))


def _spans(members: tuple[File, ...], whole: range, limit: int) -> Iterator[tuple[range, int]]:
    start, size = whole.start, 0
    for index in whole:
        size += members[index].size
        if size >= limit or index == whole[-1]:
            yield range(start, index + 1), size
            start, size = index + 1, 0


def _read(file: File, whole: bool, request: Request) -> bytes | None:
    if file.size > MAX_RECORD_BYTES:
        detail = f"it has {file.size} bytes, and the limit is {MAX_RECORD_BYTES}"
        request.reject(BadRecord(file.path, 0, 0, "record too large", detail))
        return None
    with files.open_file(file.path) as stream:
        content = stream.read(file.size if whole else _SIGNATURE_BYTES)
        if _SIGNATURE.match(content):
            return content
        detail = "it is not a JPEG, PNG, GIF, BMP or WebP image" if content else "it is empty"
        content += stream.read()
    request.reject(BadRecord(file.path, 0, 0, "malformed record", detail, content))
    return None
