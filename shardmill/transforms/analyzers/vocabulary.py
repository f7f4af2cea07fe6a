"""Vocabularies, which number tokens by falling count."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt, PositiveInt

from shardmill.core.columns import Column, offsets_of
from shardmill.core.errors import SpecError
from shardmill.core.schema import FLOATS
from shardmill.transforms.analyzers.grouping import Grouping, Samples, find_keys
from shardmill.transforms.expressions.alignment import align, as_key, as_text, scalar
from shardmill.transforms.expressions.analyzer import Analyzer
from shardmill.transforms.expressions.backend import Array, Backend
from shardmill.transforms.expressions.builder import Builder, Expression, FittedOn, Keys
from shardmill.transforms.expressions.numpy_backend import NumpyBackend
from shardmill.transforms.expressions.registry import analyzer, operation, recipe
from shardmill.transforms.expressions.table import ReadParts, Table, group_keys

# A column of a table that `refit` has grown. The ids of these tokens lie after the OOV buckets,
# whose number belongs to the operation, so the column "id" leaves them out: see `ids_of`.
ADDED = "added"


@analyzer
@dataclass(frozen=True)
class Vocabulary(Analyzer):
    """Counts tokens, and numbers them.

    Inputs: the tokens, then the keys. In the table, the token is the last key.
    """

    top_k: int | None
    min_count: int
    reserve: int = 0  # The first id.

    def summarise(self, inputs: list[Column]) -> Table:
        x, *keys = inputs
        x = as_key(NumpyBackend(len(x)), x)
        samples = Samples.of(x, keys, [])
        tokens = Column(x.dtype, samples.values.reshape(-1))
        counts = np.ones(len(tokens), np.int64)
        return self.merge(Table([*samples.keys, tokens], {"count": counts}))

    def merge(self, summaries: Table) -> Table:
        groups, keys, count = group_keys(summaries.keys, len(summaries))
        counts = np.zeros(count, np.int64)
        np.add.at(counts, groups, summaries.values["count"])
        return Table(keys, {"count": counts})

    def conclude(self, summary: Table) -> Table:
        if self.min_count > 1:
            summary = summary.take(np.flatnonzero(summary.values["count"] >= self.min_count))
        return self._top(summary)

    def trim(self, parts: list[Table]) -> list[Table]:
        is_due = self.top_k and sum(map(len, parts)) > 2 * max(self.top_k, len(parts[0]))
        return [self._top(Table.concatenate(parts))] if is_due else parts

    def arrange_parts(self, read_parts: ReadParts) -> Table:
        kept: list[Table] = []
        for part in read_parts():
            kept = self.trim([*kept, part])
        kept = [Table.concatenate(kept)]  # The parts are freed before the sort.
        return self._rank(self._top(kept[0]))

    def extend(self, known: Table, fitted: Table) -> Table:
        """Give new tokens their key's next ids, in their own order, as far as `top_k` allows."""
        new = fitted.take(np.flatnonzero(fitted.find_in(known) < 0))
        values = known.values | {ADDED: _is_added(known)}
        added = Table(new.keys, new.values | {ADDED: np.ones(len(new), bool)})
        both = Table.concatenate([Table(known.keys, values), added])
        both = both.sorted((Column("int64", np.arange(len(both))), "ascending"), keys=-1)
        both = self._numbered(both)
        return both if both.values[ADDED].any() else known

    def renew(self, known: Table, fitted: Table) -> Table:
        """Add new tokens as `extend` does, and give the known tokens this run's counts."""
        counts = np.append(fitted.values["count"], 0)[known.find_in(fitted)]
        return self.extend(Table(known.keys, known.values | {"count": counts}), fitted)

    def _top(self, table: Table) -> Table:
        """The tokens that `top_k` keeps, in no order. Selecting is much faster than sorting."""
        if not self.top_k or len(table) <= self.top_k:
            return table
        if len(table.keys) > 1:
            ranked = self._rank(table)
            return Table(ranked.keys, {"count": ranked.values["count"]})
        counts, surplus = table.values["count"], len(table) - self.top_k
        lowest = np.partition(counts, surplus)[surplus]
        above, tied = np.flatnonzero(counts > lowest), np.flatnonzero(counts == lowest)
        text = as_text(NumpyBackend(len(tied)), table.keys[0].take(tied)).to_arrow()
        dropped = len(above) + len(tied) - self.top_k
        order = Column.from_arrow(pc.partition_nth_indices(text, pivot=dropped)).values
        return table.take(np.concatenate([above, tied[order[dropped:]]]))

    def _rank(self, table: Table) -> Table:
        text = as_text(NumpyBackend(len(table)), table.keys[-1])
        counts = Column("int64", table.values["count"])
        table = table.sorted((counts, "descending"), (text, "descending"), keys=-1)
        return self._numbered(table)

    def _numbered(self, table: Table) -> Table:
        """Number each key's tokens in the order in which they stand, and keep the first `top_k`."""
        groups, _, _ = group_keys(table.keys[:-1], len(table))
        ranks = np.arange(len(table)) - offsets_of(np.bincount(groups))[groups]
        others = {name: values for name, values in table.values.items() if name != "id"}
        ranked = Table(table.keys, {"id": ranks + self.reserve} | others)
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
    fit: FittedOn = "train",
) -> Expression:
    for tokens in (x, *over):
        if tokens.type.dtype in FLOATS:
            raise SpecError(
                'a vocabulary needs text or integers; use cast(x, "int64") or bucketize'
            )
        if (tokens.type.dtype == "bytes") != (x.type.dtype == "bytes"):
            raise SpecError(
                f"{x.node.text} is {x.type}, but {tokens.node.text} is {tokens.type}; "
                'cast(x, "bytes") gives an integer\'s digits'
            )
    dtypes = {tokens.type.dtype for tokens in (x, *over)}
    if "uint64" in dtypes and any(dtype.startswith("int") for dtype in dtypes):
        # A table holds 64 bits a token, in which -1 is also 2**64 - 1. Their digits differ.
        x, *digits = (build.op("cast", tokens, dtype="bytes") for tokens in (x, *over))
        over = tuple(digits)
    tokens = Grouping(over, per).values(build, x, as_keys=True)
    reserved = {"reserve": reserve} if reserve else {}  # 0 is left out, as in stored fits.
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
    ids = rows
    if keys or reserve or ADDED in table.values:
        ids = _pick(xp, table, ("ids", oov_buckets), lambda: ids_of(table, oov_buckets), rows, -1)
    if not oov_buckets:
        return aligned.column("int64", ids)
    sizes = table.derive("sizes", lambda: _first_sizes(table))
    if keys:
        own = find_keys(xp, sizes, columns[:-1], aligned.values[:-1])
        size = _pick(xp, sizes, "padded", lambda: sizes.values["size"], own, 0)
    else:
        size = scalar(xp, sizes.values["size"][0])
    text = as_text(xp, aligned.column(columns[-1].dtype, aligned.values[-1])).values
    bucket = reserve + size + xp.hash_bucket(text, oov_buckets)
    return aligned.column("int64", xp.where(rows < 0, bucket, ids))


def ids_of(table: Table, oov_buckets: int) -> NDArray[np.int64]:
    """The id of each token of a vocabulary."""
    return table.values["id"] + oov_buckets * _is_added(table)


def _is_added(table: Table) -> NDArray[np.bool_]:
    return table.values.get(ADDED, np.zeros(len(table), bool))


def _first_sizes(table: Table) -> Table:
    """The number of tokens that each key had in the first fit. Its OOV buckets start there."""
    groups, keys, count = group_keys(table.keys[:-1], len(table))
    return Table(keys, {"size": np.bincount(groups[~_is_added(table)], minlength=count)})


def _pick(
    xp: Backend, table: Table, name: Hashable, values: Callable[[], Any], rows: Array, default: int
) -> Array:
    padded = table.derive(name, lambda: np.concatenate([[default], values()]))
    return xp.take(xp.constant(padded), rows + 1)
