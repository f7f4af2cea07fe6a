"""Packed rows with their shuffle keys, and sorting them a buffer at a time."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from shardmill.columns import splits_of
from shardmill.kernels.compiler import Bytes, Ints, Words
from shardmill.kernels.spans import Spans, interleave

BUFFER_BYTES = 32 << 20
_ROW_OVERHEAD = 48  # Its key, offset, and the indices that sorting needs.


@dataclass(frozen=True, eq=False)
class Block:
    """Row `i` is `data[offsets[i]:offsets[i + 1]]`. The shuffled order is that of the keys."""

    keys: Words
    offsets: Ints  # From 0.
    data: Bytes

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def footprint(self) -> int:
        return footprint(len(self), len(self.data))

    def take(self, rows: Ints) -> "Block":
        starts = self.offsets[rows]
        spans = Spans(self.data, starts, self.offsets[rows + 1] - starts)
        return Block(self.keys[rows], *interleave([spans]))

    def between(self, first_key: int, last_key: int) -> "Block":
        """Of a sorted block, the rows in a range of keys, both ends included."""
        start = self.keys.searchsorted(np.uint64(first_key), "left")
        stop = self.keys.searchsorted(np.uint64(last_key), "right")
        offsets = self.offsets[start : stop + 1]
        return Block(
            self.keys[start:stop], offsets - offsets[0], self.data[offsets[0] : offsets[-1]]
        )

    @classmethod
    def concatenate(cls, blocks: list["Block"]) -> "Block":
        if len(blocks) == 1:
            return blocks[0]
        return cls(
            np.concatenate([block.keys for block in blocks]),
            splits_of(np.concatenate([np.diff(block.offsets) for block in blocks])),
            np.concatenate([block.data for block in blocks]),
        )


def footprint(rows: int, data_bytes: int) -> int:
    return data_bytes + rows * _ROW_OVERHEAD


def sort_buffers(blocks: Iterable[tuple[str, Block]]) -> Iterator[tuple[str, Block]]:
    """Gather each split's blocks into large sorted ones, in bounded memory."""
    held: dict[str, list[Block]] = {}
    sizes: dict[str, int] = {}

    def release(split: str) -> tuple[str, Block]:
        del sizes[split]
        block = Block.concatenate(held.pop(split))
        return split, block.take(np.argsort(block.keys))

    for split, block in blocks:
        held.setdefault(split, []).append(block)
        sizes[split] = sizes.get(split, 0) + block.footprint
        if sum(sizes.values()) >= BUFFER_BYTES:
            yield release(max(sizes, key=sizes.__getitem__))
    yield from map(release, list(held))
