"""Their rows in order, as matching needs them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmill.core.columns import Column
from shardmill.core.kernels.compiler import Bytes, IntRows, Ints, Words
from shardmill.core.kernels.ordered import search
from shardmill.core.schema import FLOATS
from shardmill.etl.joins import totals
from shardmill.etl.joins.join import Join
from shardmill.etl.joins.searching import Directory, bisect
from shardmill.etl.joins.sort_keys import OURS, SIDE
from shardmill.etl.joins.spool import Spool
from shardmill.io.exchange.blocks import Block
from shardmill.io.exchange.columns import unpack_columns

# A row's words are the two halves of its key's digest, its time and its id.
TIME_WORD, ID_WORD = 2, 3
Find = Callable[[Ints | int, Ints | int], Ints]  # Takes times and places.
_TOP_BIT = np.uint64(1 << 63)


def words_of(keys: Words, ranks: IntRows) -> IntRows:
    """The words of a block's rows, which are in the same order whichever table they are of."""
    words = np.column_stack([(keys ^ _TOP_BIT).view(np.int64), ranks])
    words[:, 1 + SIDE] &= ~OURS
    return words


@dataclass(frozen=True, eq=False)
class SortedRows:
    words: IntRows
    offsets: Ints  # Of the packed rows in `data`, but for `offsets[0]`, which `data` starts at.
    data: Bytes
    ranks: Ints  # Of each row within its key, if there are trees.
    trees: dict[str, NDArray[Any]]  # By column.
    directory: Directory | None = None  # Without one, probes come in order.

    def finder(self, ours: IntRows) -> Find:
        """Gives, for each of our keys, the first row that is not below a time and a place."""
        if self.directory:
            bounds = self.directory.bounds(ours)
            return lambda time, place: bisect(self.words, ours, time, place, *bounds)
        probes = ours.copy()
        lows, highs = np.zeros(len(ours), np.int64), np.full(len(ours), len(self.words))

        def find(time: Ints | int, place: Ints | int) -> Ints:
            probes[:, TIME_WORD], probes[:, ID_WORD] = time, place
            return search(self.words, probes, lows, highs, "left")

        return find

    def columns(self, join: Join, rows: Ints) -> dict[str, Column]:
        return unpack_columns(join.carried, self.data, self.offsets[rows] - self.offsets[0])


class TableBuilder:
    """Takes a join's rows in order, and holds them on disk if they are many."""

    def __init__(self, join: Join) -> None:
        self._join = join
        self._words, self._data = Spool(np.int64, 4), Spool(np.uint8)
        self._offsets, self._ranks = Spool(np.int64), Spool(np.int64)
        self._offsets.append(np.zeros(1, np.int64))
        self._trees = {
            name: Spool(np.float64, totals.node_words(has_spread))
            for name, has_spread in join.summed.items()
        }
        self._last_key_start = 0

    def append(self, block: Block) -> None:
        """Add a sorted block, whose rows follow those before."""
        if not len(block):
            return
        assert block.ranks is not None
        count, words = len(self._words), words_of(block.keys, block.ranks)
        keys = np.concatenate(
            [self._words.view()[-1:, :2] if count else ~words[:1, :2], words[:, :2]]
        )
        is_first = (keys[1:, 0] != keys[:-1, 0]) | (keys[1:, 1] != keys[:-1, 1])
        positions = np.arange(count, count + len(block))
        key_starts = np.maximum.accumulate(np.where(is_first, positions, self._last_key_start))
        self._last_key_start = int(key_starts[-1])
        self._words.append(words)
        self._offsets.append(block.offsets[1:] + self._offsets.view()[-1])
        self._data.append(block.data)
        if self._trees:
            self._ranks.append(ranks := positions - key_starts)
            columns = unpack_columns(self._join.carried, block.data, block.offsets[:-1])
            for name, tree in self._trees.items():
                tree.append(np.zeros((2 * len(block), tree.view().shape[1])))
                totals.grow(tree.view(), *self._numbers(name, columns[name]), ranks)

    def rows(self) -> SortedRows:
        arrays = (one.view() for one in (self._words, self._offsets, self._data, self._ranks))
        words, offsets, data, ranks = arrays
        trees = {name: tree.view() for name, tree in self._trees.items()}
        return SortedRows(words, offsets, data, ranks, trees)

    def keep_last_key(self) -> None:
        """Forget the other keys' rows. The last key either began in the last block, or is alone."""
        count, offsets = self._last_key_start, self._offsets.view()
        self._data.drop(int(offsets[count] - offsets[0]))
        for spool in (self._words, self._offsets, *[self._ranks] * bool(self._trees)):
            spool.drop(count)
        for tree in self._trees.values():
            tree.drop(2 * count)
        self._last_key_start = 0

    def close(self) -> None:
        for spool in (self._words, self._offsets, self._data, self._ranks, *self._trees.values()):
            spool.close()

    def _numbers(self, name: str, column: Column) -> tuple[NDArray[np.float64], Ints]:
        """A column's values as floats, with NaN for none, and as integers."""
        column = filled(self._join, name, column)
        floats = column.values.astype(np.float64)
        if column.valid is not None:
            floats[~column.valid] = np.nan
        is_float = column.dtype in FLOATS
        return floats, np.zeros(len(floats), np.int64) if is_float else column.values.astype(
            np.int64
        )


def filled(join: Join, name: str, column: Column) -> Column:
    """Their column as the items of lists, in which a missing float is NaN unless it is filled."""
    present = np.ones(len(column), bool) if column.valid is None else column.valid
    if column.dtype in FLOATS:
        values = np.where(
            present.reshape(-1, *(1 for _ in column.item_shape)), column.values, np.nan
        )
        if name in join.fills:
            values = np.where(np.isnan(values), join.fills[name].values, values)
        return Column(column.dtype, values.astype(column.values.dtype, copy=False))
    if present.all():
        return Column(column.dtype, column.values)
    if name not in join.fills:
        return column
    chosen = np.where(present, np.arange(1, len(column) + 1), 0)
    return Column(column.dtype, Column.concatenate([join.fills[name], column]).take(chosen).values)
