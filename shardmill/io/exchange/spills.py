"""Sorted blocks in files, from which any range of keys can be read back."""

import mmap
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from shardmill.core.columns import offsets_of
from shardmill.core.kernels.compiler import Ints, Words
from shardmill.io.exchange.blocks import LAST_KEY, ROW_OVERHEAD, Block, sort_buffers
from shardmill.io.storage import files
from shardmill.io.storage.scratch import Scratch

READ_BYTES = 32 << 20  # About how much of a range is in memory at a time.
_SAMPLES = 128  # Of the keys in so many bytes, to find where they end.


@dataclass(frozen=True)
class Spill:
    """A sorted block in a file: its keys, then its offsets, then its data."""

    lane: str
    path: str
    rows: int
    first_key: int
    last_key: int

    @classmethod
    def write(cls, lane: str, block: Block, path: str) -> "Spill":
        with files.create(path) as stream:
            for array in (block.keys, block.offsets, block.data):
                stream.write(array.view(np.uint8).data)
        return cls(lane, path, len(block), int(block.keys[0]), int(block.keys[-1]))

    def read(self) -> Block:
        content = files.read_bytes(self.path)
        keys, offsets = self._index_in(content)
        data = np.frombuffer(content, np.uint8, offsets[-1], keys.nbytes + offsets.nbytes)
        return Block(keys, offsets, data)

    def index(self) -> tuple[Words, Ints]:
        """The keys and offsets of a local spill, which are read only where they are used."""
        with open(self.path, "rb") as stream:
            size = 8 * (2 * self.rows + 1)
            return self._index_in(mmap.mmap(stream.fileno(), size, access=mmap.ACCESS_READ))

    def _index_in(self, content: bytes | mmap.mmap) -> tuple[Words, Ints]:
        keys = np.frombuffer(content, np.uint64, self.rows)
        return keys, np.frombuffer(content, np.int64, self.rows + 1, keys.nbytes)


def read_range(spills: list[Spill], first_key: int, last_key: int) -> Iterator[Block]:
    """The rows of local spills in a range of keys, as a `Delivery` gives them."""
    if spills := [one for one in spills if one.first_key <= last_key and first_key <= one.last_key]:
        ends = _ends(spills, first_key, last_key)
        marks = np.stack([_marks(spill, first_key, ends) for spill in spills], axis=1)
        yield from filter(None, (_read(spills, *bounds) for bounds in pairwise(marks)))


def sort_on_disk(unsorted: Iterable[Block], folder: str | None = None) -> Iterator[Block]:
    """Like `read_range`, for any number of blocks in any order."""
    with tempfile.TemporaryDirectory(prefix="shardmill-", dir=folder) as own:
        ordered = sort_buffers((("", block) for block in unsorted), READ_BYTES)
        spills = [Spill.write(*pair, Scratch(own).new_path("spill")) for pair in ordered]
        yield from read_range(spills, 0, LAST_KEY)


def _ends(spills: list[Spill], first_key: int, last_key: int) -> Words:
    """The last key of each block to read, from a sample that gives every byte the same weight."""
    step, samples = READ_BYTES // _SAMPLES, []
    for number, spill in enumerate(spills):
        keys, offsets = spill.index()
        start = keys.searchsorted(np.uint64(first_key), "left")
        stop = keys.searchsorted(np.uint64(last_key), "right")
        sizes = offsets[start : stop + 1] + ROW_OVERHEAD * np.arange(stop + 1 - start)
        # Staggered, or like spills would all be sampled at the same few keys.
        places = np.arange(sizes[0] + step * number // len(spills), sizes[-1], step)
        samples.append(keys[start + sizes.searchsorted(places, "right") - 1])
    ends = np.sort(np.concatenate(samples))[_SAMPLES::_SAMPLES]
    return np.append(ends, np.uint64(last_key))


def _marks(spill: Spill, first_key: int, ends: Words) -> Ints:
    """The row and the byte at which a range starts, and at which each of its blocks ends."""
    keys, offsets = spill.index()
    rows = np.r_[keys.searchsorted(np.uint64(first_key), "left"), keys.searchsorted(ends, "right")]
    return np.stack([rows, offsets[rows]], axis=1)


def _read(spills: list[Spill], starts: Ints, stops: Ints) -> Block:
    rows, sizes = (offsets_of(counts) for counts in (stops - starts).T)
    keys, data = np.empty(rows[-1], np.uint64), np.empty(sizes[-1], np.uint8)
    offsets = np.full(rows[-1] + 1, sizes[-1])
    for at, (spill, (row, byte)) in enumerate(zip(spills, starts.tolist(), strict=True)):
        here = slice(rows[at], rows[at + 1])
        if here.start == here.stop:
            continue
        with open(spill.path, "rb") as stream:
            for position, target in (
                (8 * row, keys[here]),
                (8 * (spill.rows + row), offsets[here]),
                (8 * (2 * spill.rows + 1) + byte, data[sizes[at] : sizes[at + 1]]),
            ):
                stream.seek(position)
                if stream.readinto(target.data) != target.nbytes:
                    raise OSError(f"the spill file {spill.path} is cut short")
        offsets[here] += sizes[at] - byte
    return Block(keys, offsets, data)
