"""From matches to the columns that a join adds to the left rows."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from shardmill.core.columns import Column
from shardmill.core.errors import DataError
from shardmill.core.kernels.compiler import Ints
from shardmill.core.packing import spread
from shardmill.core.rows import Rows, values_text
from shardmill.core.schema import FLOATS, ColumnType
from shardmill.spec.variables import column_reference
from shardmill.transforms.matching import totals
from shardmill.transforms.matching.keys import ID_WORD, left_block, words_of
from shardmill.transforms.matching.matches import Matches, match
from shardmill.transforms.matching.rules import MATCHED, JoinRules
from shardmill.transforms.matching.table import LoadedTable, SortedTable, as_items

PART_BYTES = 16 << 20
_ITEM_BYTES = 24  # What gathering one right row takes beside its bytes.

NameRecord = Callable[[int], tuple[str, int]]  # The file and record of a right row, by its id.


def join_in_memory(
    rules: JoinRules, right: LoadedTable, name_record: NameRecord, batches: Iterable[Rows]
) -> Iterator[Rows]:
    """The left rows with the join's columns, in order. A batch that grows large comes in parts."""
    for rows in batches:
        block, usable = left_block([rules], rows)
        own_times = rows.keep(usable).columns[rules.own_time] if rules.own_time else None
        matches = match(rules, right, words_of(block), own_times).spread(usable)
        for part, columns in in_parts([Gatherer(rules, right, matches, name_record)]):
            yield rows.part(part.start, part.stop).adding(columns)


def unmatched_row(rules: JoinRules) -> dict[str, Column]:
    """The join's columns for one left row that matches nothing."""
    nothing = Matches(*np.zeros((3, 1), np.int64))
    return Gatherer(rules, LoadedTable.of(rules, []), nothing, lambda _: ("", 0)).columns(slice(1))


def fixed_bytes(kinds: Iterable[ColumnType]) -> int:
    """The memory that one row takes in columns of these types, even if it is missing."""
    return sum(kind.width * kind.numpy.itemsize for kind in kinds if not kind.is_list)


def in_parts(gatherers: list["Gatherer"]) -> Iterator[tuple[slice, dict[str, Column]]]:
    """The joins' columns, for so few left rows at a time that long lists fit in memory."""
    sizes, starts = np.cumsum(sum(gatherer.sizes() for gatherer in gatherers)), [0]
    if len(sizes) and sizes[-1] >= PART_BYTES:
        starts = np.flatnonzero(np.diff(sizes // PART_BYTES, prepend=-1)).tolist()
    for start, stop in pairwise([*starts, len(sizes)]):
        rows = slice(start, stop)
        columns: dict[str, Column] = {}
        for gatherer in gatherers:
            columns |= gatherer.columns(rows)
        yield rows, columns


@dataclass(frozen=True, eq=False)
class Gatherer:
    """Makes one join's columns from the matches of some left rows."""

    rules: JoinRules
    right: SortedTable
    matches: Matches
    name_record: NameRecord

    def sizes(self) -> Ints:
        """About how many bytes each left row gains."""
        rules, matches, offsets = self.rules, self.matches, self.right.offsets
        if rules.is_look_up and (several := np.flatnonzero(matches.counts > 1)).size:
            raise self._two_matches(int(matches.starts[several[0]]))
        if not rules.columns:
            return np.zeros(len(matches.starts), np.int64)
        kinds = [rules.right_schema[name] for name in rules.columns.values()]
        is_even = not any(kind.is_list or kind.dtype == "bytes" for kind in kinds)
        if is_even and rules.spec.rows is None:
            return np.full(len(matches.starts), fixed_bytes(kinds) + _ITEM_BYTES)
        sizes = offsets[matches.stops] - offsets[matches.starts]
        if sizes.max(initial=0) > 2 * rules.max_row_bytes:  # Packing at most doubles a value.
            raise DataError(
                f"join.{rules.name}: one row matches {matches.counts[sizes.argmax()]:,} rows, "
                f"which pass the limit of {rules.max_row_bytes >> 20} MiB for a record; "
                "set its `rows`"
            )
        # A missing tensor takes no room while it is packed, and all of it in a column.
        items = 1 if rules.spec.rows is None else matches.counts
        return np.maximum(sizes, items * fixed_bytes(kinds)) + _ITEM_BYTES * matches.counts

    def columns(self, rows: slice) -> dict[str, Column]:
        """The columns of `rules.results`, for some of the left rows."""
        matches = self.matches[rows]
        matched = {MATCHED + self.rules.name: Column("bool", matches.counts > 0)}
        return self._values(matches) | self._totals(matches) | matched

    def _values(self, matches: Matches) -> dict[str, Column]:
        if not self.rules.columns:
            return {}
        positions, offsets = matches.positions()
        found, results = self.right.columns(self.rules.columns.values(), positions), {}
        for result, name in self.rules.columns.items():
            column = found[name]
            if self.rules.spec.rows is not None:
                items = self._items(name, column, positions)
                column = Column(items.dtype, items.values, None, offsets)
            elif len(column) < len(matches.counts):
                column = spread(column, matches.counts > 0, Column.missing(column.type, 1))
            results[result] = column
        return results

    def _totals(self, matches: Matches) -> dict[str, Column]:
        spans = [(matches.starts, matches.own)]
        if self.rules.own_time:
            spans.append((matches.own + 1, matches.stops))
        nodes = {
            name: totals.totals_of(tree, self.right.ranks, spans)
            for name, tree in self.right.trees.items()
        }
        results = {}
        for result, (operation, name) in self.rules.totals.items():
            if operation == "length":
                results[result] = Column("int64", matches.counts)
            else:
                results[result] = self._total(operation, name, nodes[name], matches)
        return results

    def _total(self, operation: str, name: str, nodes: np.ndarray, matches: Matches) -> Column:
        """What the operation would make of the lists of a right column."""
        dtype, has_gaps = self.rules.carried[name].dtype, nodes[:, totals.COUNT] < matches.counts
        if dtype not in FLOATS and (with_gaps := np.flatnonzero(has_gaps)).size:
            # Building the first such list raises the error that names the missing value.
            positions, _ = matches[with_gaps[0] : with_gaps[0] + 1].positions()
            self._items(name, self.right.columns([name], positions)[name], positions)
        if (wrapped := np.flatnonzero(totals.overflows(operation, dtype, nodes))).size:
            place = self._record(int(matches.starts[wrapped[0]]))
            raise DataError(f"{place}: from here on, the sum of {name} overflows int64")
        return totals.result(operation, dtype, nodes)

    def _items(self, name: str, column: Column, positions: Ints) -> Column:
        """A right column as the items of lists, none of which can be missing."""
        items = as_items(column, self.rules.fills.get(name))
        if items.valid is not None:
            join, place = self.rules.name, self._record(int(positions[items.valid.argmin()]))
            fill = "" if column.item_shape else f", or give a stand-in under join.{join}.fill"
            raise DataError(
                f"{place}: {name} is missing, and a list of {column.dtype} cannot hold that; leave "
                f"such rows out with `not is_missing({column_reference(name)})` under "
                f"join.{join}.filter{fill}"
            )
        return items

    def _two_matches(self, first: int) -> DataError:
        names = self.rules.spec.keys.values()
        row = self.right.columns(names, np.array([first]))
        key = values_text([row[name] for name in names])
        return DataError(
            f"join.{self.rules.name}: the key {key} matches both {self._record(first)} and "
            f"{self._record(first + 1)}; choose one with its `filter` or a time, or set its `rows` "
            "to get lists"
        )

    def _record(self, position: int) -> str:
        path, record = self.name_record(int(self.right.words[position, ID_WORD]))
        return f"{path}, record {record}"
