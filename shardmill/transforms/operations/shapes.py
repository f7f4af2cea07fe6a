"""Operations that change a column's shape."""

from dataclasses import replace
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from shardmill.core.columns import Column
from shardmill.core.errors import SpecError
from shardmill.spec.section import OneOrMore
from shardmill.transforms.expressions.alignment import (
    as_integer,
    filled,
    list_lengths,
    with_item_shape,
)
from shardmill.transforms.expressions.backend import Backend
from shardmill.transforms.expressions.builder import Builder, Expression
from shardmill.transforms.expressions.registry import function, operation, recipe
from shardmill.transforms.expressions.table import Table

MAX_ONE_HOT = 10_000


@function
def reshape(xp: Backend, x: Column, shape: OneOrMore[int]) -> Column:
    """A list takes [-1, ...], and is regrouped into items of that shape."""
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
    """`x[2]`, `x[:, 0]`, `x[:128]`. A list can be cut to its first items."""
    picks = [slice(*part) if isinstance(part, list) else part for part in parts]
    if x.offsets is not None:
        head = picks.pop(0)
        stop = head.stop if isinstance(head, slice) and head == slice(head.stop) else -1
        if stop is not None and not (isinstance(stop, int) and stop >= 0):
            raise SpecError("a list can only be cut to its first items, as in x[:128]")
        if stop is not None:
            rows = xp.item_rows(x.offsets)
            places = xp.offsets(filled(xp, 1, xp.length(rows)))[:-1] - xp.take(x.offsets, rows)
            lengths = xp.math("minimum", list_lengths(x), filled(xp, stop, xp.rows))
            kept = xp.take(x.values, xp.nonzero(places < stop))
            x = replace(x, values=kept, offsets=xp.offsets(lengths))
    try:
        if not np.empty(x.item_shape, bool)[tuple(picks)].size:
            raise ValueError("that selects nothing")
    except (IndexError, TypeError, ValueError) as error:
        raise SpecError(f"{x.type} cannot be indexed like that: {error}") from None
    return replace(x, values=x.values[(slice(None), *picks)])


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
    """Without `depth`, there is a place for each id that `x` can have."""
    node = x.node
    if depth is None and node.op == "token_id":
        return build.op("indicator", x, build[node.inputs[1]], depth=node.options["oov_buckets"])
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
def indicator(xp: Backend, x: Column, vocabulary: Table | None = None, *, depth: int) -> Column:
    """An id outside the depth, such as -1, gives all zeros."""
    if vocabulary is not None:
        size = vocabulary.derive("size", lambda: int(vocabulary.values["id"].max(initial=-1)) + 1)
        depth = max(depth + size, 1)
    if depth > MAX_ONE_HOT:
        raise SpecError(f"{xp.expression} has depth {depth}, and the limit is {MAX_ONE_HOT}")
    ids = with_item_shape(xp, as_integer(xp, x).values, (*x.item_shape, 1))
    return replace(
        x, dtype="float32", values=xp.cast(ids == xp.constant(np.arange(depth)), "float32")
    )
