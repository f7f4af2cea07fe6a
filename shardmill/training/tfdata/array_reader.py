"""Streaming .npy files, each by its own header."""

import math
import os
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import tensorflow as tf

from shardmill.core import locations
from shardmill.core.errors import DataError, SpecError
from shardmill.core.schema import FLOATS, INTEGERS
from shardmill.io.formats.numpy.npy import NpyHeader, read_header
from shardmill.io.storage import files
from shardmill.serving.raw_tensors import decode_numbers
from shardmill.training.epochs.spans import OPEN_FILES
from shardmill.training.tfdata.elements import TensorColumns
from shardmill.training.tfdata.reader import (
    BlockReader,
    Locator,
    SpanTable,
    block_ranges,
    read_blocks,
)
from shardmill.training.tfdata.remote import RemoteBytes, by_location

_FORTRAN_PASS_BYTES = 64 << 20
_SAMPLE_BYTES = 4 << 10


@dataclass(frozen=True)
class ArrayFile:
    """A `.npy` file whose header has been read and checked."""

    file: files.File
    header: NpyHeader
    sample: int  # The checksum of its first values, which tells it from a file of the same size.

    @property
    def path(self) -> str:
        return self.file.path

    @classmethod
    def open(cls, file: files.File) -> "ArrayFile":
        if file.encoding:
            raise SpecError(
                f"{file.path} is stored with {file.encoding}, so no part of it can be read alone; "
                "download it with `gcloud storage cp`, and load the copy"
            )
        with files.open_file(file.path) as stream:
            header = read_header(stream, file.path)
            sample = zlib.crc32(stream.read(_SAMPLE_BYTES))
        if header.dtype.name not in (*INTEGERS, *FLOATS):
            raise DataError(f"{file.path} has dtype {header.dtype}; load_npy reads real numbers")
        if file.size < header.file_bytes:
            raise DataError(
                f"{file.path} is truncated: it has {file.size:,} bytes, and its shape "
                f"{header.shape} needs {header.file_bytes:,}"
            )
        return cls(file, header, sample)


class ArrayColumn:
    """The files of one column, which must agree only in the shape of a row."""

    def __init__(self, arrays: list[ArrayFile]) -> None:
        self.arrays = arrays
        self._remote = RemoteBytes(array.file for array in arrays)
        # An empty shard is often saved as np.array([]), whatever the others hold.
        filled = [array for array in arrays if array.header.shape[0]] or arrays[:1]
        self.shape = filled[0].header.shape[1:]
        for array in filled:
            if array.header.shape[1:] != self.shape:
                raise DataError(
                    f"{array.path} has rows of shape {array.header.shape[1:]}, but "
                    f"{filled[0].path} has {self.shape}"
                )
        if 0 in self.shape:
            raise DataError(f"{filled[0].path} has rows of shape {self.shape}, with no values")
        self._forms = list(dict.fromkeys(_form(array) for array in filled))
        self.dtype = tf.as_dtype(np.result_type(*(dtype.name for dtype, _ in self._forms)))

    def locators(self, spans: SpanTable) -> Locator:
        headers = [array.header for array in self.arrays]
        size = spans.pick([array.file.size for array in self.arrays])
        offset = spans.pick([header.data_offset for header in headers])
        row_bytes = spans.pick([header.row_bytes for header in headers])
        forms = [self._forms.index(_form(a)) if a.header.shape[0] else 0 for a in self.arrays]
        return {
            "path": spans.paths([array.path for array in self.arrays]),
            "form": spans.pick(forms, np.int32),
            "ranges": block_ranges(spans, size, offset, row_bytes),
            "rows": (spans.starts, spans.starts + spans.rows),
            "stripes": (
                spans.pick([header.shape[0] * header.dtype.itemsize for header in headers]),
                offset,
                size - spans.pick([header.file_bytes for header in headers]),
            ),
        }

    def read(self, locator: Locator, spans: SpanTable) -> tf.data.Dataset:
        """Blocks of exactly `spans.block_rows` rows, but for the last, so that columns align."""
        opened = {**locator, "path": spans.unstamp(locator["path"])}

        def read_from(is_remote: bool) -> tf.data.Dataset:
            readers = [partial(self._read_form, opened, is_remote, *form) for form in self._forms]
            return tf.switch_case(opened["form"], readers) if readers[1:] else readers[0]()

        blocks = by_location(
            (array.path for array in self.arrays),
            locator["path"],
            local=lambda: read_from(is_remote=False),
            remote=lambda: read_from(is_remote=True),
        )
        return blocks.rebatch(spans.block_rows)

    def _read_form(
        self, locator: Locator, is_remote: bool, dtype: np.dtype, is_fortran: bool
    ) -> tf.data.Dataset:
        def decode(data: tf.Tensor) -> tf.Tensor:
            numbers = decode_numbers(
                data, tf.as_dtype(dtype.name), little_endian=dtype.str[0] != ">"
            )
            widened = tf.cast(numbers, self.dtype)
            if dtype.kind in "iu" and dtype.itemsize == 8 and self.dtype.is_floating:
                advice = "holds an integer that float64 would round; save all files in one dtype"
                is_exact = tf.reduce_all(tf.cast(widened, numbers.dtype) == numbers)
                tf.debugging.Assert(is_exact, [locator["path"], advice])
            return widened

        if not is_fortran:
            read = self._remote.blocks if is_remote else read_blocks
            blocks = read(locator["path"], locator["ranges"])
            return blocks.map(lambda block: tf.reshape(decode(block), [-1, *self.shape]))

        # Each position in a row is one stripe of the file, and TensorFlow cannot seek. So every
        # pass runs through all the stripes, and keeps a range of rows from each.
        width, (first, end) = math.prod(self.shape), locator["rows"]
        pass_rows = max(_FORTRAN_PASS_BYTES // (width * dtype.itemsize), 1)

        def one_pass(start: tf.Tensor) -> tf.data.Dataset:
            wanted = start * dtype.itemsize, tf.minimum(end - start, pass_rows) * dtype.itemsize
            if is_remote:
                return self._remote_stripes(locator, width, *wanted).batch(width)
            stripes = tf.data.FixedLengthRecordDataset(locator["path"], *locator["stripes"])
            return stripes.map(lambda stripe: tf.strings.substr(stripe, *wanted)).batch(width)

        passes = tf.data.Dataset.range(first, end, pass_rows).flat_map(one_pass)
        return passes.map(
            lambda stripes: tf.transpose(tf.reshape(decode(stripes), [*self.shape[::-1], -1]))
        )

    def _remote_stripes(
        self, locator: Locator, count: int, skipped: tf.Tensor, size: tf.Tensor
    ) -> tf.data.Dataset:
        """The same `size` bytes of each stripe, at one request each."""
        stripe_bytes, data_offset, _ = locator["stripes"]

        def read(stripe: tf.Tensor) -> tf.Tensor:
            start = data_offset + stripe * stripe_bytes + skipped
            return self._remote.read(locator["path"], start, start + size, start + size)

        return tf.data.Dataset.range(count).map(read, OPEN_FILES)


def _form(array: ArrayFile) -> tuple[np.dtype, bool]:
    return array.header.dtype, array.header.fortran_order


class ArrayReader(BlockReader):
    """Reads aligned columns of `.npy` files, and transforms each slab of them."""

    def __init__(
        self, columns: dict[str, ArrayColumn], transform: Callable[[TensorColumns], TensorColumns]
    ) -> None:
        (first_name, first), *others = columns.items()
        for name, other in others:
            if len(other.arrays) != len(first.arrays):
                raise SpecError(
                    f"{name!r} has {len(other.arrays)} files, but {first_name!r} has "
                    f"{len(first.arrays)}; files are paired in sorted order"
                )
            for array, partner in zip(first.arrays, other.arrays, strict=True):
                if array.header.shape[0] != partner.header.shape[0]:
                    raise DataError(
                        f"{partner.path} has {partner.header.shape[0]:,} rows, but its pair "
                        f"{array.path} has {array.header.shape[0]:,}"
                    )
        self.file_rows = [array.header.shape[0] for array in first.arrays]
        self.file_paths = [array.path for array in first.arrays]
        aligned = list(zip(*(column.arrays for column in columns.values()), strict=True))
        self.file_samples = [[array.sample for array in arrays] for arrays in aligned]
        self.file_marks = [
            [(os.path.basename(array.path), array.file.size) for array in arrays]
            for arrays in aligned
        ]
        self.row_bytes = sum(math.prod(c.shape) * c.dtype.size for c in columns.values())
        self.reads_in_parallel = not locations.is_local(first.arrays[0].path)
        self._columns = columns
        self._transform = transform

    def locators(self, spans: SpanTable) -> Locator:
        return {name: column.locators(spans) for name, column in self._columns.items()}

    def read(self, locator: Locator, spans: SpanTable) -> tf.data.Dataset:
        blocks = {name: column.read(locator[name], spans) for name, column in self._columns.items()}
        return tf.data.Dataset.zip(blocks)

    def decode(self, slab: TensorColumns) -> TensorColumns:
        return self._transform(slab)
