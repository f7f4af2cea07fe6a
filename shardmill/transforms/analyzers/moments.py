"""count, sum, min, max, mean, var and std, all from one summary."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardmill.core.columns import Column
from shardmill.core.kernels.compiler import FloatRows, Floats, Ints, OutFloatRows, kernel
from shardmill.transforms.analyzers.extremes import exact_extreme
from shardmill.transforms.analyzers.grouping import (
    Grouping,
    Samples,
    Unseen,
    without_pooled_axes,
)
from shardmill.transforms.expressions.alignment import as_float
from shardmill.transforms.expressions.analyzer import Analyzer
from shardmill.transforms.expressions.builder import Builder, Expression, FittedOn, Keys
from shardmill.transforms.expressions.numpy_backend import NumpyBackend
from shardmill.transforms.expressions.registry import analyzer, recipe
from shardmill.transforms.expressions.table import Table, group_keys

# A summary is a float64 array [keys, field, position]. M2 is the variance times the count.
_COUNT, _SKIPPED, _SUM, _MIN, _MAX, _MEAN, _M2 = range(7)
_FIELDS = 7


@kernel
def _summarise(values: FloatRows, groups: Ints, state: OutFloatRows, drift: OutFloatRows) -> None:
    width = values.shape[1]
    for row in range(len(values)):
        at, sample = groups[row] * _FIELDS, values[row]
        counts, sums = state[at + _COUNT], state[at + _SUM]
        lows, highs = state[at + _MIN], state[at + _MAX]
        state[at + _SKIPPED, 0] += 1
        for place in range(width):
            value = sample[place]
            finite = value - value == 0
            counts[place] += 1.0 if finite else 0.0
            sums[place] += value if finite else 0.0
            # Without the added zero these become masked stores, which are slow on AMD's CPUs.
            lows[place] = min(lows[place], value if finite else np.inf) + 0.0
            highs[place] = max(highs[place], value if finite else -np.inf) + 0.0
    for at in range(0, len(state), _FIELDS):
        samples = state[at + _SKIPPED, 0]
        for place in range(width):
            state[at + _SKIPPED, place] = samples - state[at + _COUNT, place]
            state[at + _MEAN, place] = state[at + _SUM, place] / max(state[at + _COUNT, place], 1)
    # A second pass about the mean stays exact for data such as 1e9 ± 1, and corrects the mean.
    for row in range(len(values)):
        at, sample, drifts = groups[row] * _FIELDS, values[row], drift[groups[row]]
        means, squares = state[at + _MEAN], state[at + _M2]
        for place in range(width):
            value = sample[place]
            gap = value - means[place] if value - value == 0 else 0.0
            drifts[place] += gap
            squares[place] += gap * gap
    for at in range(0, len(state), _FIELDS):
        for place in range(width):
            shift = drift[at // _FIELDS, place] / max(state[at + _COUNT, place], 1)
            state[at + _MEAN, place] += shift
            state[at + _M2, place] -= shift * shift * state[at + _COUNT, place]


@kernel
def _summarise_vector(values: Floats, state: OutFloatRows) -> None:
    """`_summarise` for one key and one position, whose running totals stay in registers."""
    count, total, low, high, drift, squares = 0, 0.0, np.inf, -np.inf, 0.0, 0.0
    for value in values:
        if value - value == 0:
            count, total, low, high = count + 1, total + value, min(low, value), max(high, value)
    mean = total / max(count, 1)
    for value in values:
        if value - value == 0:
            drift, squares = drift + (value - mean), squares + (value - mean) * (value - mean)
    shift = drift / max(count, 1)
    state[_COUNT, 0], state[_SKIPPED, 0], state[_SUM, 0] = count, len(values) - count, total
    state[_MIN, 0], state[_MAX, 0] = low + 0.0, high + 0.0
    state[_MEAN, 0], state[_M2, 0] = mean + shift, squares - shift * shift * count


@kernel
def _merge(parts: FloatRows, groups: Ints, state: OutFloatRows) -> None:
    """Merge summaries by Chan's update, which subtracts no large squares."""
    for row in range(len(groups)):
        at, part = groups[row] * _FIELDS, row * _FIELDS
        for place in range(state.shape[1]):
            before, added = state[at + _COUNT, place], parts[part + _COUNT, place]
            gap = parts[part + _MEAN, place] - state[at + _MEAN, place]
            shift = gap * (added / max(before + added, 1))
            state[at + _MEAN, place] += shift
            state[at + _M2, place] += parts[part + _M2, place] + before * shift * gap
            for field in (_COUNT, _SKIPPED, _SUM):
                state[at + field, place] += parts[part + field, place]
            state[at + _MIN, place] = min(state[at + _MIN, place], parts[part + _MIN, place])
            state[at + _MAX, place] = max(state[at + _MAX, place], parts[part + _MAX, place])


def _blank(keys: int, shape: tuple[int, ...]) -> Any:
    state = np.zeros((keys, _FIELDS, *shape))
    state[:, _MIN], state[:, _MAX] = np.inf, -np.inf
    return state


def _flat(state: Any) -> Any:
    return state.reshape(len(state) * _FIELDS, math.prod(state.shape[2:]))


@analyzer
@dataclass(frozen=True)
class Moments(Analyzer):
    """The count, sum, range, mean and variance of each key and position.

    Inputs: the values, then the keys. NaN, infinities and missing rows count as skipped.
    """

    axes: list[int]

    def summarise(self, inputs: list[Column]) -> Table:
        x, *keys = inputs
        x = as_float(NumpyBackend(len(x)), x)
        if x.valid is not None and x.offsets is None:
            present = x.valid.reshape(-1, *(1 for _ in x.item_shape))
            x = Column(x.dtype, np.where(present, x.values, np.nan))
        if not keys and not self.axes:
            state = np.empty((1, _FIELDS))
            _summarise_vector(x.values.ravel(), _flat(state))
            return Table([], {"state": state})
        samples = Samples.of(x, keys, self.axes)
        groups, group_columns, count = group_keys(samples.keys, len(samples.values))
        state = _blank(count, samples.shape)
        if samples.values.size:
            drift = np.zeros((count, samples.values.shape[1]))
            _summarise(np.ascontiguousarray(samples.values), groups, _flat(state), drift)
        return Table(group_columns, {"state": state})

    def merge(self, summaries: Table) -> Table:
        parts = summaries.values["state"]
        groups, keys, count = group_keys(summaries.keys, len(parts))
        state = _blank(count, parts.shape[2:])
        _merge(_flat(parts), groups, _flat(state))
        return Table(keys, {"state": state})

    def conclude(self, summary: Table) -> Table:
        count, skipped, total, low, high, mean, m2 = np.moveaxis(summary.values["state"], 1, 0)
        constant = low == high  # Rounding must not give such data a tiny variance to divide by.
        variance = np.where(constant, 0, np.maximum(m2, 0) / np.maximum(count, 1))
        spread = {"min": low, "max": high, "mean": np.where(constant, low, mean), "var": variance}
        return Table(
            summary.keys,
            {"count": count.astype(np.int64), "skipped": skipped.astype(np.int64)}
            | {"sum": total.copy()}
            | {name: np.where(count > 0, values, np.nan) for name, values in spread.items()},
        )

    def readable(self, statistics: Table) -> dict[str, np.ndarray]:
        values = without_pooled_axes(statistics, self.axes)
        return values | {"std": np.sqrt(values["var"])}


def _countable(build: Builder, x: Expression) -> Expression:
    """A numeric stand-in for text, since `count` needs only to know whether a value is present."""
    return build.op("compare", x, x, symbol="==") if x.type.dtype == "bytes" else x


def _define(field: str, default: Unseen) -> None:
    def statistic(
        build: Builder,
        x: Expression,
        *,
        over: Keys = (),
        per: Keys = (),
        elementwise: bool = False,
        axis: int | None = None,
        unseen: Unseen = default,
        fit: FittedOn = "train",
    ) -> Expression:
        if field == "count":
            x, over = _countable(build, x), tuple(_countable(build, pooled) for pooled in over)
        grouping = Grouping(over, per, elementwise, axis, unseen, fit)
        if field in ("min", "max") and (exact := exact_extreme(build, x, field, grouping)):
            return exact
        inputs = grouping.fitted(build, "moments", x)
        return build.op("statistic", *inputs, field=field, unseen=unseen)

    statistic.__name__ = field
    recipe(statistic)


for _field in ("count", "sum", "min", "max", "mean", "var", "std"):
    _define(_field, 0.0 if _field in ("count", "sum") else "global")
