"""Blocks sorted a buffer at a time into files, from which any range of keys can be read back."""

import mmap
import tempfile
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, pairwise

import numpy as np

from shardmill.core.blocks import LAST_KEY, ROW_OVERHEAD, Block
from shardmill.core.columns import offsets_of
from shardmill.core.kernels.compiler import IntRows, Ints, Words
from shardmill.core.kernels.ordered import order_of
from shardmill.io.storage import files
from shardmill.io.storage.scratch import Scratch

READ_BYTES = 32 << 20  # About how much of a range is in memory at a time.
_READS_IN_MEMORY = 4  # A range of up to so many times that is sorted without a disk.
_SAMPLES = 128  # Of the keys in so many bytes, to find where they end.


def sort_buffers(blocks: Iterable[tuple[str, Block]], limit: int) -> Iterator[tuple[str, Block]]:
    """Gather each lane's blocks into large sorted ones, holding about `limit` bytes at most."""
    held: dict[str, list[Block]] = {}
    size = 0

    def release() -> Iterator[tuple[str, Block]]:
        """All lanes at once, since those of one batch share its memory."""
        return ((lane, Block.sorted(held.pop(lane))) for lane in list(held))

    for lane, block in blocks:
        if len(block):
            held.setdefault(lane, []).append(block)
        size += block.footprint
        if size >= limit:
            yield from release()
            size = 0
    yield from release()


@dataclass(frozen=True)
class Spill:
    """A sorted block in a file: its keys, its offsets, its ranks if it has any, and its data."""

    lane: str
    path: str
    rows: int
    rank_words: int
    first_key: int
    last_key: int

    @classmethod
    def write(cls, lane: str, block: Block, path: str) -> "Spill":
        ranks = np.empty((len(block), 0), np.int64) if block.ranks is None else block.ranks
        with files.create(path) as stream:
            for array in (block.keys, block.offsets, ranks, block.data):
                stream.write(array.reshape(-1).view(np.uint8).data)
        return cls(lane, path, len(block), ranks.shape[1], int(block.keys[0]), int(block.keys[-1]))

    @property
    def index_bytes(self) -> int:
        return 8 * ((2 + self.rank_words) * self.rows + 1)

    @property
    def row_overhead(self) -> int:
        """The memory that a row takes beside its data."""
        return ROW_OVERHEAD + 8 * self.rank_words

    def read(self) -> Block:
        keys, offsets, ranks = self._index_in(content := files.read_bytes(self.path))
        data = np.frombuffer(content, np.uint8, offsets[-1], self.index_bytes)
        return Block(keys, offsets, data, ranks if self.rank_words else None)

    def index(self) -> tuple[Words, Ints, IntRows]:
        """The keys, offsets and ranks of a local spill, mapped so that only used pages are read."""
        with open(self.path, "rb") as stream:
            size = self.index_bytes
            return self._index_in(mmap.mmap(stream.fileno(), size, access=mmap.ACCESS_READ))

    def _index_in(self, content: bytes | mmap.mmap) -> tuple[Words, Ints, IntRows]:
        words = np.frombuffer(content, np.int64, self.index_bytes // 8)
        rows = self.rows
        keys, offsets, ranks = words[:rows], words[rows : 2 * rows + 1], words[2 * rows + 1 :]
        return keys.view(np.uint64), offsets, ranks.reshape(rows, self.rank_words)


def read_range(spills: list[Spill], first_key: int, last_key: int) -> Iterator[Block]:
    """The rows of local spills in a range of keys, as a `Delivery` gives them."""
    spills = [
        spill for spill in spills if spill.first_key <= last_key and first_key <= spill.last_key
    ]
    if spills:
        marks = _block_marks(spills, first_key, last_key)
        yield from filter(None, (_read(spills, *bounds) for bounds in pairwise(marks)))


def sort_range(unsorted: Iterable[Block]) -> Iterator[Block]:
    """Like `sort_on_disk`, but a small range stays in memory, since a worker's disk is slow."""
    blocks, held, size = iter(unsorted), [], 0
    for block in blocks:
        held.append(block)
        if (size := size + block.footprint) > _READS_IN_MEMORY * READ_BYTES:
            released = (held.pop(0) for _ in range(len(held)))
            yield from sort_on_disk(chain(released, blocks))
            return
    if size:
        ordered = Block.sorted(held)
        held.clear()
        yield from _cut(ordered)


def _cut(ordered: Block) -> Iterator[Block]:
    """A sorted block in parts of about `READ_BYTES`. Rows that tie stay in one part."""
    differs = ordered.keys[1:] != ordered.keys[:-1]
    if ordered.ranks is not None:
        differs |= (ordered.ranks[1:] != ordered.ranks[:-1]).any(axis=1)
    starts = np.append(0, np.flatnonzero(differs) + 1)
    overhead = (ordered.footprint - len(ordered.data)) // len(ordered)
    _, firsts = np.unique(
        (ordered.offsets[starts] + overhead * starts) // READ_BYTES, return_index=True
    )
    for start, stop in pairwise([*starts[firsts].tolist(), len(ordered)]):
        yield ordered.part(start, stop)


def sort_on_disk(unsorted: Iterable[Block], folder: str | None = None) -> Iterator[Block]:
    """Like `read_range`, for any number of blocks in any order."""
    with tempfile.TemporaryDirectory(prefix="shardmill-", dir=folder) as own:
        ordered = sort_buffers((("", block) for block in unsorted), READ_BYTES)
        spills = [Spill.write(*pair, Scratch(own).new_path("spill")) for pair in ordered]
        yield from read_range(spills, 0, LAST_KEY)


def _block_marks(spills: list[Spill], first_key: int, last_key: int) -> Ints:
    """For each bound between a range's blocks, and each spill, the row and the byte."""
    outer = np.stack([_range_marks(spill, first_key, last_key) for spill in spills], axis=1)
    rows, size = (outer[1] - outer[0]).sum(axis=0)
    if size + rows * spills[0].row_overhead <= READ_BYTES:
        return outer
    # Staggered, or like spills would all be sampled at the same few keys.
    samples = [
        _sample(spill, outer[0, at, 0], outer[1, at, 0], at / len(spills))
        for at, spill in enumerate(spills)
    ]
    keys, ranks = map(np.concatenate, zip(*samples, strict=True))
    ends = order_of(keys, ranks)[_SAMPLES::_SAMPLES]
    inner = np.stack([_end_marks(spill, keys[ends], ranks[ends]) for spill in spills], axis=1)
    return np.concatenate([outer[:1], inner, outer[1:]])


def _range_marks(spill: Spill, first_key: int, last_key: int) -> Ints:
    """The row and the byte at which a range starts, and at which it stops."""
    keys, offsets, _ = spill.index()
    start = keys.searchsorted(np.uint64(first_key), "left")
    stop = keys.searchsorted(np.uint64(last_key), "right")
    return np.array([[start, offsets[start]], [stop, offsets[stop]]])


def _sample(spill: Spill, start: int, stop: int, stagger: float) -> tuple[Words, IntRows]:
    """The keys and ranks of rows that each stand for equally many bytes, of data or of overhead."""
    (keys, offsets, ranks), spacing = spill.index(), READ_BYTES / _SAMPLES
    places = np.arange(offsets[start] + spacing * stagger, offsets[stop], spacing).astype(np.int64)
    step = spacing / spill.row_overhead
    by_count = np.arange(start + step * stagger, stop, step).astype(np.int64)
    rows = np.append(offsets.searchsorted(places, "right") - 1, by_count).clip(start, stop - 1)
    return keys[rows], ranks[rows]


def _end_marks(spill: Spill, end_keys: Words, end_ranks: IntRows) -> Ints:
    """The row and the byte at which the rows stop that are not above each key and its ranks."""
    keys, offsets, ranks = spill.index()
    lows, highs = (keys.searchsorted(end_keys, side) for side in ("left", "right"))
    ends = [
        bisect_right(ranks, end, low, high, key=np.ndarray.tolist)
        for end, low, high in zip(end_ranks.tolist(), lows, highs, strict=True)
    ]
    rows = np.array(ends, np.int64)
    return np.stack([rows, offsets[rows]], axis=1)


def _read(spills: list[Spill], starts: Ints, stops: Ints) -> Block:
    rows, sizes = (offsets_of(counts) for counts in (stops - starts).T)
    keys, data = np.empty(rows[-1], np.uint64), np.empty(sizes[-1], np.uint8)
    offsets, width = np.full(rows[-1] + 1, sizes[-1]), spills[0].rank_words
    ranks = np.empty((rows[-1], width), np.int64)
    for at, (spill, (row, byte)) in enumerate(zip(spills, starts.tolist(), strict=True)):
        here = slice(rows[at], rows[at + 1])
        if here.start == here.stop:
            continue
        with open(spill.path, "rb") as stream:
            for position, target in (
                (8 * row, keys[here]),
                (8 * (spill.rows + row), offsets[here]),
                (8 * (2 * spill.rows + 1 + width * row), ranks[here].reshape(-1)),
                (spill.index_bytes + byte, data[sizes[at] : sizes[at + 1]]),
            ):
                stream.seek(position)
                if stream.readinto(target.data) != target.nbytes:
                    raise OSError(f"the spill file {spill.path} is cut short")
        offsets[here] += sizes[at] - byte
    return Block(keys, offsets, data, ranks if width else None)
