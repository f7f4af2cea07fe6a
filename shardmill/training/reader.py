"""What the feed needs from a file format, and the block reading that formats share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from shardmill.training.elements import Columns

_READ_BYTES = 64 << 10


@dataclass(frozen=True)
class Span:
    """Consecutive rows of one file, to be read in blocks of at most `block_rows`."""

    file: tf.Tensor  # An index into Reader.file_rows.
    start: tf.Tensor
    rows: tf.Tensor
    block_rows: int
    is_whole_file: bool  # Known while tracing, so that a reader can leave out steps.


class Reader(ABC):
    """Files -> blocks -> windows of rows -> batches of columns.

    A format decodes at whichever of `read`, `unpack` and `parse` is cheapest for it.
    """

    file_rows: list[int]
    row_bytes: int  # On average.
    reads_in_parallel = True
    must_parse = False  # Whether `parse` has work to do. Its ragged results cannot be rebatched.

    @abstractmethod
    def read(self, span: Span) -> tf.data.Dataset:
        """The span's blocks, in order."""

    def join(self, blocks: tf.data.Dataset, count: int, block_rows: int) -> tf.data.Dataset:
        """Windows of at most `count * block_rows` rows."""
        return blocks.rebatch(count * block_rows)

    def unpack(self, window: Any) -> Any:
        """A window as dense tensors with one row for each record."""
        return window

    def parse(self, rows: Any) -> Columns:
        """Rows of an unpacked window as columns."""
        return rows


def read_blocks(
    span: Span, path: tf.Tensor, file_bytes: tf.Tensor, data_offset: Any, row_bytes: Any
) -> tf.data.Dataset:
    """Rows of equal size, as one string for each block."""
    # The short block goes first, because TensorFlow reaches an offset by reading up to it.
    short_rows = (span.rows - 1) % span.block_rows + 1
    start = data_offset + span.start * row_bytes
    middle, end = start + short_rows * row_bytes, start + span.rows * row_bytes

    def between(first: tf.Tensor, last: tf.Tensor, rows: Any) -> tf.data.Dataset:
        return tf.data.FixedLengthRecordDataset(
            path, rows * row_bytes, first, file_bytes - last, buffer_size=_READ_BYTES
        )

    return between(start, middle, short_rows).concatenate(between(middle, end, span.block_rows))


def decode_numbers(data: tf.Tensor, dtype: tf.DType, *, little_endian: bool = True) -> tf.Tensor:
    """`tf.io.decode_raw`, for the unsigned types that it lacks too."""
    stand_in = {tf.uint32: tf.int32, tf.uint64: tf.int64}.get(dtype)
    numbers = tf.io.decode_raw(data, stand_in or dtype, little_endian)
    return tf.bitcast(numbers, dtype) if stand_in else numbers
