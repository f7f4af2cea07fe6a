"""Operations on text. Integers are taken as their decimal digits."""

from dataclasses import replace
from typing import Annotated

from pydantic import Field

from shardmill.core.columns import Column
from shardmill.core.errors import SpecError
from shardmill.transforms.expressions.alignment import align, as_text
from shardmill.transforms.expressions.backend import Backend
from shardmill.transforms.expressions.builder import Builder, Expression
from shardmill.transforms.expressions.registry import function, operation, recipe

Buckets = Annotated[int, Field(ge=1, lt=2**63)]


@function
def hash_bucket(xp: Backend, x: Column, num_buckets: Buckets) -> Column:
    return replace(x, dtype="int64", values=xp.hash_bucket(as_text(xp, x).values, num_buckets))


@recipe
def cross(build: Builder, *columns: Expression, num_buckets: Buckets | None = None) -> Expression:
    if len(columns) < 2:
        raise SpecError("cross needs two or more columns")
    joined = build.op("join", *columns, separator="_X_")
    return build.op("hash_bucket", joined, num_buckets=num_buckets) if num_buckets else joined


@operation
def join(xp: Backend, *columns: Column, separator: str) -> Column:
    aligned = align(xp, *(as_text(xp, column) for column in columns))
    texts = [aligned.expand(values) for values in aligned.values]
    return aligned.column("bytes", xp.join(texts, separator.encode()))


@function
def tokens(xp: Backend, x: Column) -> Column:
    if x.dtype != "bytes" or x.type.shape:
        raise SpecError(f"tokens needs one string a row, but this is {x.type}")
    words, offsets = xp.tokens(x.values)
    present = align(xp, Column("bytes", words, None, offsets), x)
    return present.column("bytes", present.values[0])
