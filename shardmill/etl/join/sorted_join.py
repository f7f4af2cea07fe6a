"""Joining a large table: matching one range of the exchange, and adding the results to rows."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from typing import IO, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from shardmill.core.blocks import Block
from shardmill.core.columns import Column
from shardmill.core.kernels.compiler import Ints
from shardmill.core.packing import pack_columns, spread, unpack_columns
from shardmill.core.rows import Rows
from shardmill.core.schema import Schema
from shardmill.etl.join.tables import Join, left_side_of
from shardmill.io.storage import files
from shardmill.transforms.matching import gathering
from shardmill.transforms.matching.keys import ID_WORD, sides_of, words_of
from shardmill.transforms.matching.matches import match
from shardmill.transforms.matching.table import PackedTable, grow_trees, ranks_within_keys

MEMORY_BYTES = 8 << 20

PART_ROWS = 1 << 16  # Matching takes some 300 bytes a row, so a large block goes in parts.

NameJoinedRecord = Callable[[Join, int], tuple[str, int]]  # A right row's file and record, by id.


class Spool:
    """Rows of one dtype and shape. Of those on disk, only what a `view` touches is in memory."""

    def __init__(self, dtype: DTypeLike, *shape: int) -> None:
        self._rows: NDArray[Any] = np.zeros((0, *shape), dtype)  # None of them, once on disk.
        self._file: IO[bytes] | None = None
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def append(self, rows: NDArray[Any]) -> None:
        self._count += len(rows)
        if not self._file and self._rows.nbytes + rows.nbytes <= MEMORY_BYTES:
            self._rows = np.concatenate([self._rows, rows])
            return
        with files.writing_to(tempfile.gettempdir()):
            self._file = self._file or tempfile.TemporaryFile(prefix="shardmill-")  # noqa: SIM115
            self._file.seek(0, os.SEEK_END)
            for part in (self._rows, rows):
                self._file.write(np.ascontiguousarray(part).reshape(-1).data)
            self._file.flush()
        self._rows = self._rows[:0].copy()

    def view(self) -> NDArray[Any]:
        """All rows, writable."""
        if not self._file:
            return self._rows
        shape = (self._count, *self._rows.shape[1:])
        return np.asarray(np.memmap(self._file, self._rows.dtype, "r+", shape=shape))

    def drop(self, count: int) -> None:
        """Forget the first rows. Those that remain must fit in memory."""
        if count:
            self._rows, self._count = self.view()[count:].copy(), self._count - count
            self.close()

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file = None


def join_range(
    joins: list[Join], left_schema: Schema, name_record: NameJoinedRecord, blocks: Iterable[Block]
) -> Iterator[Block]:
    """The columns that the left rows gain, keyed by their ids, from one range of a lane."""
    carried = {join.own_time: left_schema[join.own_time] for join in joins if join.own_time}
    left_side = left_side_of(joins)
    with ExitStack() as stack:
        tables = [stack.enter_context(closing(_SpooledTable(join))) for join in joins]
        for block in blocks:
            order = block.order()
            sides = sides_of(block)[order]
            for side, table in enumerate(tables):
                for rows in _in_parts(order[sides == side]):
                    table.append(block.take(rows))
            for rows in _in_parts(order[sides == left_side]):
                yield from _results(tables, carried, name_record, block.take(rows))
            for table in tables:
                table.keep_last_key()


def add_results(joins: list[Join], found: Iterable[tuple[Rows, Block, Ints]]) -> Iterator[Rows]:
    """Rows with what `join_range` gave for them. A row that was not sent matches nothing."""
    schema: Schema = {}
    unmatched: dict[str, Column] = {}
    for join in joins:
        schema |= join.results
        unmatched |= gathering.unmatched_row(join)
    most_rows = gathering.PART_BYTES // gathering.fixed_bytes(schema.values()) + 1
    for rows, block, positions in found:
        for start in range(0, len(rows), most_rows):
            part = positions[start : start + most_rows]
            was_sent = part >= 0
            sent = unpack_columns(schema, block.data, block.offsets[part[was_sent]])
            columns = {name: spread(sent[name], was_sent, unmatched[name]) for name in schema}
            yield rows.part(start, start + len(part)).adding(columns)


def _in_parts(rows: Ints) -> Iterator[Ints]:
    return (rows[start : start + PART_ROWS] for start in range(0, len(rows), PART_ROWS))


def _results(
    tables: list["_SpooledTable"], carried: Schema, name_record: NameJoinedRecord, left: Block
) -> Iterator[Block]:
    """The columns for a sorted block of left rows."""
    words = words_of(left)
    ids = words[:, ID_WORD].astype(np.uint64)
    own_times = unpack_columns(carried, left.data, left.offsets[:-1])
    gatherers = []
    for table in tables:
        join, right = table.join, table.view()
        matches = match(join, right, words, own_times[join.own_time] if join.own_time else None)
        gatherers.append(gathering.Gatherer(join, right, matches, partial(name_record, join)))
    for part, columns in gathering.in_parts(gatherers):
        yield Block(ids[part], *pack_columns(list(columns.values()), len(ids[part])))


class _SpooledTable:
    """A join's right rows, which arrive in order and are held on disk if they are many."""

    def __init__(self, join: Join) -> None:
        self.join = join
        self._words, self._data = Spool(np.int64, 4), Spool(np.uint8)
        self._offsets, self._ranks = Spool(np.int64), Spool(np.int64)
        self._offsets.append(np.zeros(1, np.int64))
        self._trees = {name: Spool(np.float64, width) for name, width in join.summed.items()}
        self._last_key_rows = 0

    def append(self, block: Block) -> None:
        """Add a sorted block that is not empty, and whose rows follow those before."""
        words = words_of(block)
        ranks = ranks_within_keys(words)
        if self._last_key_rows and (words[0, :2] == self._words.view()[-1, :2]).all():
            ranks[ranks == np.arange(len(ranks))] += self._last_key_rows
        self._last_key_rows = int(ranks[-1]) + 1
        self._words.append(words)
        self._offsets.append(block.offsets[1:] + self._offsets.view()[-1])
        self._data.append(block.data)
        if self._trees:
            self._ranks.append(ranks)
            for tree in self._trees.values():
                tree.append(np.zeros((2 * len(block), tree.view().shape[1])))
            carried = unpack_columns(self.join.carried, block.data, block.offsets[:-1])
            grow_trees(self.join, self.view().trees, carried, ranks)

    def view(self) -> PackedTable:
        """The rows so far. The result holds the spools' pages, so it should be dropped soon."""
        trees = {name: tree.view() for name, tree in self._trees.items()}
        words, offsets, ranks = self._words.view(), self._offsets.view(), self._ranks.view()
        return PackedTable(words, offsets, ranks, trees, None, self.join.carried, self._data.view())

    def keep_last_key(self) -> None:
        """Forget the other keys' rows. The last key either began in the last block, or is alone."""
        count, offsets = len(self._words) - self._last_key_rows, self._offsets.view()
        self._data.drop(int(offsets[count] - offsets[0]))
        self._words.drop(count)
        self._offsets.drop(count)
        if self._trees:
            self._ranks.drop(count)
        for tree in self._trees.values():
            tree.drop(2 * count)

    def close(self) -> None:
        for spool in (self._words, self._offsets, self._data, self._ranks, *self._trees.values()):
            spool.close()
