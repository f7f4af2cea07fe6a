"""The options of statistics: which values share one, when fitting and when applying."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from shardmill.core.columns import Column, offsets_of
from shardmill.core.errors import SpecError
from shardmill.core.schema import INTEGERS
from shardmill.transforms.expressions.alignment import (
    Aligned,
    align,
    as_float,
    as_key,
    scalar,
    with_item_shape,
)
from shardmill.transforms.expressions.backend import Array, Backend
from shardmill.transforms.expressions.builder import Builder, Expression, FittedOn, Keys
from shardmill.transforms.expressions.numpy_backend import NumpyBackend
from shardmill.transforms.expressions.registry import operation
from shardmill.transforms.expressions.table import Table

Unseen = Literal["global", "error"] | float

_VALUES_AT_ONCE = 1 << 16

_NOT_FITTED = (
    "a new key needs statistics of its own (to fit them, run the job on its rows with `refit: new` "
    "and either `fitted: DATASET` or --append, and serve the result; or set unseen= in the spec)"
)


@dataclass(frozen=True)
class Grouping:
    """The options that statistics have in common."""

    over: Keys = ()
    per: Keys = ()
    elementwise: bool = False
    axis: int | None = None
    unseen: Unseen = "global"
    fit: FittedOn = "train"

    def kept_axes(self, x: Expression) -> list[int]:
        """The axes of one item of `x` along which each position has its own statistic."""
        kind, axis = x.type, self.axis
        axes = list(range(len(kind.item_shape))) if self.elementwise else []
        if self.elementwise and axis is not None:
            raise SpecError("give elementwise=True or axis=, not both")
        if self.elementwise and kind.shape == (None,):
            raise SpecError(f"elementwise=True needs a fixed shape, but this is {kind}")
        if axis is not None:
            if not -len(kind.shape) <= axis < len(kind.shape) or kind.shape[axis] is None:
                raise SpecError(
                    f"{kind} has no fixed axis {axis}; axes are those of one row, from 0"
                )
            axes = [axis % len(kind.shape) - kind.is_list]
        if axes and any(key.type.item_shape for key in self.per):
            raise SpecError("with one key per value, there is no statistic per position")
        return axes

    def wide_dtype(self, x: Expression) -> str | None:
        """The dtype of the values to fit on, if they are integers that float64 could round."""
        dtypes = {source.type.dtype for source in self.over or (x,)}
        if "int64" in dtypes and dtypes <= {*INTEGERS} - {"uint64"}:
            return "int64"
        return dtypes.pop() if dtypes in ({"uint64"}, {"timestamp"}) else None

    def values(self, build: Builder, x: Expression, *, as_keys: bool = False) -> Expression:
        """The values that the statistic for `x` is fitted on, with the same item axes as `x`."""
        by_digest = {build.graph.digests[source.position]: source for source in self.over or (x,)}
        over = [
            by_digest[digest] for digest in sorted(by_digest)
        ]  # The order given must not matter.
        axes, shape = self.kept_axes(x), x.type.item_shape
        own_axes = [self.kept_axes(source) for source in over]
        for source, kept in zip(over, own_axes, strict=True):
            if [source.type.item_shape[axis] for axis in kept] != [shape[axis] for axis in axes]:
                raise SpecError(
                    f"a statistic for each position of {source.node.text}, which is {source.type}, "
                    f"does not fit {x.node.text}, which is {x.type}"
                )
        if own_axes == [axes] and (not axes or len(over[0].type.item_shape) == len(shape)):
            return over[0]
        if any(key.type.shape for key in self.per):
            raise SpecError("with these values in over=, per= needs one key a row")
        item_shape = [size if at in axes else 1 for at, size in enumerate(shape)] if axes else []
        return build.op("pooled", *over, axes=own_axes, item_shape=item_shape, as_keys=as_keys)

    def fitted(
        self,
        build: Builder,
        name: str,
        x: Expression,
        *more: Expression,
        as_keys: bool = False,
        **options: Any,
    ) -> list[Expression]:
        """The inputs of an operation on a statistic: its table, the fallback table and the keys."""
        inputs = self.values(build, x, as_keys=as_keys), *more
        options |= {"axes": self.kept_axes(x), "fit": self.fit}
        table = build.analyzer(name, *inputs, *self.per, **options)
        overall = build.analyzer(name, *inputs, **options) if self.unseen == "global" else table
        if self._needs_own_statistics(build):
            return [table, overall, self._fitted_key(build), *self.per[1:]]
        return [table, overall, *self.per]

    def _needs_own_statistics(self, build: Builder) -> bool:
        """Whether the split keeps the keys apart, and each is fitted on its own rows.

        No split then meets the fallback for unseen keys, so it is no default for serving either.
        """
        if not self.per or self.fit != "all" or "unseen" in build.keywords or build.in_check:
            return False
        return build.split_columns <= set(build.graph.columns(key.position for key in self.per))

    def _fitted_key(self, build: Builder) -> Expression:
        """The first key, checked. A statistic's own table lacks the keys that had no value."""
        outer, build.text = build.text, f"per={', '.join(key.node.text for key in self.per)}"
        keys = build.analyzer("moments", build.constant(1), *self.per, axes=[], fit="all")
        checked = build.op("fitted_key", keys, *self.per)
        build.text = outer
        return checked


@dataclass(frozen=True, eq=False)
class Samples:
    """A batch as a matrix, with a column for each position that has its own statistic."""

    values: Any  # [samples, positions]
    keys: list[Column]  # One value a sample.
    rows: NDArray[np.int64] | None  # The row that each sample comes from, if asked for.
    shape: tuple[int, ...]  # The shape of the statistic.

    @classmethod
    def of(cls, x: Column, keys: list[Column], axes: list[int], *, rows: bool = False) -> "Samples":
        xp = NumpyBackend(len(x))
        keys = [as_key(xp, key) for key in keys]
        aligned = align(xp, x, *keys, *([Column("int64", np.arange(len(x)))] if rows else []))
        shape = aligned.item_shape
        sizes = tuple(size if axis in axes else 1 for axis, size in enumerate(shape))
        values, *labels = map(aligned.expand, aligned.values)
        if aligned.valid is not None and aligned.offsets is None:
            present = np.flatnonzero(aligned.valid)
            values, labels = xp.take(values, present), [xp.take(label, present) for label in labels]
        count = len(values) * math.prod(size for at, size in enumerate(shape) if at not in axes)
        if axes:
            values = np.moveaxis(values, [axis + 1 for axis in axes], range(-len(axes), 0))
        first = (slice(None), *(0 if axis in axes else slice(None) for axis in range(len(shape))))
        labels = [label[first].reshape(count) for label in labels]
        key_columns = [Column(key.dtype, label) for key, label in zip(keys, labels, strict=False)]
        values = values.reshape((count, math.prod(sizes)))
        return cls(values, key_columns, labels[-1] if rows else None, sizes if axes else ())


def without_pooled_axes(statistics: Table, axes: list[int]) -> dict[str, NDArray[Any]]:
    """A table's values without the axes that `axis=` pools, which are stored with size 1."""
    pooled = tuple(at for at in range(1, statistics.values["count"].ndim) if at - 1 not in axes)
    return {name: array.squeeze(pooled) for name, array in statistics.values.items()}


def find_keys(xp: Backend, table: Table, keys: list[Column], values: list[Array]) -> Array:
    """The row of `table` for each of the aligned `values` of `keys`; -1 if there is none."""
    shape = np.broadcast_shapes(*(tuple(array.shape[1:]) for array in values))
    full = [xp.broadcast(array, (xp.length(array), *shape)) for array in values]
    return xp.find(table, [Column(key.dtype, array) for key, array in zip(keys, full, strict=True)])


def locate(
    xp: Backend, table: Table, keys: tuple[Column, ...], unseen: Unseen, *x: Column
) -> tuple[Aligned, Array]:
    """Align `x` with the keys, and find each key's row in a table from `with_fallback`.

    The rows are None if there are no keys.
    """
    key_columns = [as_key(xp, key) for key in keys]
    aligned = align(xp, *x, *key_columns)
    if not keys:
        return aligned, None
    rows = find_keys(xp, table, key_columns, aligned.values[len(x) :])
    report_unseen(xp, aligned.rows_with(rows < 0), unseen)
    return aligned, xp.where(rows < 0, scalar(xp, len(table)), rows)


@operation
def fitted_key(xp: Backend, table: Table, *keys: Column) -> Column:
    """The first of the keys, provided that the table has them."""
    aligned, rows = locate(xp, table, keys, "global")
    xp.fail_if(aligned.rows_with(rows == len(table)), _NOT_FITTED)
    return keys[0]


def report_unseen(xp: Backend, rows: Array, unseen: Unseen) -> None:
    if unseen == "error":
        xp.fail_if(rows, "a key that the fit has not seen")
    xp.note_unseen(rows)


def with_fallback(
    table: Table, overall: Table, compute: Callable[[Table], NDArray[Any]], constant: Any
) -> NDArray[Any]:
    """`compute(table)`, and a last row for unseen keys: `constant`, or else `compute(overall)`.

    A key that had no usable value when it was fitted gets that row too.
    """
    if not table.keys:
        return compute(table)
    no_values = compute(table.part(0, 0))
    shape = no_values.shape[1:]
    if constant is None:
        last = compute(overall) if not overall.keys else np.full((1, *shape), np.nan)
    else:
        last = np.full((1, *shape), constant)
    results = np.empty((len(table) + 1, *shape), np.result_type(no_values, last))
    step = _VALUES_AT_ONCE // max(math.prod(shape), 1) + 1
    for start in range(0, len(table), step):  # So that the intermediate arrays stay small.
        part = table.part(start, start + step)
        empty = part.values["count"] == 0
        empty = empty.reshape(empty.shape + (1,) * (results.ndim - empty.ndim))
        results[start : start + len(part)] = np.where(empty, last, compute(part))
    results[-1:] = last
    return results


def per_value(xp: Backend, statistic: NDArray[Any], rows: Array, rank: int) -> Array:
    """A statistic, shaped to broadcast against aligned values whose items have `rank` axes."""
    shape = statistic.shape[1:]
    if rows is None:
        return xp.constant(statistic.reshape((1,) * (1 + rank - len(shape)) + shape))
    if not shape:
        return xp.take(xp.constant(statistic), rows)
    return xp.take(xp.constant(statistic), with_item_shape(xp, rows, ()))


@operation
def pooled(
    xp: Backend, *columns: Column, axes: list[list[int]], item_shape: list[int], as_keys: bool
) -> Column:
    """A row's values as one list. Only analyzers read it, so it needs no TensorFlow form.

    An item holds the positions along each column's `axes`, and is one value if there are none.
    """
    lists = [
        _as_list(as_key(xp, column) if as_keys else as_float(xp, column), own_axes, item_shape)
        for column, own_axes in zip(columns, axes, strict=True)
    ]
    by_row = np.arange(len(lists) * xp.rows).reshape(len(lists), xp.rows).T.ravel()
    joined = Column.concatenate(lists).take(by_row)
    return Column(joined.dtype, joined.values, None, joined.offsets[:: len(lists)].copy())


def _as_list(column: Column, axes: list[int], item_shape: list[int]) -> Column:
    offsets, values = column.offsets, column.values
    if offsets is None:
        present = np.ones(len(column), bool) if column.valid is None else column.valid
        offsets, values = offsets_of(present), values[np.flatnonzero(present)]
    if axes:
        values = np.moveaxis(values, [axis + 1 for axis in axes], range(-len(axes), 0))
    items = column.type.width // max(math.prod(item_shape), 1)
    values = values.reshape((len(values) * items, *item_shape))
    return Column(column.dtype, values, None, offsets * items)
