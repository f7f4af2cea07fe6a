"""Tokens to ids, by falling count."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from shardmill.core.columns import Column, offsets_of
from shardmill.core.errors import SpecError
from shardmill.core.schema import FLOATS
from shardmill.transforms.analyzers.grouping import Grouping, Samples, find_keys
from shardmill.transforms.expressions.alignment import align, as_key, as_text, scalar
from shardmill.transforms.expressions.analyzer import Analyzer
from shardmill.transforms.expressions.backend import Array, Backend
from shardmill.transforms.expressions.builder import Builder, Expression, Fit, Keys
from shardmill.transforms.expressions.numpy_backend import NumpyBackend
from shardmill.transforms.expressions.registry import analyzer, operation, recipe
from shardmill.transforms.expressions.table import Table, group_keys


@analyzer
@dataclass(frozen=True)
class Vocabulary(Analyzer):
    """Inputs: the tokens, then the keys. In the table, the token is the last key."""

    top_k: int | None
    min_count: int
    reserve: int = 0  # The first id.

    def summarise(self, inputs: list[Column]) -> Table:
        x, *keys = inputs
        x = as_key(NumpyBackend(len(x)), x)
        samples = Samples.of(x, keys, [])
        tokens = Column(x.dtype, samples.values.reshape(-1))
        return self.merge(Table([*samples.keys, tokens], {"count": np.ones(len(tokens), np.int64)}))

    def merge(self, summaries: Table) -> Table:
        groups, keys, count = group_keys(summaries.keys, len(summaries))
        counts = np.zeros(count, np.int64)
        np.add.at(counts, groups, summaries.values["count"])
        return Table(keys, {"count": counts})

    def conclude(self, summary: Table) -> Table:
        frequent = summary.take(np.flatnonzero(summary.values["count"] >= self.min_count))
        return self._rank(frequent) if self.top_k else frequent

    def arrange(self, statistics: Table) -> Table:
        return self._rank(statistics)

    def _rank(self, table: Table) -> Table:
        text = as_text(NumpyBackend(len(table)), table.keys[-1])
        counts = Column("int64", table.values["count"])
        table = table.sorted((counts, "descending"), (text, "descending"), keys=-1)
        groups, _, _ = group_keys(table.keys[:-1], len(table))
        ranks = np.arange(len(table)) - offsets_of(np.bincount(groups))[groups]
        ranked = Table(table.keys, {"id": ranks + self.reserve, "count": table.values["count"]})
        return ranked.take(np.flatnonzero(ranks < self.top_k)) if self.top_k else ranked


@recipe
def vocabulary(
    build: Builder,
    x: Expression,
    *,
    top_k: PositiveInt | None = None,
    min_count: PositiveInt = 1,
    oov_buckets: NonNegativeInt = 0,
    reserve: Annotated[int, Field(ge=0, lt=2**31)] = 0,
    over: Keys = (),
    per: Keys = (),
    fit: Fit = "train",
) -> Expression:
    for one in (x, *over):
        if one.type.dtype in FLOATS:
            raise SpecError(
                'a vocabulary needs text or integers; use cast(x, "int64") or bucketize'
            )
        if (one.type.dtype == "bytes") != (x.type.dtype == "bytes"):
            raise SpecError(
                f"{x.node.text} is {x.type}, but {one.node.text} is {one.type}; "
                'cast(x, "bytes") gives an integer\'s digits'
            )
    tokens = Grouping(over, per).values(build, x, as_keys=True)
    reserved = {"reserve": reserve} if reserve else {}  # Fits from before the option have none.
    table = build.analyzer(
        "vocabulary", tokens, *per, fit=fit, top_k=top_k, min_count=min_count, **reserved
    )
    return build.op("token_id", x, table, *per, oov_buckets=oov_buckets, **reserved)


@operation
def token_id(
    xp: Backend, x: Column, table: Table, *keys: Column, oov_buckets: int, reserve: int = 0
) -> Column:
    columns = [as_key(xp, column) for column in (*keys, x)]
    aligned = align(xp, *columns)
    rows = find_keys(xp, table, columns, aligned.values)
    xp.note_unseen(aligned.rows_with(rows < 0))
    ids = _pick(xp, table, "id", rows, -1) if keys or reserve else rows
    if not oov_buckets:
        return aligned.column("int64", ids)
    size = scalar(xp, len(table))
    if keys:
        sizes = table.derive("sizes", lambda: _sizes(table))
        size = _pick(xp, sizes, "size", find_keys(xp, sizes, columns[:-1], aligned.values[:-1]), 0)
    text = as_text(xp, aligned.column(columns[-1].dtype, aligned.values[-1])).values
    bucket = reserve + size + xp.hash_bucket(text, oov_buckets)
    return aligned.column("int64", xp.where(rows < 0, bucket, ids))


def _sizes(table: Table) -> Table:
    groups, keys, count = group_keys(table.keys[:-1], len(table))
    return Table(keys, {"size": np.bincount(groups, minlength=count)})


def _pick(xp: Backend, table: Table, field: str, rows: Array, default: int) -> Array:
    padded = table.derive(field, lambda: np.concatenate([[default], table.values[field]]))
    return xp.take(xp.constant(padded), rows + 1)
