"""Joining blocks of rows, by either strategy."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np

from shardmill.core.kernels.compiler import Ints
from shardmill.core.rows import Rows
from shardmill.core.schema import Schema
from shardmill.etl.joins.gathering import Gatherer, NameRecord, in_parts
from shardmill.etl.joins.join import Join
from shardmill.etl.joins.matching import Matches, match
from shardmill.etl.joins.searching import Directory
from shardmill.etl.joins.sort_keys import ID, OURS, SIDE, our_block, their_block
from shardmill.etl.joins.table import SortedRows, TableBuilder, words_of
from shardmill.io.exchange.blocks import Block
from shardmill.io.exchange.columns import pack_columns, spread, unpack_columns

STEP_ROWS = 1 << 16  # Matching takes some 300 bytes a row, so a large block goes in steps.


def load_all(joins: list[Join], batches: Iterable[Rows]) -> dict[str, SortedRows]:
    """Each join's rows of a small table."""
    blocks: dict[Join, list[Block]] = {join: [] for join in joins}
    for rows in batches:
        for join in joins:
            blocks[join].append(their_block(join, 0, rows))
    return {join.name: load(join, blocks.pop(join)) for join in joins}


def join_loaded(
    join: Join, theirs: SortedRows, name: NameRecord, batches: Iterable[Rows]
) -> Iterator[Rows]:
    for rows in batches:
        block, usable = our_block([join], rows)
        assert block.ranks is not None
        own_times = rows.keep(usable).columns[join.own_time] if join.own_time else None
        matches = match(join, theirs, words_of(block.keys, block.ranks), own_times).spread(usable)
        for part, columns in in_parts([Gatherer(join, theirs, matches, name)]):
            yield rows.part(part.start, part.stop).adding(columns)


def join_sorted(
    joins: list[Join], ours: Schema, name: NameRecord, blocks: Iterable[Block]
) -> Iterator[Block]:
    """The columns for our rows, keyed by their ids, from one range of a lane's exchange."""
    carried = {join.own_time: ours[join.own_time] for join in joins if join.own_time}
    with ExitStack() as stack:
        builders = [stack.enter_context(closing(TableBuilder(join))) for join in joins]
        for block in blocks:
            assert block.ranks is not None
            order = block.order()
            sides = block.ranks[order, SIDE] & OURS
            for number, builder in enumerate(builders):
                for rows in _in_steps(order[sides == number]):
                    builder.append(block.take(rows))
            for rows in _in_steps(order[sides == OURS]):
                tables = {join: one.rows() for join, one in zip(joins, builders, strict=True)}
                yield from _results(tables, carried, name, block.take(rows))
                del tables  # They hold the spools' pages.
            for builder in builders:
                builder.keep_last_key()


def join_returned(joins: list[Join], found: Iterable[tuple[Rows, Block, Ints]]) -> Iterator[Rows]:
    """Rows with what `join_sorted` gave for them. A row that was not sent matches nothing."""
    schema = {name: kind for join in joins for name, kind in join.results.items()}
    nothing = Matches(*np.zeros((3, 1), np.int64))
    ((_, unmatched),) = in_parts(
        [Gatherer(join, load(join, []), nothing, lambda *_: ("", 0)) for join in joins]
    )
    for rows, block, positions in found:
        was_sent = positions >= 0
        columns = unpack_columns(schema, block.data, block.offsets[positions[was_sent]])
        yield rows.adding({n: spread(one, was_sent, unmatched[n]) for n, one in columns.items()})


def load(join: Join, blocks: list[Block]) -> SortedRows:
    """A table in memory, from its rows in any order. It empties `blocks`."""
    with closing(TableBuilder(join)) as builder:
        if blocks:
            block = Block.sorted(blocks)
            blocks.clear()
            for start in range(0, len(block), STEP_ROWS):
                builder.append(block.part(start, min(start + STEP_ROWS, len(block))))
        theirs = builder.rows()
        return replace(theirs, directory=Directory.of(theirs.words))


def _in_steps(rows: Ints) -> Iterator[Ints]:
    return (rows[start : start + STEP_ROWS] for start in range(0, len(rows), STEP_ROWS))


def _results(
    tables: dict[Join, SortedRows], carried: Schema, name: NameRecord, ours: Block
) -> Iterator[Block]:
    """The columns for a sorted block of our rows."""
    assert ours.ranks is not None
    words, ids = words_of(ours.keys, ours.ranks), ours.ranks[:, ID].astype(np.uint64)
    times = unpack_columns(carried, ours.data, ours.offsets[:-1])
    gatherers = [
        Gatherer(join, theirs, match(join, theirs, words, times.get(join.own_time or "")), name)
        for join, theirs in tables.items()
    ]
    for part, columns in in_parts(gatherers):
        yield Block(ids[part], *pack_columns(list(columns.values()), len(ids[part])))
