"""Rows as opaque bytes with their keys, and sorting them a buffer at a time."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from shardmill.core.kernels.compiler import Bytes, Ints, Words
from shardmill.core.kernels.spans import Spans, lay_out

LAST_KEY = (1 << 64) - 1
ROW_OVERHEAD = 48  # Its key, offset, and the indices that sorting needs.


@dataclass(frozen=True, eq=False)
class Block:
    """Some rows and their keys. Row `i` is `data[offsets[i]:offsets[i + 1]]`."""

    keys: Words
    offsets: Ints  # From 0.
    data: Bytes

    @classmethod
    def of_words(cls, keys: Words, words: Words) -> "Block":
        """Rows that are each a row of the matrix `words`."""
        data = np.ascontiguousarray(words).reshape(-1).view(np.uint8)
        return cls(keys, np.arange(len(keys) + 1) * (8 * words.shape[1]), data)

    def words(self) -> Words:
        """The matrix that `of_words` was given."""
        return self.data.view(np.uint64).reshape(len(self), -1)

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def footprint(self) -> int:
        return len(self.data) + len(self) * ROW_OVERHEAD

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
        """The blocks' rows in the order of their keys. Each is copied once, to its place."""
        keys = np.concatenate([block.keys for block in blocks])
        spans = [Spans.between(block.offsets, block.data) for block in blocks]
        order = order_of(keys)
        offsets, cursors = lay_out(np.concatenate([one.sizes for one in spans]), order)
        data, first = np.empty(offsets[-1], np.uint8), 0
        for one in spans:
            one.write(data, cursors[first : (first := first + len(one.sizes))])
        return cls(keys[order], offsets, data)


def order_of(keys: Words, ties: Words | None = None) -> Ints:
    """An argsort, in which `ties` orders equal keys.

    NumPy sorts values several times faster, so each key carries its position.
    """
    if len(keys) > 1:
        lowest, positions = keys.min(), np.uint64((1 << len(keys).bit_length()) - 1)
        words = keys - lowest
        words <<= 64 - int(keys.max() - lowest).bit_length()
        words &= ~positions
        words |= np.arange(len(keys), dtype=np.uint64)
        words.sort()
        if (words[1:] ^ words[:-1]).min() > positions:  # The lost bits decide nothing.
            return (words & positions).view(np.int64)
    return np.argsort(keys) if ties is None else np.lexsort((ties, keys))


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
