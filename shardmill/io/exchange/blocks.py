"""Packed rows with their shuffle keys, and sorting them a buffer at a time."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from shardmill.core.kernels.compiler import Bytes, Ints, Words
from shardmill.core.kernels.spans import Spans, lay_out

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
        return len(self.data) + len(self) * _ROW_OVERHEAD

    def part(self, start: int, stop: int) -> "Block":
        offsets = self.offsets[start : stop + 1]
        return Block(
            self.keys[start:stop], offsets - offsets[0], self.data[offsets[0] : offsets[-1]]
        )

    def between(self, first_key: int, last_key: int) -> "Block":
        """Of a sorted block, the rows in a range of keys, both ends included."""
        start = self.keys.searchsorted(np.uint64(first_key), "left")
        return self.part(int(start), int(self.keys.searchsorted(np.uint64(last_key), "right")))

    @classmethod
    def sorted(cls, blocks: list["Block"]) -> "Block":
        """Each row is copied once, straight to its place."""
        keys = np.concatenate([block.keys for block in blocks])
        spans = [Spans.between(block.offsets, block.data) for block in blocks]
        order = order_of(keys)
        offsets, cursors = lay_out(np.concatenate([one.sizes for one in spans]), order)
        data, first = np.empty(offsets[-1], np.uint8), 0
        for one in spans:
            one.write(data, cursors[first : (first := first + len(one.sizes))])
        return cls(keys[order], offsets, data)


def order_of(keys: Words) -> Ints:
    """An argsort. NumPy sorts values several times faster, so each key carries its position."""
    if len(keys) > 1:
        lowest, positions = keys.min(), np.uint64((1 << len(keys).bit_length()) - 1)
        words = keys - lowest
        words <<= 64 - int(keys.max() - lowest).bit_length()
        words &= ~positions
        words |= np.arange(len(keys), dtype=np.uint64)
        words.sort()
        if (words[1:] ^ words[:-1]).min() > positions:  # The lost bits decide nothing.
            return (words & positions).view(np.int64)
    return np.argsort(keys)


def sort_buffers(blocks: Iterable[tuple[str, Block]]) -> Iterator[tuple[str, Block]]:
    """Gather each split's blocks into large sorted ones, in bounded memory."""
    held: dict[str, list[Block]] = {}
    size = 0

    def release() -> Iterator[tuple[str, Block]]:
        """All splits at once, since those of one batch share its memory."""
        return ((split, Block.sorted(held.pop(split))) for split in list(held))

    for split, block in blocks:
        held.setdefault(split, []).append(block)
        size += block.footprint
        if size >= BUFFER_BYTES:
            yield from release()
            size = 0
    yield from release()
