"""The right table of a join, sorted by key and time."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmill.core.blocks import Block
from shardmill.core.columns import Column
from shardmill.core.kernels.compiler import Bytes, IntRows, Ints
from shardmill.core.kernels.spans import compact
from shardmill.core.packing import unpack_columns
from shardmill.core.schema import FLOATS, Schema
from shardmill.transforms.matching import totals
from shardmill.transforms.matching.keys import words_of
from shardmill.transforms.matching.rules import JoinRules
from shardmill.transforms.matching.searching import Directory

Trees = dict[str, NDArray[Any]]  # The nodes of the totals, by column.


@dataclass(frozen=True, eq=False)
class SortedTable(ABC):
    """Right rows in the order of their words, with the trees that give their totals."""

    words: IntRows
    offsets: Ints  # Packed, row `i` takes `offsets[i + 1] - offsets[i]` bytes.
    ranks: Ints  # Of each row within its key, if there are trees.
    trees: Trees
    directory: Directory | None  # Left rows that come in order need none.

    @abstractmethod
    def columns(self, names: Iterable[str], rows: Ints) -> dict[str, Column]:
        """Some of the carried columns, of the rows at these positions."""


@dataclass(frozen=True, eq=False)
class PackedTable(SortedTable):
    """A part of a large table, whose rows are still packed as the exchange brought them."""

    carried: Schema
    data: Bytes  # From `offsets[0]`.

    def columns(self, names: Iterable[str], rows: Ints) -> dict[str, Column]:
        found = unpack_columns(self.carried, self.data, self.offsets[rows] - self.offsets[0])
        return {name: found[name] for name in names}


@dataclass(frozen=True, eq=False)
class LoadedTable(SortedTable):
    """A whole table in memory, for left rows that come in any order."""

    carried: dict[str, Column]

    @classmethod
    def of(cls, rules: JoinRules, blocks: list[Block]) -> "LoadedTable":
        """A table from the results of `right_block`, in any order. `blocks` is emptied."""
        no_rows = Block(
            np.zeros(0, np.uint64),
            np.zeros(1, np.int64),
            np.zeros(0, np.uint8),
            np.zeros((0, 3), np.int64),
        )
        block = Block.sorted(blocks) if blocks else no_rows
        blocks.clear()
        words, ranks = words_of(block), np.zeros(0, np.int64)
        carried = unpack_columns(rules.carried, block.data, block.offsets[:-1])
        trees = {name: np.zeros((2 * len(block), width)) for name, width in rules.summed.items()}
        if trees:
            ranks = ranks_within_keys(words)
            grow_trees(rules, trees, carried, ranks)
        return cls(words, block.offsets, ranks, trees, Directory.of(words), carried)

    def columns(self, names: Iterable[str], rows: Ints) -> dict[str, Column]:
        # Without `compact`, text would bring the whole table's strings along.
        return {name: compact(self.carried[name].take(rows)) for name in names}


def ranks_within_keys(words: IntRows) -> Ints:
    """For sorted rows, how many rows with the same key come before each."""
    positions, is_first = np.arange(len(words)), np.ones(len(words), bool)
    is_first[1:] = (words[1:, 0] != words[:-1, 0]) | (words[1:, 1] != words[:-1, 1])
    return positions - np.maximum.accumulate(np.where(is_first, positions, 0))


def grow_trees(rules: JoinRules, trees: Trees, carried: dict[str, Column], ranks: Ints) -> None:
    """Fill in the trees' last nodes, which are zeroed and stand for some sorted rows."""
    for name, tree in trees.items():
        totals.grow(tree, as_items(carried[name], rules.fills.get(name)), ranks)


def as_items(column: Column, fill: Column | None) -> Column:
    """A right column as the items of lists, in which a missing float is NaN unless it is filled."""
    present = np.ones(len(column), bool) if column.valid is None else column.valid
    if column.dtype in FLOATS:
        by_value = present.reshape(-1, *(1 for _ in column.item_shape))
        values = np.where(by_value, column.values, np.nan)
        if fill is not None:
            values = np.where(np.isnan(values), fill.values, values)
        return Column(column.dtype, values.astype(column.values.dtype, copy=False))
    if present.all():
        return Column(column.dtype, column.values)
    if fill is None:
        return column
    chosen = np.where(present, np.arange(1, len(column) + 1), 0)
    return Column(column.dtype, Column.concatenate([fill, column]).take(chosen).values)
