"""The order of a join's rows: by the digest of their key, then by side, time and row id.

In a block, the digest's first half is the key. The ranks are its second half with the side in the
last bits, the time, and the id. A row's *words* are the same four numbers without the side.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from shardmill.core.blocks import Block
from shardmill.core.columns import Column
from shardmill.core.errors import DataError
from shardmill.core.kernels.compiler import Flags, IntRows, Ints, OutIntRows, Words, kernel
from shardmill.core.kernels.ordered import flip_negatives
from shardmill.core.kernels.xxh64 import hash_strings
from shardmill.core.packing import pack_columns
from shardmill.core.rows import Rows
from shardmill.core.schema import FLOATS
from shardmill.transforms.expressions.canonical import canonical_bytes, number_words
from shardmill.transforms.matching.rules import JoinRules

# The side of the left rows. Right tables that share a sort count from 0, so their rows come first.
LEFT = (1 << 8) - 1
TIME_WORD, ID_WORD = 2, 3
_TOP_BIT = np.uint64(1 << 63)


def filter_right(rules: JoinRules, rows: Rows) -> Rows:
    """The right rows that pass the join's filter. A `RowError` names those on which it fails."""
    return rules.filter.filter(rows, rules.filter.filters, {}, Counter())


def right_block(rules: JoinRules, rows: Rows, side: int = 0) -> Block:
    """The right rows that have a key and a time, of those that `filter_right` has kept."""
    keys, time = list(rules.spec.keys.values()), rules.right_time
    rows = rows.keep(have_values(rows, [*keys, time]))
    return _block(rules, rows, keys, time, side, rules.carried)


def left_block(joins: Sequence[JoinRules], rows: Rows) -> tuple[Block, Flags]:
    """For joins that sort alike, the left rows that have a key and a time, and which those are."""
    keys, time = list(joins[0].spec.keys), joins[0].left_time
    usable = have_values(rows, [*keys, time])
    carried = dict.fromkeys(rules.own_time for rules in joins if rules.own_time)
    return _block(joins[0], rows.keep(usable), keys, time, LEFT, carried), usable


def sides_of(block: Block) -> Ints:
    assert block.ranks is not None
    return block.ranks[:, 0] & LEFT


def words_of(block: Block) -> IntRows:
    """The words of a block's rows, which compare alike whichever side the rows are on."""
    assert block.ranks is not None
    _fill_words(block.keys, block.ranks, words := np.empty((len(block), 4), np.int64))
    return words


@kernel
def _fill_words(keys: Words, ranks: IntRows, words: OutIntRows) -> None:
    for row in range(len(keys)):
        words[row, 0], words[row, 1] = keys[row] ^ _TOP_BIT, ranks[row, 0] & ~LEFT
        words[row, TIME_WORD], words[row, ID_WORD] = ranks[row, 1], ranks[row, 2]


def time_words(times: Column, dtype: str) -> Ints:
    """Integers that are ordered as the times are, once those are rounded to this dtype."""
    if dtype in FLOATS:
        with np.errstate(over="ignore"):
            rounded = times.values.astype(dtype, copy=False)
        return flip_negatives((rounded.astype(np.float64) + 0.0).view(np.int64))
    words = times.values.astype(np.int64)
    if times.dtype == "uint64" and (words < 0).any():
        raise DataError(f"the time {times.values.max()} is too large for a join, which needs int64")
    return words


def have_values(rows: Rows, names: Iterable[str | None]) -> Flags:
    """Which rows have a value, and not NaN, in each of the named columns."""
    flags = np.ones(len(rows), bool)
    for column in (rows.columns[name] for name in names if name is not None):
        if column.valid is not None:
            flags &= column.valid
        if column.dtype in FLOATS:
            flags &= ~np.isnan(column.values)
    return flags


def _block(
    rules: JoinRules,
    rows: Rows,
    keys: list[str],
    time: str | None,
    side: int,
    carried: Iterable[str],
) -> Block:
    pairs = zip(keys, rules.key_dtypes, strict=True)
    return sortable_block(
        [_narrowed(rows.columns[name], dtype) for name, dtype in pairs],
        0 if time is None else time_words(rows.columns[time], rules.time_dtype),
        rows.select(carried),
        side,
    )


def sortable_block(keys: list[Column], times: Ints | int, rows: Rows, side: int = 0) -> Block:
    """The packed rows, ready to be sorted by these keys and time words."""
    keys = keys or [Column("bool", np.ones(len(rows), bool))]
    first_half, second_half = digests_of([*keys, *_large_integer_signs(keys)], exact=False)
    ranks = np.empty((len(rows), 3), np.int64)
    ranks[:, 0] = second_half | side
    ranks[:, 1], ranks[:, 2] = times, rows.ids.view(np.int64)
    if not rows.columns:  # As for most left rows.
        return Block(first_half, np.zeros(len(rows) + 1, np.int64), np.zeros(0, np.uint8), ranks)
    packed = pack_columns(list(rows.columns.values()), len(rows))
    return Block(first_half, *packed, ranks)


def digests_of(keys: list[Column], *, exact: bool) -> tuple[Words, Ints]:
    """The two halves of the digests of the keys' `canonical_bytes`, with room for a side."""
    content = canonical_bytes(keys, exact=exact)
    # At 120 bits, a false match is far less likely than a hardware fault.
    return hash_strings(*content, 1), hash_strings(*content, 2).view(np.int64) & ~LEFT


def _narrowed(key: Column, dtype: str | None) -> Column:
    """A float key in which 0.1 has become the narrower dtype's 0.1. Other values stay exact."""
    if dtype in (None, key.dtype):
        return key
    values, places = np.unique(key.values, return_inverse=True)
    with np.errstate(over="ignore"):
        narrow = values.astype(dtype)
    is_same_decimal = narrow.astype(str).astype(key.dtype) == values
    is_fraction = values != np.floor(values)
    return Column(key.dtype, np.where(is_same_decimal & is_fraction, narrow, values)[places])


def _large_integer_signs(keys: list[Column]) -> list[Column]:
    """A further key that tells apart numbers whose canonical bytes are equal, if there are any.

    An integer that float64 would round keeps its own bits, which are also those of some float, and
    of an integer of the other sign. Other rows are missing here, and so their digests stay.
    """
    signs = np.zeros(len(keys[0]), np.int64)
    for place, key in enumerate(keys):
        if key.dtype in ("int64", "uint64", "timestamp") and _has_large_values(key):
            keeps_bits = number_words(key, exact=False) == number_words(key, exact=True)
            if keeps_bits.any():
                signs += 3**place * np.where(keeps_bits, np.sign(key.values).astype(np.int64), 0)
    return [Column("int64", signs, signs != 0)] if signs.any() else []


def _has_large_values(integers: Column) -> bool:
    return integers.values.max(initial=0) >= 2**53 or integers.values.min(initial=0) <= -(2**53)
