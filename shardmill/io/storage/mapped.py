"""Pickles whose large arrays are mapped into memory, so that all processes share one copy."""

import mmap
import pickle
from collections.abc import Iterable
from typing import Any, BinaryIO

import numpy as np

from shardmill.core import locations
from shardmill.io.storage import files

_SMALL_BYTES = 1 << 18
_ALIGNMENT = 64


def dump(value: Any, stream: BinaryIO) -> None:
    """Write the pickle's size, the pickle, and then each large array."""
    arrays: list[memoryview] = []

    def stays_inside(array: pickle.PickleBuffer) -> bool:
        if is_large := array.raw().nbytes > _SMALL_BYTES:
            arrays.append(array.raw())
        return not is_large

    rest = pickle.dumps(value, 5, buffer_callback=stays_inside)
    header = pickle.dumps((rest, [array.nbytes for array in arrays]), 5)
    stream.write(len(header).to_bytes(_ALIGNMENT, "little"))
    for content in (memoryview(header), *arrays):
        stream.write(content)
        stream.write(bytes(-len(content) % _ALIGNMENT))


def load(path: str) -> Any:
    """The value that `dump` wrote. A remote file is read whole.

    Large arrays are writable, as small ones are, and a page is copied only if it is written to.
    """
    if locations.is_local(path):
        with open(path, "rb") as stream:
            content = memoryview(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_COPY))
    else:
        content = memoryview(bytearray(files.read_bytes(path)))
    at = _ALIGNMENT

    def following(size: int) -> memoryview:
        nonlocal at
        start, at = at, at + size + -size % _ALIGNMENT
        return content[start : start + size]

    rest, sizes = pickle.loads(following(int.from_bytes(content[:_ALIGNMENT], "little")))
    return pickle.loads(rest, buffers=map(following, sizes))


def release(arrays: Iterable[np.ndarray]) -> None:
    """Hand back the pages of the files that some unchanged arrays are mapped from, if they are.

    The arrays stay valid, since reading one brings its pages in again.
    """
    for array in arrays:
        owner: Any = array
        while isinstance(owner, np.ndarray):
            owner = owner.base
        if isinstance(owner, memoryview) and isinstance(owner.obj, mmap.mmap):
            owner.obj.madvise(mmap.MADV_DONTNEED)
