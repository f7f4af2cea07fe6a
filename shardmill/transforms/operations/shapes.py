"""Operations that change a column's shape, or put lists and tensors together."""

from dataclasses import replace
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from shardmill.core.columns import Column
from shardmill.core.errors import SpecError
from shardmill.core.schema import FLOATS, ColumnType
from shardmill.spec.section import OneOrMore
from shardmill.transforms.expressions.alignment import (
    align,
    alike,
    all_of,
    as_integer,
    as_list,
    filled,
    item_places,
    list_lengths,
    only_where,
    scalar,
    with_item_shape,
)
from shardmill.transforms.expressions.backend import Array, Backend
from shardmill.transforms.expressions.builder import Builder, Expression
from shardmill.transforms.expressions.literals import in_dtype_of, time_beside
from shardmill.transforms.expressions.provenance import maker_of_id_zero, with_few_copies
from shardmill.transforms.expressions.registry import function, operation, recipe
from shardmill.transforms.expressions.sizes import check_list_size, check_repeated_text, check_width
from shardmill.transforms.expressions.table import Table

MAX_ONE_HOT = 10_000

MAX_PAD = 100_000
FILL_ITEMS = "fill_items"


@function
def reshape(xp: Backend, x: Column, shape: OneOrMore[int]) -> Column:
    """Each row in another shape. A list takes [-1, ...], and is regrouped into such items."""
    try:
        if x.offsets is None:
            item_shape = np.empty(x.item_shape, bool).reshape(shape).shape
            return replace(x, values=with_item_shape(xp, x.values, item_shape))
        first, *rest = shape
        if first != -1 or min(rest, default=1) < 1:
            raise ValueError
    except ValueError:
        raise SpecError(f"{x.type} cannot be reshaped to {shape}") from None
    old, new = x.type.width, int(np.prod(rest))
    xp.fail_if(list_lengths(x) * old % new != 0, f"a list does not divide into items of {rest}")
    values = xp.reshape(x.values, (xp.length(x.values) * old // new, *rest))
    return replace(x, values=values, offsets=x.offsets * old // new)


@operation
def index(xp: Backend, x: Column, *, parts: list[Any]) -> Column:
    """`x[2]`, `x[:, 0]`, `x[-50:]`. A part is a position, or a slice's three bounds."""
    picks = [slice(*part) if isinstance(part, list) else part for part in parts]
    if x.offsets is not None:
        head = picks.pop(0)
        x = _slice_list(xp, x, head) if isinstance(head, slice) else _list_item(xp, x, head)
    try:
        if not np.empty(x.item_shape, bool)[tuple(picks)].size:
            raise ValueError("that selects nothing")
    except (IndexError, TypeError, ValueError) as error:
        raise SpecError(f"{x.type} cannot be indexed like that: {error}") from None
    return replace(x, values=x.values[(slice(None), *picks)])


@operation
def items_where(xp: Backend, x: Column, condition: Column) -> Column:
    """`x[condition]`: the items of a list for which an equally long list of conditions holds."""
    if condition.dtype != "bool" or len(condition.type.shape) != 1:
        raise SpecError(
            "an index must be a constant, such as -1 or 2:5, or a list with one condition for "
            f"each item, as in x[x > 0], but this is {condition.type}"
        )
    aligned = align(xp, as_list(xp, x), as_list(xp, condition))
    items, flags = aligned.values
    flags = with_item_shape(xp, flags, ())
    offsets = xp.take(xp.offsets(xp.cast(flags, "int64")), aligned.offsets)
    return Column(x.dtype, xp.take(items, xp.nonzero(flags)), aligned.valid, offsets)


def _list_item(xp: Backend, x: Column, position: int) -> Column:
    """The item at a position in each list, which is missing if the list is too short."""
    lengths = list_lengths(x)
    places = _from_start(lengths, position)
    present = (places >= 0) & (places < lengths)
    found = xp.take(x.values, xp.take(x.offsets[:-1] + places, xp.nonzero(present)))
    blank = xp.constant(Column.missing(ColumnType(x.dtype, x.item_shape), 1).values)
    numbers = xp.offsets(xp.cast(present, "int64"))[1:]
    return Column(x.dtype, xp.take(xp.concatenate(blank, found), numbers), present)


def _slice_list(xp: Backend, x: Column, part: slice) -> Column:
    """Python's slice of each list."""
    given = [bound for bound in (part.start, part.stop, part.step) if bound is not None]
    if part.step == 0 or not all(isinstance(bound, int) for bound in given):
        raise SpecError("a slice takes integers, and its step cannot be zero")
    if not given:
        return x
    lengths, step = list_lengths(x), _within_reach(part.step or 1)
    low, high = (lengths * 0, lengths) if step > 0 else (lengths * 0 - 1, lengths - 1)

    def place(bound: int | None, default: Array) -> Array:
        if bound is None:
            return default
        return xp.math("minimum", xp.math("maximum", _from_start(lengths, bound), low), high)

    start = place(part.start, low if step > 0 else high)
    stop = place(part.stop, high if step > 0 else low)
    counts = -xp.math("floor_divide", start - stop, scalar(xp, step))
    offsets = xp.offsets(xp.math("maximum", counts, scalar(xp, 0)))
    rows, places = item_places(xp, offsets)
    positions = xp.take(x.offsets[:-1] + start, rows) + places * step
    return replace(x, values=xp.take(x.values, positions), offsets=offsets)


def _from_start(lengths: Array, position: int) -> Array:
    """A position in each list, where a negative one counts from its end."""
    origins = lengths if position < 0 else lengths * 0
    return origins + _within_reach(position)


def _within_reach(position: int) -> int:
    """The position, limited to a size that is past the end of any list but cannot overflow."""
    return max(-(2**61), min(int(position), 2**61))


@function
def length(xp: Backend, x: Column) -> Column:
    """The items of a list (0 if it is missing), a tensor's first size, or a string's bytes."""
    if x.offsets is not None:
        return Column("int64", list_lengths(x))
    if x.item_shape:
        return Column("int64", filled(xp, x.item_shape[0], xp.rows), x.valid)
    if x.dtype != "bytes":
        raise SpecError(f"a single {x.dtype} has no length")
    return Column("int64", xp.text_length(x.values), x.valid)


@recipe
def one_hot(
    build: Builder, x: Expression, depth: Annotated[int, Field(ge=1, le=MAX_ONE_HOT)] | None = None
) -> Expression:
    """Ids as rows of 0 and 1. Without `depth`, there is a place for each id that `x` can have."""
    node = x.node
    if depth is None and node.op == "token_id":
        reserved = {"reserve": node.options["reserve"]} if node.options.get("reserve") else {}
        table, buckets = build[node.inputs[1]], node.options["oov_buckets"]
        return build.op("indicator", x, table, depth=buckets, **reserved)
    if depth is None and node.op == "bucket":
        depth = build[node.inputs[1]].sample.values["quantiles"].shape[-1] + 1
    if depth is None and node.op == "hash_bucket":
        depth = node.options["num_buckets"]
    if depth is None:
        raise SpecError(
            "one_hot needs a depth, unless it is of vocabulary, bucketize or hash_bucket"
        )
    return build.op("indicator", x, depth=depth)


@operation
def indicator(
    xp: Backend, x: Column, vocabulary: Table | None = None, *, depth: int, reserve: int = 0
) -> Column:
    """The operation of `one_hot`. An id outside the depth, such as -1, gives all zeros."""
    if vocabulary is not None:
        size = vocabulary.derive("size", lambda: int(vocabulary.values["id"].max(initial=-1)) + 1)
        depth = max(depth + max(size, reserve), 1)
    if depth > MAX_ONE_HOT:
        raise SpecError(f"{xp.expression} has depth {depth}, and the limit is {MAX_ONE_HOT}")
    check_list_size(xp, x.offsets, x.type.width * depth)
    ids = with_item_shape(xp, as_integer(xp, x).values, (*x.item_shape, 1))
    return replace(
        x, dtype="float32", values=xp.cast(ids == xp.constant(np.arange(depth)), "float32")
    )


@recipe
def stack(build: Builder, *scalars: Expression) -> Expression:
    if not scalars:
        raise SpecError("stack needs one or more columns")
    if shaped := [part for part in scalars if part.type.shape]:
        found = f"{shaped[0].node.text} is {shaped[0].type}"
        raise SpecError(f"stack takes one value a row, but {found}; use concat")
    return build.op("stack", *scalars)


@operation
def stack_(xp: Backend, *columns: Column) -> Column:
    """Scalars as one tensor, which is missing if any of them is."""
    return _end_to_end(xp, [_as_one_item(xp, column) for column in alike(xp, *columns)])


@recipe
def concat(build: Builder, *parts: Expression) -> Expression:
    if not any(part.type.shape for part in parts):
        raise SpecError("concat needs a list or tensor; for single values use stack, or cross")
    widest = max(parts, key=lambda part: len(part.type.shape))
    joined = build.op("concat", *(_beside(build, part, widest) for part in parts))
    return with_few_copies(build, joined) if joined.type.is_list else joined


@operation
def concat_(xp: Backend, *columns: Column) -> Column:
    """Lists and tensors end to end. A column with one axis fewer is a single item."""
    shape = max((column.type.shape for column in columns), key=len)[1:]
    parts = [
        _as_one_item(xp, column) if column.type.shape == shape else column
        for column in alike(xp, *columns)
    ]
    if any(not part.type.shape or part.type.shape[1:] != shape for part in parts):
        types = " and ".join(str(column.type) for column in columns)
        raise SpecError(f"the items of {types} differ in shape")
    if all(part.offsets is None for part in parts):
        return _end_to_end(xp, parts)
    # Serving cannot tell a missing list from an empty one, so only the other parts can be missing.
    present = all_of(*(part.valid for part in parts if part.offsets is None))
    lists = [as_list(xp, replace(part, valid=None)) for part in parts]
    return only_where(xp, present, _join_lists(xp, lists))


def _beside(build: Builder, item: Expression, items: Expression) -> Expression:
    """A constant in the dtype of the items that it joins, if that dtype holds it."""
    return in_dtype_of(build, time_beside(build, item, items), items)


def _as_one_item(xp: Backend, column: Column) -> Column:
    return replace(column, values=with_item_shape(xp, column.values, (1, *column.item_shape)))


def _end_to_end(xp: Backend, tensors: list[Column]) -> Column:
    check_width(sum(tensor.type.width for tensor in tensors))
    values = xp.concatenate(*(tensor.values for tensor in tensors), axis=1)
    return Column(tensors[0].dtype, values, all_of(*(tensor.valid for tensor in tensors)))


def _join_lists(xp: Backend, lists: list[Column]) -> Column:
    """Each row's lists, end to end. A piece is the items of one column in one row."""
    starts, before = [], 0
    for part in lists:
        starts.append(part.offsets[:-1, None] + before)
        before += xp.length(part.values)
    piece_starts, piece_lengths = (
        xp.reshape(xp.concatenate(*by_list, axis=1), (xp.rows * len(lists),))
        for by_list in (starts, [list_lengths(part)[:, None] for part in lists])
    )
    offsets = xp.offsets(piece_lengths)
    pieces, places = item_places(xp, offsets)
    items = xp.concatenate(*(part.values for part in lists))
    joined = xp.take(items, xp.take(piece_starts, pieces) + places)
    return Column(
        lists[0].dtype, joined, None, xp.take(offsets, xp.arange(xp.rows + 1) * len(lists))
    )


@recipe
def pad(
    build: Builder,
    x: Expression,
    length: Annotated[int, Field(ge=1, le=MAX_PAD)],
    value: Expression | None = None,
    side: Literal["start", "end"] = "end",
) -> Expression:
    return build.op("pad", x, _padding(build, x, value), length=length, side=side)


def _padding(build: Builder, x: Expression, value: Expression | None) -> Expression:
    if value is None and (maker := maker_of_id_zero(build, x)):
        advice = "give it reserve=1" if maker.node.op == "token_id" else "add 1 to it"
        raise SpecError(
            f"the padding 0 is also an id of {maker.node.text}, so a model could not tell them "
            f"apart; {advice}, or choose the padding with value="
        )
    return _beside(build, value or build.constant("" if x.type.dtype == "bytes" else 0), x)


@operation
def pad_(xp: Backend, x: Column, value: Column, *, length: int, side: str) -> Column:
    """A list as a tensor of `length` items, filled up or cut on one side."""
    x, value = alike(xp, as_list(xp, x), value)
    items = _with_padding(xp, x, value, length, length - list_lengths(x))
    starts, stops = x.offsets[:-1, None], x.offsets[1:, None]
    positions = (starts if side == "end" else stops - length) + xp.constant(np.arange(length))
    own_fill = xp.length(x.values) + xp.arange(xp.rows)[:, None]
    positions = xp.where((positions >= starts) & (positions < stops), positions, own_fill)
    is_padded = None if value.valid is None else value.valid | (list_lengths(x) >= length)
    return Column(x.dtype, xp.take(items, positions), is_padded)


def _with_padding(xp: Backend, x: Column, value: Column, length: int, gaps: Array) -> Array:
    """The items of the lists, then for each row the item that fills its `gaps` in a `length`."""
    if value.type.shape not in ((), x.item_shape):
        raise SpecError(f"{x.type} cannot be padded with {value.type}")
    check_width(length * x.type.width)
    check_repeated_text(xp, value, gaps * (x.type.width // value.type.width))
    fills = with_item_shape(xp, value.values, value.item_shape or (1,) * len(x.item_shape))
    return xp.concatenate(x.values, xp.broadcast(fills, (xp.rows, *x.item_shape)))


@recipe
def chunks(
    build: Builder,
    x: Expression,
    n: Annotated[int, Field(ge=1, le=MAX_PAD)],
    value: Expression | None = None,
) -> Expression:
    return build.op("chunks", x, _padding(build, x, value), length=n)


@operation
def chunks_(xp: Backend, x: Column, value: Column, *, length: int) -> Column:
    """A list as a list of tensors of `length` items each. The last one is filled up."""
    x, value = alike(xp, as_list(xp, x), value)
    counts = (list_lengths(x) + length - 1) // length
    gaps = counts * length - list_lengths(x)
    items = _with_padding(xp, x, value, length, gaps)
    offsets = xp.offsets(counts)
    rows, places = item_places(xp, offsets)
    starts, stops = xp.take(x.offsets, rows) + places * length, xp.take(x.offsets, rows + 1)
    positions = starts[:, None] + xp.constant(np.arange(length))
    own_fill = xp.length(x.values) + rows[:, None]
    positions = xp.where(positions < stops[:, None], positions, own_fill)
    is_padded = None if value.valid is None else value.valid | (gaps == 0)
    return only_where(xp, is_padded, Column(x.dtype, xp.take(items, positions), x.valid, offsets))


@operation
def fill_items(xp: Backend, x: Column, *, value: Any) -> Column:
    """A joined list with `value` for each NaN. Other gaps are filled as the list is read."""
    if x.dtype not in FLOATS:
        return x
    stand_in = xp.constant(np.asarray(value, x.type.numpy))
    return replace(x, values=xp.where(xp.math("isnan", x.values), stand_in, x.values))
