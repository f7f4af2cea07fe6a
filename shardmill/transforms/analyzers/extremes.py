"""min and max of 64-bit integers and times, which the float64 of `moments` would round."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmill.core.columns import Column
from shardmill.core.schema import ColumnType
from shardmill.transforms.analyzers.grouping import (
    Grouping,
    Samples,
    Unseen,
    locate,
    without_pooled_axes,
)
from shardmill.transforms.expressions.alignment import filled, only_where
from shardmill.transforms.expressions.analyzer import Analyzer
from shardmill.transforms.expressions.backend import Backend
from shardmill.transforms.expressions.builder import Builder, Expression
from shardmill.transforms.expressions.registry import analyzer, operation
from shardmill.transforms.expressions.sizes import check_list_size
from shardmill.transforms.expressions.table import Table, group_keys


@analyzer
@dataclass(frozen=True)
class Extremes(Analyzer):
    """The count and exact range of each key and position. Inputs: the values, then the keys."""

    axes: list[int]
    dtype: str

    def summarise(self, inputs: list[Column]) -> Table:
        x, *keys = inputs
        samples = Samples.of(x, keys, self.axes)
        values = samples.values.astype(ColumnType(self.dtype).numpy, copy=False)
        values = values.reshape((len(values), *samples.shape))
        counts = np.ones(values.shape, np.int64)
        return self.merge(Table(samples.keys, {"count": counts, "min": values, "max": values}))

    def merge(self, summaries: Table) -> Table:
        groups, keys, count = group_keys(summaries.keys, len(summaries))
        limits = np.iinfo(ColumnType(self.dtype).numpy)

        def folded(field: str, combine: np.ufunc, start: int) -> NDArray[Any]:
            parts = summaries.values[field]
            if not keys:
                return combine.reduce(parts, keepdims=True, initial=start)
            totals = np.full((count, *parts.shape[1:]), start, parts.dtype)
            combine.at(totals, groups, parts)
            return totals

        lows, highs = folded("min", np.minimum, limits.max), folded("max", np.maximum, limits.min)
        return Table(keys, {"count": folded("count", np.add, 0), "min": lows, "max": highs})

    def readable(self, statistics: Table) -> dict[str, np.ndarray]:
        return without_pooled_axes(statistics, self.axes)


def exact_extreme(
    build: Builder, x: Expression, field: str, grouping: Grouping
) -> Expression | None:
    """The `min` or `max` in the values' own dtype. None if floats serve, or `unseen` is one."""
    dtype, unseen = grouping.wide_dtype(x), grouping.unseen
    if dtype is None:
        return None
    limits = np.iinfo(ColumnType(dtype).numpy)
    if not isinstance(unseen, str) and not (unseen % 1 == 0 and limits.min <= unseen <= limits.max):
        return None
    inputs = grouping.fitted(build, "extremes", x, as_keys=True, dtype=dtype)
    return build.op("extreme", *inputs, field=field, unseen=unseen, dtype=dtype)


@operation
def extreme(
    xp: Backend, table: Table, overall: Table, *keys: Column, field: str, unseen: Unseen, dtype: str
) -> Column:
    """The extreme of all rows, or of each row's key. It is missing if the fit saw no value."""
    own = table.values[field]
    if not keys:
        column = Column(dtype, xp.broadcast(xp.constant(own), (xp.rows, *own.shape[1:])))
    else:
        constant = 0 if isinstance(unseen, str) else int(unseen)
        last = np.full((1, *own.shape[1:]), constant, own.dtype)
        last = overall.values[field] if unseen == "global" else last
        values = table.derive((field, unseen), lambda: np.concatenate([own, last]))
        aligned, rows = locate(xp, table, keys, unseen)
        check_list_size(xp, aligned.offsets, math.prod((*aligned.item_shape, *own.shape[1:])))
        column = aligned.column(dtype, xp.take(xp.constant(values), rows))
    is_empty = not overall.keys and not overall.values["count"].any()
    return only_where(xp, filled(xp, False, xp.rows), column) if is_empty else column
