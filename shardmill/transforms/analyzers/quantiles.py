"""quantiles, median and bucketize, from the samples whose hashes are lowest.

Unlike a sketch, such a sample does not depend on the order in which its parts are merged. A *run*
is the copies of one value. A run that would fill a bucket is *heavy*, and gets one to itself; the
other, *light* runs share the remaining buckets evenly.

A quantile of 64-bit integers is held as a float and its *rest*, which is what the float has lost by
rounding. Comparisons and `bucketize` use both.
"""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from shardmill.core.columns import Column, offsets_of
from shardmill.core.errors import SpecError
from shardmill.core.kernels.compiler import Floats, Ints, OutFloatRows, OutInts, inline, kernel
from shardmill.core.kernels.xxh64 import scramble
from shardmill.core.schema import ROW_ID
from shardmill.transforms.analyzers.grouping import (
    Grouping,
    Samples,
    Unseen,
    locate,
    per_value,
    with_fallback,
    without_pooled_axes,
)
from shardmill.transforms.expressions.alignment import as_float, rest_of, scalar
from shardmill.transforms.expressions.analyzer import Analyzer
from shardmill.transforms.expressions.backend import Backend
from shardmill.transforms.expressions.builder import Builder, Expression, FittedOn, Keys
from shardmill.transforms.expressions.graph import Graph
from shardmill.transforms.expressions.literals import rounded
from shardmill.transforms.expressions.numpy_backend import NumpyBackend
from shardmill.transforms.expressions.registry import analyzer, operation, recipe
from shardmill.transforms.expressions.sizes import check_width
from shardmill.transforms.expressions.table import Table, group_keys

_ROUNDING = 8 * np.finfo(np.float64).eps  # Values that are this close, for their size, are tied.
_LARGE = 2.0**51  # From here on, float64 has little room between two integers.

# By the DKW inequality, ranks are off by under 0.54% and 1.6%, with probability 0.999.
_SAMPLE, _GROUP_SAMPLE = 1 << 17, 1 << 14

Probability = Annotated[float, Field(ge=0, le=1)]
BucketCount = Annotated[int, Field(ge=2, le=100_000)]


def separate_ties(ordered: Floats, groups: Ints, boundaries: OutFloatRows) -> None:
    """Replace the `boundaries`, one row a group, of each group that has a heavy run.

    The sample is sorted by group and then by value, and has no NaN.
    """
    is_first = np.ones(len(ordered), bool)
    is_first[1:] = (np.diff(groups) > 0) | (np.diff(ordered) > _ROUNDING * np.abs(ordered[1:]))
    firsts = np.flatnonzero(is_first)
    counts, owners = np.diff(firsts, append=len(ordered)), groups[firsts]
    sizes, buckets = np.bincount(groups, minlength=len(boundaries)), boundaries.shape[1] + 1
    tied = np.unique(owners[(counts > 1) & (counts * buckets >= sizes[owners])])
    if not len(tied):
        return
    # A boundary lies midway between two runs, so that a value's last bits do not decide.
    lows, below = ordered[firsts], ordered[firsts - 1]
    middles = below / 2 + lows / 2
    starts = offsets_of(np.bincount(owners, minlength=len(boundaries)))
    by_weight = np.lexsort((-counts, owners))
    _cut(tied, starts, counts, by_weight, middles, np.zeros(len(counts), np.int64), boundaries)
    constant = tied[np.diff(starts)[tied] == 1]
    boundaries[constant] = lows[starts[constant], None]


@inline
def _mark_heavy(
    first: int, stop: int, buckets: int, counts: Ints, by_weight: Ints, is_heavy: OutInts
) -> tuple[int, int, int]:
    """Mark a group's heavy runs, as far as there are boundaries to set them apart.

    Gives the number of those boundaries, and the values and buckets that the light runs have.
    """
    forced, light_values, light_buckets = 0, 0, buckets
    for run in range(first, stop):
        light_values += counts[run]
    for place in range(first, stop):
        run = by_weight[place]
        if counts[run] == 1 or counts[run] * light_buckets < light_values:
            break
        before = run > first and is_heavy[run - 1] == 0
        after = run + 1 < stop and is_heavy[run + 1] == 0
        if forced + before + after < buckets:
            is_heavy[run] = 1
            forced += before + after
            light_values -= counts[run]
            light_buckets -= 1
    return forced, light_values, light_buckets


@inline
def _cut_evenly(
    first: int, stop: int, values: int, counts: Ints, middles: Floats, boundaries: Floats
) -> None:
    """Set all of `boundaries` between some runs, which hold so many `values`."""
    used, held = 0, counts[first]
    for run in range(first + 1, stop):
        left = len(boundaries) - used
        is_full = (held + counts[run] / 2) * (left + 1) > values
        if left > 0 and (is_full or stop - run <= left):
            boundaries[used] = middles[run]
            used, values, held = used + 1, values - held, 0
        held += counts[run]


@kernel
def _cut(
    groups: Ints,
    starts: Ints,
    counts: Ints,
    by_weight: Ints,
    middles: Floats,
    is_heavy: OutInts,
    boundaries: OutFloatRows,
) -> None:
    """Walk up each group, a heavy run or a stretch of light ones at a time."""
    for group in groups:
        first, stop, own = starts[group], starts[group + 1], boundaries[group]
        forced, light_values, light_buckets = _mark_heavy(
            first, stop, len(own) + 1, counts, by_weight, is_heavy
        )
        used = 0
        while first < stop:
            end, values = first + 1, counts[first]
            if is_heavy[first] == 0:
                while end < stop and is_heavy[end] == 0:
                    end, values = end + 1, values + counts[end]
                # The stretch takes its share of the free boundaries, and what later ones cannot.
                free, room_later = len(own) - used - forced, stop - end - forced
                share = int(values * light_buckets / light_values + 0.5) - 1
                inner = min(max(share, free - room_later, 0), free, end - first - 1)
                _cut_evenly(first, end, values, counts, middles, own[used : used + inner])
                used += inner
                light_values, light_buckets = light_values - values, light_buckets - inner - 1
            if end < stop:
                own[used] = middles[end]
                used, forced = used + 1, forced - 1
            first = end
        for spare in range(used, len(own)):  # There are fewer values than buckets.
            own[spare] = np.inf


@analyzer
@dataclass(frozen=True)
class Quantiles(Analyzer):
    """Quantiles of each key and position. Inputs: the values, the row ids, then the keys."""

    axes: list[int]
    probabilities: list[float]
    integers: str | None = None  # Their dtype, if the table is to have rests.

    def per(self, inputs: tuple[int, ...]) -> tuple[int, ...]:
        return inputs[2:]

    def summarise(self, inputs: list[Column]) -> Table:
        x, ids, *keys = inputs
        xp = NumpyBackend(len(x))
        samples = Samples.of(x if self.integers else as_float(xp, x), keys, self.axes, rows=True)
        assert samples.rows is not None
        place_in_row = np.arange(len(samples.rows)) - np.searchsorted(samples.rows, samples.rows)
        ranks = scramble(scramble(ids.values, 0)[samples.rows] + place_in_row.astype(np.uint64), 1)
        values = samples.values.reshape((len(ranks), *samples.shape))
        if self.integers:
            exact = values.astype(np.uint64 if self.integers == "uint64" else np.int64, copy=False)
            return self.merge(Table(samples.keys, {"rank": ranks, "value": exact}))
        values = np.where(np.isfinite(values), values, np.nan)
        return self.merge(_without_blanks(Table(samples.keys, {"rank": ranks, "value": values})))

    def merge(self, summaries: Table) -> Table:
        size = _GROUP_SAMPLE if self.axes or summaries.keys else _SAMPLE
        if len(summaries) <= size:
            return summaries
        groups, _, _ = group_keys(summaries.keys, len(summaries))
        counts = np.bincount(groups)
        crowded = np.flatnonzero(counts[groups] > size)
        crowded = crowded[np.argsort(summaries.values["rank"][crowded])]
        crowded = crowded[np.argsort(groups[crowded], kind="stable")]
        starts = offsets_of(counts * (counts > size))[groups[crowded]]
        values = summaries.values["value"]
        if not self.axes or not np.isnan(values).any():
            surplus = crowded[np.arange(len(crowded)) - starts >= size]
            return summaries.take(np.delete(np.arange(len(groups)), surplus))
        # Each position keeps its own sample, since a position that is mostly NaN would get none.
        present = ~np.isnan(values[crowded])
        before = np.cumsum(present, axis=0, dtype=np.int32) - present
        values = values.copy()
        values[crowded] = np.where(before - before[starts] < size, values[crowded], np.nan)
        return _without_blanks(Table(summaries.keys, summaries.values | {"value": values}))

    def conclude(self, summary: Table) -> Table:
        groups, keys, count = group_keys(summary.keys, len(summary))
        values = summary.values["value"]
        shape = values.shape[1:]
        counts = np.zeros((count, *shape), np.int64)
        found = np.full((count, *shape, len(self.probabilities)), np.nan)
        rests = np.zeros_like(found)
        for position in np.ndindex(shape) if len(values) else ():
            column = values[:, *position]
            order = np.lexsort((column, groups))
            order = order[~np.isnan(column[order])]
            counts[:, *position] = sizes = np.bincount(groups[order], minlength=count)
            at, ordered, sizes = (sizes > 0, *position), column[order], sizes[sizes > 0]
            floats = ordered.astype(np.float64, copy=False)
            if self.integers and np.abs(floats).max() > _LARGE:
                found[at], rests[at] = self._of_large(ordered, sizes)
            else:
                found[at] = self._of_sorted(floats, sizes)
        results = {"count": counts, "quantiles": found}
        return Table(keys, results | ({"rest": rests} if self.integers else {}))

    def _of_large(self, ordered: Any, sizes: Ints) -> tuple[Floats, Floats]:
        """`_of_sorted` for large integers, by their places among the distinct ones. With rests."""
        is_new = np.concatenate([[True], ordered[1:] != ordered[:-1]])
        distinct = ordered[is_new]
        places = self._of_sorted(np.cumsum(is_new) - 1.0, sizes)
        is_spare = np.isinf(places)
        places[is_spare] = 0
        below, above = (distinct[way(places).astype(int)] for way in (np.floor, np.ceil))
        gaps = above.view(np.uint64) - below.view(np.uint64)  # Which int64 may not hold.
        start = below.astype(np.float64)
        offsets = rest_of(NumpyBackend(len(below)), below) + gaps * (places % 1)
        found = start + offsets
        return np.where(is_spare, np.inf, found), start - found + offsets

    def _of_sorted(self, ordered: Floats, sizes: Ints) -> Floats:
        """A row of results for each of the sorted samples that lie end to end in `ordered`."""
        ranks = (sizes[:, None] - 1) * np.array(self.probabilities)
        # 0.1 * 30 must land on the value of rank 3, or a value on a boundary could go down.
        ranks = np.where(np.abs(ranks - ranks.round()) < 1e-9, ranks.round(), ranks)
        starts = offsets_of(sizes)[:-1, None]
        below, above = (ordered[starts + way(ranks).astype(int)] for way in (np.floor, np.ceil))
        return below + (above - below) * (ranks % 1)

    def readable(self, statistics: Table) -> dict[str, np.ndarray]:
        values = without_pooled_axes(statistics, self.axes)
        probabilities = np.tile(self.probabilities, (len(statistics), 1))
        sampled, found = values["count"], values["quantiles"]
        return {"sampled": sampled, "probabilities": probabilities, "quantiles": found}


@analyzer
@dataclass(frozen=True)
class Buckets(Quantiles):
    """The boundaries of `bucketize`: the quantiles, except in a sample with heavy ties."""

    def _of_sorted(self, ordered: Floats, sizes: Ints) -> Floats:
        found = super()._of_sorted(ordered, sizes)
        separate_ties(ordered, np.repeat(np.arange(len(sizes)), sizes), found)
        return found


def _without_blanks(sample: Table) -> Table:
    values = sample.values["value"]
    return sample.take(np.flatnonzero(~np.isnan(values).all(axis=tuple(range(1, values.ndim)))))


def fit_quantiles(
    build: Builder,
    x: Expression,
    probabilities: list[float],
    grouping: Grouping,
    name: str = "quantiles",
    *,
    is_exact: bool = True,
) -> list[Expression]:
    positions = math.prod(x.type.item_shape[axis] for axis in grouping.kept_axes(x))
    check_width(positions * len(probabilities))
    options: dict[str, Any] = {"probabilities": probabilities}
    if is_exact and (dtype := grouping.wide_dtype(x)):
        options |= {"integers": dtype, "as_keys": True}
    return grouping.fitted(build, name, x, build.input(ROW_ID), **options)


def _fit_buckets(
    build: Builder, x: Expression, probabilities: list[float], grouping: Grouping
) -> list[Expression]:
    """The boundaries for `bucketize`. A reused fit keeps its kind of them, and so its ids."""
    earlier = build.earlier or Graph()
    for table in (earlier[node.inputs[1]] for node in earlier.nodes if node.op == "bucket"):
        if table.options.get("probabilities") == probabilities and "integers" not in table.options:
            values = grouping.values(build, x)
            if earlier.digests[table.inputs[0]] == build.graph.digests[values.position]:
                return fit_quantiles(build, x, probabilities, grouping, table.op, is_exact=False)
    return fit_quantiles(build, x, probabilities, grouping, "buckets")


def rest_of_quantile(build: Builder, x: Expression) -> Expression | None:
    """The rest of `x`, if it is a quantile of 64-bit integers, or a part of such quantiles."""
    node, inputs = x.node, [build[at] for at in x.node.inputs]
    if node.op == "index" and (whole := rest_of_quantile(build, inputs[0])):
        return build.op("index", whole, **node.options)
    if node.op != "statistic" or "integers" not in inputs[0].node.options:
        return None
    unseen = node.options["unseen"] if isinstance(node.options["unseen"], str) else 0.0
    outer, build.text = build.text, node.text  # Which names the statistic in `statistics`.
    rest = build.op("statistic", *inputs, field=f"rest of {node.options['field']}", unseen=unseen)
    build.text = outer
    return rest


def _cuts(parts: int) -> list[float]:
    return [part / parts for part in range(1, parts)]


@recipe
def quantiles(
    build: Builder,
    x: Expression,
    num_buckets: BucketCount | Annotated[list[Probability], Field(min_length=1)],
    *,
    over: Keys = (),
    per: Keys = (),
    elementwise: bool = False,
    axis: int | None = None,
    unseen: Unseen = "global",
    fit: FittedOn = "train",
) -> Expression:
    probabilities = _cuts(num_buckets) if isinstance(num_buckets, int) else num_buckets
    grouping = Grouping(over, per, elementwise, axis, unseen, fit)
    inputs = fit_quantiles(build, x, probabilities, grouping)
    return build.op("statistic", *inputs, field="quantiles", unseen=unseen)


@recipe
def median(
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
    grouping = Grouping(over, per, elementwise, axis, unseen, fit)
    inputs = fit_quantiles(build, x, [0.5], grouping)
    return build.op("statistic", *inputs, field="median", unseen=unseen)


@recipe
def bucketize(
    build: Builder,
    x: Expression,
    num_buckets: BucketCount | None = None,
    *,
    boundaries: Annotated[list[int | float], Field(min_length=1)] | None = None,
    over: Keys = (),
    per: Keys = (),
    elementwise: bool = False,
    axis: int | None = None,
    unseen: Unseen = "global",
    fit: FittedOn = "train",
) -> Expression:
    if num_buckets and not boundaries:
        grouping = Grouping(over, per, elementwise, axis, unseen, fit)
        inputs = _fit_buckets(build, x, _cuts(num_buckets), grouping)
    elif boundaries and not (num_buckets or over or per or elementwise or axis is not None):
        if boundaries != sorted(boundaries):
            raise SpecError("boundaries must rise")
        inputs = [build.op("boundaries", **_given_boundaries(boundaries, x))] * 2
    else:
        raise SpecError("bucketize takes a number of buckets to fit, or else only boundaries=[...]")
    return build.op("bucket", x, *inputs, unseen=unseen)


def _given_boundaries(given: list[int | float], x: Expression) -> dict[str, list[float]]:
    """The options of `boundaries`, with rests if float64 could round `x` across one."""
    floats = [float(boundary) for boundary in given]
    options = {"values": rounded(floats, x)}
    if Grouping().wide_dtype(x) and any(_LARGE < abs(value) < math.inf for value in floats):
        options["rests"] = [
            float(exact - int(near)) if isinstance(exact, int) else 0.0
            for exact, near in zip(given, floats, strict=True)
        ]
    return options


@operation
def boundaries(xp: Backend, *, values: list[float], rests: list[float] | None = None) -> Table:
    return Table(
        [], {"quantiles": np.array([values])} | ({"rest": np.array([rests])} if rests else {})
    )


@operation
def bucket(
    xp: Backend, x: Column, table: Table, overall: Table, *keys: Column, unseen: Unseen
) -> Column:
    """The number of boundaries at or below each value, by a binary search. NaN goes last."""

    def of_all_keys(field: str) -> Any:
        return table.derive(
            ("cuts", field, unseen),
            lambda: with_fallback(table, overall, lambda fitted: fitted.values[field], None),
        )

    cuts, floats = of_all_keys("quantiles"), as_float(xp, x)
    is_large = table.derive(
        ("is large", unseen), lambda: np.abs(cuts[np.isfinite(cuts)]).max(initial=0) > _LARGE
    )
    is_exact = is_large and "rest" in table.values
    rests = [replace(floats, values=rest_of(xp, x.values))] if is_exact else []
    aligned, rows = locate(xp, table, keys, unseen, floats, *rests)
    count, flat = cuts.shape[-1], xp.constant(cuts.reshape(-1))
    firsts = table.derive("firsts", lambda: np.arange(0, cuts.size, count).reshape(cuts.shape[:-1]))
    first = per_value(xp, firsts, rows, len(aligned.item_shape))
    passed = aligned.expand(scalar(xp, 0))
    for power in reversed(range(count.bit_length())):
        trial = xp.math("minimum", passed + (1 << power), scalar(xp, count))
        value, cut = aligned.values[0], xp.take(flat, first + trial - 1)
        is_below = value < cut
        if is_exact:
            rest = xp.take(xp.constant(of_all_keys("rest").reshape(-1)), first + trial - 1)
            is_below |= (value == cut) & (aligned.values[1] < rest)
        passed = xp.where(is_below, passed, trial)
    if keys and not isinstance(unseen, str):
        has_no_cuts = xp.math("isnan", xp.take(flat, first))
        passed = xp.where(has_no_cuts, scalar(xp, int(unseen)), passed)
    return aligned.column("int64", passed)
