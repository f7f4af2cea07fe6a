"""An analyzer's summary as the rows of blocks, keyed by the hash of its keys, and back."""

from collections.abc import Iterable, Iterator

import numpy as np

from shardmill.core.schema import Schema
from shardmill.io.exchange.blocks import Block
from shardmill.io.exchange.columns import pack_columns, unpack_columns
from shardmill.transforms.analyzers.summaries import hash_keys
from shardmill.transforms.expressions.analyzer import Analyzer
from shardmill.transforms.expressions.table import Table


def to_block(summary: Table) -> Block:
    # With ranks, a receiver can read the rows of a single key in several blocks.
    ranks = np.arange(len(summary)).reshape(-1, 1)
    packed = pack_columns(list(summary.columns().values()), len(summary))
    return Block(hash_keys(summary), *packed, ranks)


def complete_summaries(
    analyzer: Analyzer, schema: Schema, blocks: Iterable[Block]
) -> Iterator[Table]:
    """Merged summaries, each of which has all that a range holds of its keys."""
    unfinished: list[Table] = []  # Of the last key, which the next block may go on with.

    def merged(block: Block, rows: np.ndarray) -> Table:
        summary = Table.of_columns(unpack_columns(schema, block.data, block.offsets[:-1][rows]))
        return analyzer.merge(Table.concatenate([*unfinished, summary]))

    for block in blocks:
        is_last = block.keys == block.keys.max()
        if not is_last.all():
            yield merged(block, ~is_last)
            unfinished = []
        unfinished = [merged(block, is_last)]
    yield from unfinished
