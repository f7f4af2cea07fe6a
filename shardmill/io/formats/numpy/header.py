"""The `.npy` file format: its header, and ranges of rows."""

import ast
import math
import re
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy_format
from numpy.typing import NDArray

from shardmill.core.errors import DataError

_MAX_HEADER_BYTES = 1 << 20
# Python 2 wrote a shape as (2L, 3L). Quoted names are matched too, so that they keep their Ls.
_TEXT_OR_LONG = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")|(?<=\d)L""")


@dataclass(frozen=True)
class Header:
    dtype: np.dtype
    shape: tuple[int, ...]  # A 0-d array counts as one row.
    fortran_order: bool
    data_offset: int

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def file_bytes(self) -> int:
        return self.data_offset + self.shape[0] * self.row_bytes


def read_header(stream: BinaryIO, path: str, advice: str = "") -> Header:
    """Read a header of version 1, 2 or 3. NumPy has no public reader for the third.

    `advice` is another way out for an array of objects.
    """
    try:
        stream.seek(0)
        major, _ = npy_format.read_magic(stream)
        size = int.from_bytes(stream.read(2 if major == 1 else 4), "little")
        if not 1 <= major <= 3 or size > _MAX_HEADER_BYTES:
            raise ValueError(f"its header has version {major} and {size} bytes")
        text = stream.read(size).decode("utf-8" if major == 3 else "latin-1")
        fields = ast.literal_eval(_TEXT_OR_LONG.sub(r"\1", text))
        dtype = npy_format.descr_to_dtype(fields["descr"])
        shape = tuple(int(length) for length in fields["shape"]) or (1,)
        if min(shape) < 0:
            raise ValueError(f"its shape is {shape}")
        header = Header(dtype, shape, fields["fortran_order"] and len(shape) > 1, stream.tell())
    except (ValueError, SyntaxError, LookupError, TypeError, RecursionError) as error:
        raise DataError(f"{path} is damaged or is not a .npy file: {error}") from None
    if dtype.hasobject:
        raise DataError(
            f"{path} has dtype object, which holds pickles and is never loaded; "
            f"save it with a numeric or string dtype{advice}"
        )
    return header


def read_rows(stream: BinaryIO, header: Header, start: int, stop: int) -> NDArray[Any]:
    """Rows `start:stop`, which the file must be long enough to hold."""
    shape = (stop - start, *header.shape[1:])
    if not header.fortran_order:
        rows = np.empty(shape, header.dtype)
        _fill(stream, header.data_offset + start * header.row_bytes, rows)
        return rows
    # Each position in a row is one stripe of the file.
    stripes = np.empty((math.prod(shape[1:]), shape[0]), header.dtype)
    if shape[0] == header.shape[0]:
        _fill(stream, header.data_offset, stripes)
    else:
        for index, stripe in enumerate(stripes):
            item = index * header.shape[0] + start
            _fill(stream, header.data_offset + item * header.dtype.itemsize, stripe)
    return np.ascontiguousarray(stripes.reshape(shape[::-1]).T)


def _fill(stream: Any, offset: int, target: NDArray[Any]) -> None:
    if target.nbytes:
        stream.seek(offset)
        if stream.readinto(target.reshape(-1).view(np.uint8)) != target.nbytes:
            raise EOFError("the file ends before its last row")
