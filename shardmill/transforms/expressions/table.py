"""A statistic, finished or partial: arrays with one row per key."""

import hashlib
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardmill.core.columns import Column, to_batch
from shardmill.core.kernels.keys import KeyIndex, group, leading_words
from shardmill.core.kernels.ordered import order_of
from shardmill.core.kernels.spans import compact
from shardmill.transforms.expressions.canonical import tag_keys

_Derived = TypeVar("_Derived")

INDEX = "index"  # The name of the one derived value that depends on the keys alone.


@dataclass(frozen=True, eq=False)
class Table:
    """Arrays with a row for each key. Without keys, a finished table has one row."""

    keys: list[Column]  # Scalar columns, with no missing value.
    values: dict[str, NDArray[Any]]
    # A cache that `derive` uses if there is one, so that processes compute each result only once.
    share: Callable[[Hashable, Callable[[], Any]], Any] | None = field(default=None, repr=False)
    _derived: dict[Hashable, Any] = field(default_factory=dict, repr=False)

    def __len__(self) -> int:
        return len(next(iter(self.values.values())))

    @property
    def nbytes(self) -> int:
        return sum(key.nbytes for key in self.keys) + sum(v.nbytes for v in self.values.values())

    def __reduce__(self) -> tuple[Any, ...]:
        return Table, (self.keys, self.values)  # Deriving again is cheaper than sending.

    def derive(self, name: Hashable, compute: Callable[[], _Derived]) -> _Derived:
        """Compute something from the table once, instead of once a batch."""
        if name not in self._derived:
            self._derived[name] = self.share(name, compute) if self.share else compute()
        return self._derived[name]

    @property
    def index(self) -> KeyIndex:
        return self.derive(INDEX, lambda: KeyIndex(tag_keys(self.keys)))

    def keys_digest(self) -> str:
        """A digest that two tables share only if they have the same keys, in the same order."""
        digest = hashlib.sha256(repr([len(self), *(key.dtype for key in self.keys)]).encode())
        for key in self.keys:
            for array in key.values.buffers() if key.dtype == "bytes" else [key.values]:
                digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()

    def find_in(self, other: "Table") -> NDArray[np.int64]:
        """For each row, the row of `other` with the same keys, or -1."""
        return other.index.find(tag_keys(self.keys)) if self.keys else np.zeros(len(self), np.int64)

    def take(self, rows: NDArray[np.int64]) -> "Table":
        values = {name: array.take(rows, axis=0) for name, array in self.values.items()}
        return Table(take_keys(self.keys, rows), values)

    def part(self, start: int, stop: int) -> "Table":
        """Some consecutive rows, which are not copied."""
        keys = [Column(key.dtype, key.values[start:stop]) for key in self.keys]
        return Table(keys, {name: array[start:stop] for name, array in self.values.items()})

    def sorted(self, *then: tuple[Column, str], keys: int | None = None) -> "Table":
        """The table in order of its first `keys` keys, and `then` of columns with a direction."""
        order = [*((key, "ascending") for key in self.keys[:keys]), *then]
        return self.take(_sort_order(order)) if order else self

    @classmethod
    def sorted_from(cls, read_parts: "ReadParts") -> "Table":
        """`concatenate(parts).sorted()`, without holding the table twice.

        The parts are read once for their keys, and again to put each value in its place.
        """
        keys = _concatenate_keys([part.keys for part in read_parts()])
        if not keys:
            return cls.concatenate(list(read_parts()))
        order = _sort_order([(key, "ascending") for key in keys])
        keys, places = take_keys(keys, order), np.empty_like(order)
        places[order] = np.arange(len(order))
        values: dict[str, NDArray[Any]] = {}
        for part in read_parts():
            own, places = np.split(places, [len(part)])
            for name, array in part.values.items():
                if name not in values:
                    values[name] = np.empty((len(order), *array.shape[1:]), array.dtype)
                values[name][own] = array
        return cls(keys, values)

    @classmethod
    def concatenate(cls, tables: Sequence["Table"]) -> "Table":
        keys = _concatenate_keys([table.keys for table in tables])
        names = tables[0].values
        return cls(keys, {name: np.concatenate([t.values[name] for t in tables]) for name in names})

    def columns(self) -> dict[str, Column]:
        keys = {f"key_{place}": key for place, key in enumerate(self.keys)}
        return keys | {name: Column.from_numpy(values) for name, values in self.values.items()}

    @classmethod
    def of_columns(cls, columns: dict[str, Column]) -> "Table":
        keys = [column for name, column in columns.items() if name.startswith("key_")]
        values = {
            name: column.values for name, column in columns.items() if not name.startswith("key_")
        }
        return cls(keys, values)

    def to_arrow(self) -> pa.RecordBatch:
        return to_batch(self.columns())

    @classmethod
    def from_arrow(cls, table: pa.Table) -> "Table":
        return cls.of_columns({name: Column.from_arrow(table[name]) for name in table.schema.names})


ReadParts = Callable[[], Iterable[Table]]  # Each call gives the same parts of a table.


def _concatenate_keys(parts: list[list[Column]]) -> list[Column]:
    return [Column.concatenate(columns) for columns in zip(*parts, strict=True)]


def _sort_order(order: list[tuple[Column, str]]) -> NDArray[np.int64]:
    """A stable argsort by some columns, each with a direction."""
    columns = [(part, way) for column, way in order for part in _sorted_by(column)]
    if all(column.dtype == "int64" for column, _ in columns):
        first, *others = (
            ~key.values if way == "descending" else key.values for key, way in columns
        )
        ranks = np.stack(others, axis=1) if others else None
        return order_of(first.view(np.uint64) ^ np.uint64(1 << 63), ranks)
    batch = to_batch({str(place): column for place, (column, _) in enumerate(columns)})
    ways = [(str(place), way) for place, (_, way) in enumerate(columns)]
    return Column.from_arrow(pc.sort_indices(batch, ways)).values.view(np.int64)


def _sorted_by(column: Column) -> list[Column]:
    """Columns that sort as this one does. Integers sort several times as fast as text."""
    if column.dtype != "bytes":
        return [column]
    offsets, data = column.values.buffers()
    lengths = np.diff(offsets)
    rest = column if lengths.max(initial=0) > 8 else Column("int64", lengths)
    return [Column("int64", leading_words(offsets, data)), rest]


def group_keys(keys: list[Column], rows: int) -> tuple[NDArray[np.int64], list[Column], int]:
    """Each row's group, each group's keys, and the number of groups: one, if there are no keys."""
    if not keys:
        return np.zeros(rows, np.int64), [], 1
    groups, leaders = group(tag_keys(keys))
    return groups, take_keys(keys, leaders), len(leaders)


def take_keys(keys: list[Column], rows: NDArray[np.int64]) -> list[Column]:
    """Some rows of the keys.

    Strings are copied, since a view would keep all of the batch's text in memory.
    """
    return [compact(key.take(rows)) for key in keys]
