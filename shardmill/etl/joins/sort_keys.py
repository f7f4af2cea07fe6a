"""The order of a join's rows: by the digest of their key, then by table, time and row id.

In a block, the digest's first half is the key. The ranks are the rest of it with the table's
number in its last bits, the time, and the id.
"""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from shardmill.core.columns import Column
from shardmill.core.errors import DataError
from shardmill.core.kernels.compiler import Flags, Ints
from shardmill.core.kernels.xxh64 import hash_strings
from shardmill.core.rows import Rows
from shardmill.core.schema import FLOATS
from shardmill.etl.joins.join import Join
from shardmill.io.exchange.blocks import Block
from shardmill.io.exchange.columns import pack_columns
from shardmill.transforms.expressions.canonical import canonical_bytes

# For each key, the rows of every join's table come before ours.
OURS = (1 << 8) - 1
SIDE, TIME, ID = range(3)


def their_block(join: Join, number: int, rows: Rows) -> Block:
    """The rows that can match: those that pass the join's filter, and have a key and a time."""
    rows = join.filter.filter(rows, join.filter.filters, {}, Counter())
    time = join.spec.time and join.spec.time[1]
    rows = rows.keep(has_all(rows, [*join.spec.keys.values(), time]))
    return _block(rows, join.spec.keys.values(), time, join, number, join.carried)


def our_block(joins: list[Join], rows: Rows) -> tuple[Block, Flags]:
    """For joins of one lane, the rows that have a key and a time, and which those are."""
    keys, time, _ = joins[0].lane
    usable = has_all(rows, [*keys, time])
    carried = dict.fromkeys(join.own_time for join in joins if join.own_time)
    return _block(rows.keep(usable), keys, time, joins[0], OURS, carried), usable


def has_all(rows: Rows, names: Iterable[str | None]) -> Flags:
    """Which rows have a value, and not NaN, in each of the named columns."""
    flags = np.ones(len(rows), bool)
    for column in (rows.columns[name] for name in names if name is not None):
        if column.valid is not None:
            flags &= column.valid
        if column.dtype in FLOATS:
            flags &= ~np.isnan(column.values)
    return flags


def time_words(times: Column, as_floats: bool) -> Ints:
    """Integers that are ordered as the times are."""
    if as_floats:
        return flip_negatives((times.values.astype(np.float64) + 0.0).view(np.int64))
    words = times.values.astype(np.int64)
    if times.dtype == "uint64" and (words < 0).any():
        raise DataError(f"the time {times.values.max()} is too large for a join, which needs int64")
    return words


def flip_negatives(bits: Ints) -> Ints:
    """From the bits of floats to integers of the same order, and back."""
    return bits ^ ((bits >> 63) & np.iinfo(np.int64).max)


def _block(
    rows: Rows, keys: Iterable[str], time: str | None, join: Join, side: int, carried: Iterable[str]
) -> Block:
    columns = [rows.columns[name] for name in keys]
    content = canonical_bytes(columns or [Column("bool", np.ones(len(rows), bool))], exact=False)
    ranks = np.empty((len(rows), 3), np.int64)
    # At 120 bits, a false match is far less likely than a hardware fault.
    ranks[:, SIDE] = hash_strings(*content, 2).view(np.int64) & ~OURS | side
    ranks[:, TIME] = 0 if time is None else time_words(rows.columns[time], join.has_float_times)
    ranks[:, ID] = rows.ids.view(np.int64)
    packed = pack_columns([rows.columns[name] for name in carried], len(rows))
    return Block(hash_strings(*content, 1), *packed, ranks)
