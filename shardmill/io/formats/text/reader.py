"""Text files: a line is a row. Alone they give the column `text`; aligned, a column each."""

from collections.abc import Iterator

import numpy as np
import pyarrow.compute as pc

from shardmill.core.columns import Column
from shardmill.core.schema import ColumnType, Schema
from shardmill.io.formats.bad_records import BadRecord
from shardmill.io.formats.format import Chunk, Input, Piece, Request
from shardmill.io.formats.text.lines import LineFormat
from shardmill.io.formats.text.text_files import as_strings


class TextFormat(LineFormat):
    aligns = True
    is_costly = False

    def schema(self, source: Input, sample_bytes: int) -> Schema:
        return dict.fromkeys(self.spec.arrays or ["text"], ColumnType("bytes"))

    def read(self, piece: Piece, request: Request) -> Iterator[Chunk]:
        """The lines. A blank one is a missing value, and a row without any value is no row."""
        names = self.spec.arrays or ["text"]
        for blocks in self.lines(piece, request.reject, request.batch_bytes):
            columns = {}
            bad: dict[int, BadRecord] = {}
            filled = np.zeros(len(blocks[0]), bool)
            for name, file, lines in zip(names, piece.input.files, blocks, strict=True):
                strings, faults = as_strings(lines.data, lines.bounds)
                bad |= {row: lines.bad(file.path, row, *fault) for row, fault in faults.items()}
                texts = Column.from_arrow(pc.ascii_rtrim_whitespace(strings)).values
                valid = np.diff(texts.buffers()[0]) > 0
                columns[name] = Column("bytes", texts, None if valid.all() else valid)
                filled |= valid
            for row in sorted(bad):
                request.reject(bad[row])
                filled[row] = False
            records = blocks[0].first_line + np.arange(len(filled))
            progress = sum(lines.progress for lines in blocks)
            yield Chunk(columns, records, blocks[0].offsets, progress).take(np.flatnonzero(filled))
