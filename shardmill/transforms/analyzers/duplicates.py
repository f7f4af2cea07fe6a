"""Exact de-duplication: of the rows that are equal, the first in the input stays."""

from dataclasses import dataclass

import numpy as np

from shardmill.core.columns import Column
from shardmill.core.kernels.xxh64 import hash_strings
from shardmill.transforms.expressions.analyzer import Analyzer
from shardmill.transforms.expressions.backend import Backend
from shardmill.transforms.expressions.canonical import canonical_bytes
from shardmill.transforms.expressions.registry import analyzer, operation
from shardmill.transforms.expressions.table import Table, group_keys


def _digest(columns: list[Column]) -> list[Column]:
    """128 bits, at which a false match is far less likely than a hardware fault."""
    content = canonical_bytes(columns, exact=True)
    return [Column("int64", hash_strings(*content, seed).view(np.int64)) for seed in (1, 2)]


@analyzer
@dataclass(frozen=True)
class Duplicates(Analyzer):
    """Inputs: the row ids, then the columns. The table holds the contents that repeat."""

    is_stored = False

    def per(self, inputs: tuple[int, ...]) -> tuple[int, ...]:
        return ()

    def summarise(self, inputs: list[Column]) -> Table:
        ids, *columns = inputs
        rows = Table(_digest(columns), {"first": ids.values, "repeats": np.zeros(len(ids), bool)})
        return self.merge(rows)

    def merge(self, summaries: Table) -> Table:
        groups, keys, count = group_keys(summaries.keys, len(summaries))
        first = np.full(count, np.iinfo(np.uint64).max, np.uint64)
        np.minimum.at(first, groups, summaries.values["first"])
        repeats = np.bincount(groups, 1 + summaries.values["repeats"], count) > 1
        return Table(keys, {"first": first, "repeats": repeats})

    def conclude(self, summary: Table) -> Table:
        return summary.take(np.flatnonzero(summary.values["repeats"]))


@operation
def is_first(xp: Backend, table: Table, ids: Column, *columns: Column) -> Column:
    """Only filters use it, so it needs no TensorFlow form."""
    rows = xp.find(table, _digest(list(columns)))
    first = rows < 0
    first[rows >= 0] = table.values["first"][rows[rows >= 0]] == ids.values[rows >= 0]
    return Column("bool", first)
