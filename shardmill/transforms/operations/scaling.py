"""Scalers, and statistics as columns."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmill.core.columns import Column
from shardmill.core.errors import SpecError
from shardmill.transforms.analyzers.grouping import (
    Grouping,
    Unseen,
    locate,
    per_value,
    with_fallback,
)
from shardmill.transforms.analyzers.quantiles import Probability, fit_quantiles
from shardmill.transforms.expressions.alignment import as_float, scalar
from shardmill.transforms.expressions.backend import Backend
from shardmill.transforms.expressions.builder import Builder, Expression, FittedOn, Keys
from shardmill.transforms.expressions.provenance import relative_rounding
from shardmill.transforms.expressions.registry import operation, recipe
from shardmill.transforms.expressions.sizes import check_list_size
from shardmill.transforms.expressions.table import Table

_EPSILON = np.finfo(np.float64).eps
_NO_RANGE = 10 * _EPSILON  # scikit-learn's threshold.
# The allowance for rounding grows with the count, up to here: more would hide real differences.
_MAX_COUNT = 1 << 14

_DERIVED: dict[str, Callable[[Table], NDArray[Any]]] = {
    "std": lambda table: np.sqrt(table.values["var"]),
    "median": lambda table: table.values["quantiles"][..., 0],
    "rest of median": lambda table: table.values["rest"][..., 0],
    "rest of quantiles": lambda table: table.values["rest"],
}


@recipe
def min_max(
    build: Builder,
    x: Expression,
    output_min: float = 0.0,
    output_max: float = 1.0,
    *,
    clip: bool = False,
    over: Keys = (),
    per: Keys = (),
    elementwise: bool = False,
    axis: int | None = None,
    unseen: Unseen | None = None,
    fit: FittedOn = "train",
) -> Expression:
    if not output_min < output_max:
        raise SpecError(f"output_min ({output_min}) must be below output_max ({output_max})")
    unseen = (output_min + output_max) / 2 if unseen is None else unseen
    inputs = Grouping(over, per, elementwise, axis, unseen, fit).fitted(build, "moments", x)
    return _scaled(build, x, inputs, "range", unseen, (output_min, output_max), clip=clip)


@recipe
def z_score(
    build: Builder,
    x: Expression,
    *,
    over: Keys = (),
    per: Keys = (),
    elementwise: bool = False,
    axis: int | None = None,
    unseen: Unseen = "global",
    fit: FittedOn = "train",
) -> Expression:
    inputs = Grouping(over, per, elementwise, axis, unseen, fit).fitted(build, "moments", x)
    return _scaled(build, x, inputs, "std", unseen)


@recipe
def robust_scale(
    build: Builder,
    x: Expression,
    *,
    quantile_range: tuple[Probability, Probability] = (0.25, 0.75),
    over: Keys = (),
    per: Keys = (),
    elementwise: bool = False,
    axis: int | None = None,
    unseen: Unseen = "global",
    fit: FittedOn = "train",
) -> Expression:
    low, high = quantile_range
    if not low < high:
        raise SpecError("quantile_range must rise")
    grouping = Grouping(over, per, elementwise, axis, unseen, fit)
    inputs = fit_quantiles(build, x, [low, 0.5, high], grouping, is_exact=False)
    return _scaled(build, x, inputs, "iqr", unseen)


def _scaled(
    build: Builder,
    x: Expression,
    inputs: list[Expression],
    by: str,
    unseen: Unseen,
    bounds: tuple[float, float] = (0.0, 1.0),
    *,
    clip: bool = False,
) -> Expression:
    """The `scale` node, which is told how much of the fitted spread may be mere rounding."""
    options: dict[str, Any] = {"by": by, "unseen": unseen, "bounds": list(bounds), "clip": clip}
    if rounding := relative_rounding(build, build[inputs[0].node.inputs[0]]):
        options["rounding"] = rounding
    return build.op("scale", x, *inputs, **options)


def _line(table: Table, by: str, low: float, high: float, rounding: float) -> NDArray[np.float64]:
    """Centre, factor and offset along a last axis: y = (x - centre) * factor + offset."""
    values = table.values
    if by == "range":
        centre, spread = values["min"], values["max"] - values["min"]
    elif by == "std":
        centre, spread = values["mean"], np.sqrt(values["var"])
    else:
        lower, centre, upper = np.moveaxis(values["quantiles"], -1, 0)
        spread = upper - lower
    constant = spread == 0 if by == "std" else spread < _NO_RANGE
    if rounding:
        error = np.maximum(rounding, np.minimum(values["count"], _MAX_COUNT) * _EPSILON)
        extent = values["max"] - values["min"] if by == "std" else spread
        constant |= extent <= 4 * error * np.abs(centre)  # Two errors, to either side.
    factor, offset = (high - low) / np.where(constant, 1, spread), np.full(spread.shape, low)
    if by == "range" and table.keys:
        factor[constant], offset[constant] = 0, (low + high) / 2
    return np.stack([centre, factor, offset], axis=-1)


def coefficients(
    table: Table, overall: Table, by: str, unseen: Unseen, bounds: list[float], rounding: float = 0
) -> list[NDArray[np.float64]]:
    """The centres, factors and offsets of a `scale` node, with a last row for unseen keys."""

    def compute() -> list[NDArray[np.float64]]:
        low, high = bounds
        fixed = None if isinstance(unseen, str) else (0.0, 0.0, unseen)
        lines = with_fallback(
            table, overall, lambda fit: _line(fit, by, low, high, rounding), fixed
        )
        return [np.ascontiguousarray(part) for part in np.moveaxis(lines, -1, 0)]

    return table.derive((by, unseen, *bounds, rounding), compute)


@operation
def scale(
    xp: Backend,
    x: Column,
    table: Table,
    overall: Table,
    *keys: Column,
    by: str,
    unseen: Unseen,
    bounds: list[float],
    clip: bool,
    rounding: float = 0,
) -> Column:
    aligned, rows = locate(xp, table, keys, unseen, as_float(xp, x))
    centre, factor, offset = (
        per_value(xp, part, rows, len(aligned.item_shape))
        for part in coefficients(table, overall, by, unseen, bounds, rounding)
    )
    scaled = xp.rescale(aligned.values[0], centre, factor)
    if keys or bounds[0]:
        scaled += offset
    if clip:
        low, high = (scalar(xp, limit) for limit in bounds)
        scaled = xp.math("minimum", xp.math("maximum", scaled, low), high)
    return aligned.column("float64", scaled)


@operation
def statistic(
    xp: Backend, table: Table, overall: Table, *keys: Column, field: str, unseen: Unseen
) -> Column:
    """A statistic as a column: one value for all rows, or the value of each row's key."""
    dtype = "int64" if field == "count" else "float64"

    def compute() -> NDArray[Any]:
        fixed = 0 if unseen == "error" and field == "count" else unseen
        read = _DERIVED.get(field, lambda fitted: fitted.values[field])
        values = with_fallback(table, overall, read, None if isinstance(fixed, str) else fixed)
        return values.astype(dtype)

    values = table.derive((field, unseen), compute)
    if not keys:
        return Column(dtype, xp.broadcast(xp.constant(values), (xp.rows, *values.shape[1:])))
    aligned, rows = locate(xp, table, keys, unseen)
    check_list_size(xp, aligned.offsets, math.prod((*aligned.item_shape, *values.shape[1:])))
    return aligned.column(dtype, xp.take(xp.constant(values), rows))
