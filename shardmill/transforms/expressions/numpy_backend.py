"""The backend of jobs and of `Transform.apply`."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.core.columns import Column, Texts, offsets_of, take_rows
from shardmill.core.kernels.compiler import FloatRows, Floats, OutFloatRows, kernel
from shardmill.core.rows import RowError
from shardmill.transforms.expressions.arrow_text import ArrowText
from shardmill.transforms.expressions.backend import Array, Backend
from shardmill.transforms.expressions.canonical import tag_keys
from shardmill.transforms.expressions.table import Table


@kernel
def _rescale(rows: FloatRows, centres: Floats, factors: Floats, scaled: OutFloatRows) -> None:
    for row in range(len(rows)):
        values, target = rows[row], scaled[row]
        for place in range(len(centres)):
            target[place] = (values[place] - centres[place]) * factors[place]


class NumpyBackend(ArrowText, Backend):
    def __init__(self, rows: int) -> None:
        super().__init__(rows)
        self.unseen: dict[str, Array] = {}  # Flags by expression.

    def constant(self, values: Any) -> Array:
        return values

    def cast(self, values: Array, dtype: str) -> Array:
        return values.astype(dtype, copy=False)

    def math(self, name: str, *values: Array) -> Array:
        return getattr(np, name)(*values)

    def rescale(self, values: Array, centre: Array, factor: Array) -> Array:
        if centre.size == 1 or centre.shape != (1, *values.shape[1:]):
            return super().rescale(values, centre, factor)
        # A statistic for each position, which NumPy would broadcast a short row at a time.
        rows = np.ascontiguousarray(values).reshape(len(values), centre.size)
        scaled = np.empty_like(rows)
        _rescale(rows, centre.ravel(), factor.ravel(), scaled)
        return scaled.reshape(values.shape)

    def where(self, condition: Array, if_true: Array, if_false: Array) -> Array:
        if not isinstance(if_true, Texts):
            return np.where(condition, if_true, if_false)
        codes = np.where(condition, if_true.codes, if_false.codes + len(if_true.pool))
        return Texts(pa.concat_arrays([if_true.pool, if_false.pool]), codes)

    def length(self, values: Array) -> Array:
        return len(values)

    def reshape(self, values: Array, shape: Sequence[Array]) -> Array:
        return values.reshape(shape)

    def broadcast(self, values: Array, shape: Sequence[Array]) -> Array:
        if isinstance(values, Texts):
            return Texts(values.pool, np.broadcast_to(values.codes, shape))
        return np.broadcast_to(values, shape)

    def take(self, values: Array, positions: Array) -> Array:
        return take_rows(values, positions)

    def concatenate(self, *parts: Array, axis: int = 0) -> Array:
        if not isinstance(parts[0], Texts):
            return np.concatenate(parts, axis)
        starts = accumulate((len(part.pool) for part in parts), initial=0)
        codes = [part.codes + start for part, start in zip(parts, starts, strict=False)]
        return Texts(pa.concat_arrays([part.pool for part in parts]), np.concatenate(codes, axis))

    def arange(self, count: Array) -> Array:
        return np.arange(count)

    def nonzero(self, flags: Array) -> Array:
        return np.flatnonzero(flags)

    def offsets(self, lengths: Array) -> Array:
        return offsets_of(lengths)

    def item_rows(self, offsets: Array) -> Array:
        return np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))

    def any(self, flags: Array) -> Array:
        return flags.any(axis=tuple(range(1, flags.ndim))) if flags.ndim > 1 else flags

    def fold(self, name: str, totals: Array, places: Array, values: Array) -> Array:
        totals = totals.copy()
        getattr(np, name).at(totals, places, values)
        return totals

    def rank(self, bounds: Any, values: Array) -> Array:
        return np.searchsorted(bounds, values, side="right")

    def find(self, table: Table, keys: list[Column]) -> Array:
        if len(keys) == 1 and isinstance(texts := keys[0].values, Texts) and texts.is_repetitive:
            return self.find(table, [Column("bytes", Texts.of(texts.pool))]).take(texts.codes)
        flat = [Column(key.dtype, key.values.reshape(-1)) for key in keys]
        return table.index.find(tag_keys(flat)).reshape(keys[0].values.shape)

    def fail_if(self, rows: Array, cause: str) -> None:
        if rows.any():
            raise RowError(cause, f"in {self.expression}", np.flatnonzero(rows))

    def note_unseen(self, rows: Array) -> None:
        self.unseen[self.expression] = rows
