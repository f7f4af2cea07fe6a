"""What the feed needs from a file format, and the block reading that formats share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from shardmill.training.tfdata.elements import TensorColumns, mask_rows, row_count, take_rows

_READ_BYTES = 64 << 10
OTHER_ROWS = (
    "this checkpoint is of other rows: the files or the worker differ. After an append, load with "
    "`partitions` set to those that it began with, or with the same .npy files; otherwise restore "
    "the model without the iterator"
)


Locator = dict[str, Any]  # What a reader needs to know about one span, as tensors.


@dataclass(frozen=True)
class SpanTable:
    """Ranges of rows, one for each file that is read, and the most rows in a block.

    A checkpoint holds the paths of the open files, and a restored iterator opens them again. So
    each path carries a stamp, which shows whether the checkpoint's places still mean the same rows.
    """

    files: np.ndarray  # Indices into `BlockReader.file_rows`.
    starts: np.ndarray
    rows: np.ndarray
    block_rows: int
    digest: int  # Of the ranges, and of the files' contents.

    def pick(self, by_file: Sequence[Any], dtype: Any = np.int64) -> np.ndarray:
        return np.array(by_file, dtype)[self.files]

    def paths(self, by_file: Sequence[str]) -> tf.Tensor:
        """The stamped path of each span."""
        return tf.constant(self.stamp + self.pick(by_file, object), tf.string)

    @property
    def stamp(self) -> str:
        return f"{self.digest}\n"

    @staticmethod
    def has_stamp(path: tf.Tensor) -> tf.Tensor:
        return tf.strings.regex_full_match(path, r"(?s)\d+\n.*")

    def unstamp(self, stamped: tf.Tensor) -> tf.Tensor:
        """The path, if its stamp is that of these spans. Releases before 0.3 saved no stamp."""
        path = tf.strings.regex_replace(stamped, r"^\d+\n", "")
        fits = (stamped == self.stamp + path) | (stamped == path)
        with tf.control_dependencies([tf.debugging.Assert(fits, [OTHER_ROWS])]):
            return tf.identity(path)


@dataclass(frozen=True)
class Permutation:
    """The order of one slab's rows.

    Drawing a permutation costs as much as applying it. So one is `drawn` for all slabs, of the most
    rows that they can have, and each slab rotates its values by a random `turn`.
    """

    drawn: np.ndarray
    turn: Any

    def apply(self, rows: Any) -> Any:
        most = len(self.drawn)
        order = (self.drawn + tf.cast(self.turn % most, tf.int32)) % most
        return take_rows(rows, mask_rows(order, order < row_count(rows)))


class BlockReader(ABC):
    """Reads one file format: files -> blocks -> slabs of rows -> batches of columns.

    A format does its work in whichever of `read`, `decode` and `parse` is cheapest for it.
    """

    file_paths: list[str]
    file_rows: list[int]
    file_marks: list[Any]  # For each file, plain values that change when its rows do.
    file_samples: list[Any] | None = None  # Digests of some rows, where the marks have no checksum.
    row_bytes: int  # On average.
    reads_in_parallel = True
    must_parse = False  # Whether `parse` has work to do. Its ragged results cannot be rebatched.

    @abstractmethod
    def locators(self, spans: SpanTable) -> Locator:
        """The locators of all spans, stacked.

        Work that is done here needs no ops, and each op delays the start of every epoch.
        """

    @abstractmethod
    def read(self, locator: Locator, spans: SpanTable) -> tf.data.Dataset:
        """The blocks of one span, in order."""

    def join(self, blocks: tf.data.Dataset, count: int, block_rows: int) -> tf.data.Dataset:
        """Slabs of at most `count * block_rows` rows."""
        return blocks.rebatch(count * block_rows)

    def decode(self, slab: Any) -> Any:
        """A slab as dense tensors with one row for each record."""
        return slab

    def decode_permuted(self, slab: Any, permutation: Permutation) -> Any:
        return permutation.apply(self.decode(slab))

    def parse(self, rows: Any) -> TensorColumns:
        """Rows of a decoded slab as columns."""
        return rows


def block_ranges(spans: SpanTable, file_bytes: Any, data_offset: Any, row_bytes: Any) -> Locator:
    """Where the blocks lie, if rows are of equal size. The arguments go by span."""
    # The short block goes first, because TensorFlow reaches an offset by reading up to it.
    short_rows = (spans.rows - 1) % spans.block_rows + 1
    start = data_offset + spans.starts * row_bytes
    middle, end = start + short_rows * row_bytes, start + spans.rows * row_bytes
    return {
        "short": (start, middle - start, file_bytes - middle),
        "full": (middle, np.zeros_like(start) + spans.block_rows * row_bytes, file_bytes - end),
    }


def read_blocks(path: tf.Tensor, ranges: Locator) -> tf.data.Dataset:
    """One string for each block."""
    short, full = (
        read_strings(
            tf.raw_ops.FixedLengthRecordDataset,
            path,
            header_bytes=header,
            record_bytes=block,
            footer_bytes=footer,
        )
        for header, block, footer in (ranges["short"], ranges["full"])
    )
    return short.concatenate(full)


def read_strings(op: Any, path: tf.Tensor, **arguments: Any) -> tf.data.Dataset:
    """Run a reading op bare. Its Python class adds a dataset that slows the start and each read."""
    variant = op(filenames=path, buffer_size=_READ_BYTES, **arguments)
    return tf.data.experimental.from_variant(variant, tf.TensorSpec((), tf.string))
