"""The backend of jobs and of `Transform.apply`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.core.columns import Column, Texts, offsets_of, take_rows
from shardmill.core.kernels.compiler import FloatRows, Floats, OutFloatRows, kernel
from shardmill.core.kernels.fingerprint import fingerprint
from shardmill.core.rows import RowError
from shardmill.transforms.expressions.backend import Array, Backend
from shardmill.transforms.expressions.canonical import tag_keys
from shardmill.transforms.expressions.table import Table

_IS_SPACE = np.isin(np.arange(256), list(b" \t\n\v\f\r"))


@kernel
def _rescale(rows: FloatRows, centres: Floats, factors: Floats, scaled: OutFloatRows) -> None:
    for row in range(len(rows)):
        values, target = rows[row], scaled[row]
        for place in range(len(centres)):
            target[place] = (values[place] - centres[place]) * factors[place]


class NumpyBackend(Backend):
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

    def concatenate(self, first: Array, second: Array) -> Array:
        if not isinstance(first, Texts):
            return np.concatenate([first, second])
        codes = np.concatenate([first.codes, second.codes + len(first.pool)])
        return Texts(pa.concat_arrays([first.pool, second.pool]), codes)

    def nonzero(self, flags: Array) -> Array:
        return np.flatnonzero(flags)

    def offsets(self, lengths: Array) -> Array:
        return offsets_of(lengths)

    def item_rows(self, offsets: Array) -> Array:
        return np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))

    def any(self, flags: Array) -> Array:
        return flags.any(axis=tuple(range(1, flags.ndim))) if flags.ndim > 1 else flags

    def find(self, table: Table, keys: list[Column]) -> Array:
        flat = [Column(key.dtype, key.values.reshape(-1)) for key in keys]
        return table.index.find(tag_keys(flat)).reshape(keys[0].values.shape)

    def same_text(self, left: Array, right: Array) -> Array:
        return self._test_text(pc.equal, left, right)

    def compare_text(self, left: Array, right: Array) -> Array:
        above, below = (self._test_text(test, left, right) for test in (pc.greater, pc.less))
        return above.astype(np.int64) - below

    def _test_text(self, test: Callable[..., pa.Array], left: Texts, right: Texts) -> Array:
        shape = np.broadcast_shapes(left.shape, right.shape)
        a = self.broadcast(left, shape).flat()
        b = right.pool[0] if len(right.pool) == 1 else self.broadcast(right, shape).flat()
        return Column.from_arrow(test(a, b)).values.reshape(shape)

    def text_length(self, texts: Array) -> Array:
        return np.diff(texts.buffers()[0]).reshape(texts.shape)

    def to_text(self, integers: Array) -> Array:
        decimals = Column("int64", integers.reshape(-1)).to_arrow().cast(pa.large_string())
        return Texts.of(decimals.view(pa.large_binary())).reshape(integers.shape)

    def join(self, texts: list[Array], separator: bytes) -> Array:
        glue = Texts.from_list([separator]).pool[0]
        joined = pc.binary_join_element_wise(*(part.flat() for part in texts), glue)
        return Texts.of(joined).reshape(texts[0].shape)

    def tokens(self, texts: Array) -> tuple[Array, Array]:
        offsets, data = texts.buffers()
        in_token = ~_IS_SPACE[data[offsets[0] : offsets[-1]]]
        after_gap = np.concatenate([[True], ~in_token])
        after_gap[offsets - offsets[0]] = True
        opens = in_token & after_gap[:-1]
        text = data[offsets[0] : offsets[-1]][in_token]
        tokens = Texts.from_buffers(np.append(np.flatnonzero(opens[in_token]), len(text)), text)
        return tokens, np.searchsorted(np.flatnonzero(opens), offsets - offsets[0])

    def hash_bucket(self, texts: Array, buckets: int) -> Array:
        prints = fingerprint(*texts.buffers())
        return (prints % np.uint64(buckets)).astype(np.int64).reshape(texts.shape)

    def fail_if(self, rows: Array, cause: str) -> None:
        if rows.any():
            raise RowError(cause, f"in {self.expression}", np.flatnonzero(rows))

    def note_unseen(self, rows: Array) -> None:
        self.unseen[self.expression] = rows
