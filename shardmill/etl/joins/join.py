"""A planned join: what it reads of both tables, and which columns it gives."""

from dataclasses import dataclass, field
from functools import cached_property

from shardmill.core.columns import Column
from shardmill.core.kernels.compiler import Ints
from shardmill.core.schema import FLOATS, ColumnType, Schema
from shardmill.io.sources.source import Source
from shardmill.spec.join import JoinSpec
from shardmill.transforms.program import Program

MATCHED = "shardmill:matched:"  # With a join's name, the column that says which rows it matched.


@dataclass(frozen=True, eq=False)
class JoinTable:
    """A table that one or more joins read. Its inputs are listed elsewhere."""

    name: str  # Of the first join that reads it.
    source: Source
    size: int
    is_loaded: bool
    is_source: bool  # If so, the source's own passes report its bad records.
    # If it shares files with the source: for each of our inputs, the ordinal that it has here, or
    # else the complement (~) of that of the next one.
    ordinals: Ints | None = None

    @property
    def holds_our_rows(self) -> bool:
        return self.is_source or self.ordinals is not None


@dataclass(frozen=True, eq=False)
class Join:
    name: str
    spec: JoinSpec
    table: JoinTable
    filter: Program  # Its filters choose their rows.
    has_float_times: bool
    reach: int | float | None  # `within`, in the unit of the times.
    fills: dict[str, Column]  # One row each.
    # What the expressions use, by the name of the resulting column:
    columns: dict[str, str] = field(default_factory=dict)  # Their column.
    totals: dict[str, tuple[str, str]] = field(default_factory=dict)  # An operation, and theirs.

    @property
    def lane(self) -> tuple[tuple[str, ...], str | None, bool]:
        """Joins that agree on this sort our rows alike."""
        time = self.spec.time
        return tuple(self.spec.keys), time and time[0], self.has_float_times

    @property
    def limit(self) -> int | None:
        """How many matches a row keeps."""
        if self.spec.rows is None:
            return 1 if self.spec.time else None
        return None if self.spec.rows == "all" else self.spec.rows

    @property
    def wants_one(self) -> bool:
        """Whether two matches are an error."""
        return self.spec.rows is None and not self.spec.time

    @property
    def own_time(self) -> str | None:
        """Their time column, if one of our rows could match itself by it."""
        time = self.spec.time
        return time[1] if time and time[0] != time[1] and self.table.holds_our_rows else None

    @cached_property
    def our_columns(self) -> list[str]:
        ours = [*self.spec.keys, *(self.spec.time or ())[:1], self.own_time]
        return [name for name in dict.fromkeys(ours) if name is not None]

    @property
    def typed_columns(self) -> list[str]:
        """The source's columns on whose types it has been planned."""
        own = [*self.their_columns, *self.fills] if self.table.is_source else []
        return [*self.our_columns, *own]

    @cached_property
    def summed(self) -> dict[str, bool]:
        """Their columns that have totals, and whether the spread is among those."""
        pairs = [pair for pair in self.totals.values() if pair[0] != "length"]
        return {column: ("row_std", column) in pairs for _, column in pairs}

    @cached_property
    def carried(self) -> Schema:
        """What a sorted row of theirs holds. The key is there for an error to name."""
        names = [
            *self.columns.values(),
            *self.summed,
            *(self.spec.keys.values() if self.wants_one else ()),
        ]
        return {name: self.table.source.schema[name] for name in names}

    @cached_property
    def their_columns(self) -> list[str]:
        time = (self.spec.time or ())[1:]
        names = [*self.spec.keys.values(), *time, *self.filter.selection_columns, *self.carried]
        return list(dict.fromkeys(names))

    @cached_property
    def offered(self) -> Schema:
        """The columns that expressions can name. A list cannot hold lists."""
        lists = () if self.spec.rows is None else (None,)
        return {
            f"{self.name}.{name}": ColumnType(kind.dtype, (*lists, *kind.shape))
            for name, kind in self.table.source.schema.items()
            if not (lists and kind.is_list)
        }

    @cached_property
    def results(self) -> Schema:
        """The columns that it adds to our rows."""
        results = {name: self.offered[name] for name in self.columns}
        for name, (operation, column) in self.totals.items():
            is_float = self.table.source.schema[column].dtype in FLOATS
            is_whole = operation == "length" or (operation == "row_sum" and not is_float)
            results[name] = ColumnType("int64" if is_whole else "float64")
        return results | {MATCHED + self.name: ColumnType("bool")}
