"""Joining blocks of rows, by either strategy."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np

from shardmill.core.kernels.compiler import IntRows, Ints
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
                builder.append(block.take(order[sides == number]))
            own = order[sides == OURS]
            ranks: IntRows = block.ranks.take(own, axis=0)
            words = words_of(block.keys[own], ranks)
            times = unpack_columns(carried, block.data, block.offsets[own])
            gatherers = [
                Gatherer(
                    join, theirs, match(join, theirs, words, times.get(join.own_time or "")), name
                )
                for join, theirs in zip(joins, map(TableBuilder.rows, builders), strict=True)
            ]
            for part, columns in in_parts(gatherers):
                ids = ranks[part, ID].astype(np.uint64)
                yield Block(ids, *pack_columns(list(columns.values()), len(ids)))
            del gatherers  # They hold the spools' pages.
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
    """A table in memory, from its rows in any order."""
    with closing(TableBuilder(join)) as builder:
        if blocks:
            builder.append(Block.sorted(blocks))
        theirs = builder.rows()
        return replace(theirs, directory=Directory.of(theirs.words))
