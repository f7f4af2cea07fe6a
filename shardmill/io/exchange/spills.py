"""Sorted blocks on local disk, from which any range of keys can be read back."""

import mmap
import os
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from shardmill.core.columns import offsets_of
from shardmill.core.kernels.compiler import Ints, Words
from shardmill.io.exchange import blocks
from shardmill.io.exchange.blocks import Block, sort_buffers


@dataclass(frozen=True)
class Run:
    """A file of keys, then offsets, then data."""

    path: str
    rows: int
    first_key: int
    last_key: int
    footprint: int

    @classmethod
    def write(cls, block: Block, folder: str) -> "Run":
        os.makedirs(folder, exist_ok=True)
        path = os.path.join(folder, f"{uuid.uuid4().hex}.run")  # A retry writes another file.
        with open(path, "wb") as stream:
            stream.writelines(part.data for part in (block.keys, block.offsets, block.data))
        return cls(path, len(block), int(block.keys[0]), int(block.keys[-1]), block.footprint)

    def footprint_within(self, first_key: int, last_key: int) -> int:
        """An estimate. Keys are uniform, so equal ranges of them are about equally large."""
        overlap = min(last_key, self.last_key) - max(first_key, self.first_key) + 1
        return self.footprint * max(overlap, 0) // (self.last_key - self.first_key + 1)

    def marks(self, first_key: int, last_keys: Words) -> Ints:
        """The row and the byte at which a range of keys starts, and at which each part ends."""
        with open(self.path, "rb") as stream:
            index = mmap.mmap(stream.fileno(), 8 * (2 * self.rows + 1), access=mmap.ACCESS_READ)
        keys = np.frombuffer(index, np.uint64, self.rows)
        marks = np.empty((len(last_keys) + 1, 2), np.int64)
        marks[0, 0] = keys.searchsorted(np.uint64(first_key), "left")
        marks[1:, 0] = keys.searchsorted(last_keys, "right")
        marks[:, 1] = np.frombuffer(index, np.int64, offset=keys.nbytes)[marks[:, 0]]
        return marks


def read_range(runs: list[Run], first_key: int, last_key: int) -> Iterator[Block]:
    """The runs' rows in a range of keys, in consecutive blocks that are each unsorted."""
    parts = (
        sum(run.footprint_within(first_key, last_key) for run in runs) // blocks.BUFFER_BYTES + 1
    )
    span = last_key - first_key
    ends = np.array([first_key + span * (part + 1) // parts for part in range(parts)], np.uint64)
    marks = np.stack([run.marks(first_key, ends) for run in runs], axis=1)
    for starts, stops in pairwise(marks):
        yield _read(runs, starts, stops)


def sort_on_disk(
    unsorted: Iterable[Block], first_key: int, last_key: int, folder: str | None = None
) -> Iterator[Block]:
    """Like `read_range`, for any number of blocks in any order."""
    with tempfile.TemporaryDirectory(prefix="shardmill-", dir=folder) as scratch:
        ordered = sort_buffers(("", block) for block in unsorted if len(block))
        if runs := [Run.write(block, scratch) for _, block in ordered]:
            yield from read_range(runs, first_key, last_key)


def _read(runs: list[Run], starts: Ints, stops: Ints) -> Block:
    rows, sizes = (offsets_of(counts) for counts in (stops - starts).T)
    keys, data = np.empty(rows[-1], np.uint64), np.empty(sizes[-1], np.uint8)
    offsets = np.full(rows[-1] + 1, sizes[-1])
    for at, (run, (row, byte)) in enumerate(zip(runs, starts.tolist(), strict=True)):
        here = slice(rows[at], rows[at + 1])
        if here.start == here.stop:
            continue
        with open(run.path, "rb") as stream:
            for position, target in (
                (8 * row, keys[here]),
                (8 * (run.rows + row), offsets[here]),
                (8 * (2 * run.rows + 1) + byte, data[sizes[at] : sizes[at + 1]]),
            ):
                stream.seek(position)
                if stream.readinto(target.data) != target.nbytes:
                    raise OSError(f"the spill file {run.path} is cut short")
        offsets[here] += sizes[at] - byte
    return Block(keys, offsets, data)
