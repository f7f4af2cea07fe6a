"""The memory that allocators keep for the next batch, and which a large table cannot use."""

import ctypes
import platform

import pyarrow as pa

_LARGE_BYTES = 64 << 20  # For less, it does not pay to fault the batches' memory in again.


def make_room(size: int) -> None:
    """Return free memory to the system, if something of so many bytes is about to be built."""
    if size > _LARGE_BYTES:
        pa.default_memory_pool().release_unused()
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)
