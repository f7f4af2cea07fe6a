"""Rows as opaque bytes with their keys, and sorting them."""

from dataclasses import dataclass

import numpy as np

from shardmill.core.kernels.compiler import Bytes, IntRows, Ints, Words
from shardmill.core.kernels.ordered import order_of
from shardmill.core.kernels.spans import ByteSpans, lay_out

LAST_KEY = (1 << 64) - 1
ROW_OVERHEAD = 48  # Its key, offset, and the indices that sorting needs.


@dataclass(frozen=True, eq=False)
class Block:
    """Some rows and their keys. Row `i` is `data[offsets[i]:offsets[i + 1]]`.

    Rows with equal keys always go to one range. Where they have `ranks`, those order them.
    """

    keys: Words
    offsets: Ints  # From 0.
    data: Bytes
    ranks: IntRows | None = None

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
        ranks = 0 if self.ranks is None else self.ranks.nbytes
        return len(self.data) + ranks + len(self) * ROW_OVERHEAD

    def part(self, start: int, stop: int) -> "Block":
        offsets = self.offsets[start : stop + 1]
        ranks = None if self.ranks is None else self.ranks[start:stop]
        data = self.data[offsets[0] : offsets[-1]]
        return Block(self.keys[start:stop], offsets - offsets[0], data, ranks)

    def take(self, rows: Ints) -> "Block":
        starts = self.offsets[rows]
        spans = ByteSpans(self.data, starts, self.offsets[rows + 1] - starts)
        ranks = None if self.ranks is None else self.ranks.take(rows, axis=0)
        return Block(self.keys[rows], *spans.gathered(), ranks)

    def order(self) -> Ints:
        """The positions of the rows, by key and then by ranks."""
        return order_of(self.keys, self.ranks)

    def between(self, first_key: int, last_key: int) -> "Block":
        """Of a sorted block, the rows in a range of keys, both ends included."""
        start = self.keys.searchsorted(np.uint64(first_key), "left")
        return self.part(int(start), int(self.keys.searchsorted(np.uint64(last_key), "right")))

    @classmethod
    def sorted(cls, blocks: list["Block"]) -> "Block":
        """The blocks' rows in the order of their keys. Each is copied once, to its place."""
        keys = np.concatenate([block.keys for block in blocks])
        spans = [ByteSpans.between(block.offsets, block.data) for block in blocks]
        ranked = [block.ranks for block in blocks if block.ranks is not None]
        ranks = np.concatenate(ranked) if ranked else None
        order = order_of(keys, ranks)
        offsets, cursors = lay_out(np.concatenate([part.sizes for part in spans]), order)
        data, first = np.empty(offsets[-1], np.uint8), 0
        for part in spans:
            part.write(data, cursors[first : first + len(part.sizes)])
            first += len(part.sizes)
        return cls(keys[order], offsets, data, None if ranks is None else ranks.take(order, axis=0))
