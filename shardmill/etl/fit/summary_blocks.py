"""Large summaries on their way through the exchange.

A summary is divided into bins by the hash of its keys. A row of its block holds a stretch of one
bin, column by column, so the exchange sorts and copies only a few thousand rows.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from shardmill.core.blocks import Block
from shardmill.core.columns import Column, Texts, offsets_of
from shardmill.core.kernels.compiler import Ints
from shardmill.core.kernels.xxh64 import hash_strings
from shardmill.core.packing import pack_columns, unpack_columns
from shardmill.core.schema import ColumnType, Schema
from shardmill.transforms.analyzers.summaries import hash_keys
from shardmill.transforms.expressions.analyzer import Accumulator, Analyzer
from shardmill.transforms.expressions.table import Table

_BIN_BITS = 12  # A worker holds the merged summary of at least one bin.
_STRETCH_BYTES = 64 << 10
_MERGED_BYTES = 1 << 20  # So much is merged at a time, which keeps its hash table in the cache.
_BYTE_LIST = ColumnType("uint8", (None,))


def to_block(summary: Table) -> Block:
    """The summary as rows whose keys are their bins' numbers."""
    bins = (hash_keys(summary) >> np.uint64(64 - _BIN_BITS)).astype(np.uint16)
    order, firsts = np.argsort(bins, kind="stable"), offsets_of(np.bincount(bins))
    step = _STRETCH_BYTES * len(summary) // max(summary.nbytes, 1) + 1
    bounds = np.union1d(firsts, np.arange(0, len(summary), step))
    columns = [Column("int64", np.diff(bounds))]
    for column in summary.take(order).columns().values():
        columns += _stretches(column, bounds)
    offsets, data = pack_columns(columns, len(bounds) - 1)
    keys = bins[order[bounds[:-1]]].astype(np.uint64)
    # With ranks that differ, a receiver can read a single bin in several blocks.
    return Block(keys, offsets, data, hash_strings(offsets, data).view(np.int64).reshape(-1, 1))


def bin_ranges(count: int) -> list[tuple[int, int]]:
    """The first and last keys of so many even ranges, or of each bin if there are fewer."""
    bounds = sorted({(part << _BIN_BITS) // count for part in range(count + 1)})
    return [(first, stop - 1) for first, stop in pairwise(bounds)]


def complete_summaries(
    analyzer: Analyzer, schema: Schema, blocks: Iterable[Block]
) -> Iterator[Table]:
    """Merged summaries, each of which has all that a range holds of its keys."""
    unfinished = Accumulator(analyzer)  # Of the last bin, which the next block may go on with.
    for block in blocks:
        *complete, last = _whole_bins(block)
        for rows in complete:
            summary = _unpack(schema, block, rows)
            yield analyzer.merge(Table.concatenate([*unfinished.summaries, summary]))
            unfinished = Accumulator(analyzer)
        unfinished.add(_unpack(schema, block, last))
    if unfinished.summaries:
        yield analyzer.merge(Table.concatenate(unfinished.summaries))


def _stretches(column: Column, bounds: Ints) -> list[Column]:
    """A column's bytes between each two bounds. Of text: the lengths, and then the strings."""
    if column.dtype == "bytes":
        offsets, data = column.values.buffers()
        lengths = Column("uint32", np.diff(offsets).astype(np.uint32))
        return [*_stretches(lengths, bounds), Column("uint8", data, None, offsets[bounds])]
    data = np.ascontiguousarray(column.values).reshape(-1).view(np.uint8)
    return [Column("uint8", data, None, bounds * (column.type.width * column.values.itemsize))]


def _unpack(schema: Schema, block: Block, rows: Ints) -> Table:
    """The summary that some rows of a block hold."""
    lists = len(schema) + sum(kind.dtype == "bytes" for kind in schema.values())
    packed = {"size": ColumnType("int64")} | {str(place): _BYTE_LIST for place in range(lists)}
    unpacked = unpack_columns(packed, block.data, block.offsets[rows])
    contents = (column.values for column in unpacked.values())
    size, columns = int(next(contents).sum()), {}
    for name, kind in schema.items():
        if kind.dtype == "bytes":
            offsets = offsets_of(next(contents).view(np.uint32))
            values: Any = Texts.from_buffers(offsets, next(contents))
        else:
            values = next(contents).view(kind.numpy).reshape(size, *kind.shape)
        columns[name] = Column(kind.dtype, values)
    return Table.of_columns(columns)


def _whole_bins(block: Block) -> list[Ints]:
    """A block's rows in groups of whole bins. The last bin is a group of its own."""
    order = np.argsort(block.keys, kind="stable")
    firsts = np.flatnonzero(np.diff(block.keys[order])) + 1
    groups = offsets_of(np.diff(block.offsets)[order])[firsts] // _MERGED_BYTES
    cuts = np.union1d(firsts[np.diff(groups, prepend=0) > 0], firsts[-1:])
    return np.split(order, cuts)
