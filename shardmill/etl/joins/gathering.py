"""From matches to the columns that a join gives."""

from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np

from shardmill.core.columns import Column
from shardmill.core.errors import DataError
from shardmill.core.kernels.compiler import Ints
from shardmill.core.rows import values_text
from shardmill.core.schema import FLOATS
from shardmill.etl.joins import totals
from shardmill.etl.joins.join import MATCHED, Join
from shardmill.etl.joins.matching import Matches
from shardmill.etl.joins.table import ID_WORD, SortedRows, filled
from shardmill.io.exchange.columns import spread
from shardmill.io.formats.tfrecord.framing import MAX_RECORD_BYTES
from shardmill.spec.variables import column_reference

PART_BYTES = 16 << 20
_ITEM_BYTES = 24  # What gathering one of their rows takes beside its bytes.

NameRecord = Callable[
    [Join, int], tuple[str, int]
]  # The file and record of one of their rows, by its id.


class Gatherer:
    """One join's columns for some of our rows."""

    def __init__(self, join: Join, theirs: SortedRows, matches: Matches, name: NameRecord) -> None:
        self._join, self._theirs, self._matches, self._name = join, theirs, matches, name

    def sizes(self) -> Ints:
        """About how many bytes each of our rows gains."""
        join, matches, offsets = self._join, self._matches, self._theirs.offsets
        if join.wants_one and (several := np.flatnonzero(matches.counts > 1)).size:
            raise self._two_matches(int(matches.starts[several[0]]))
        if not join.columns:
            return np.zeros(len(matches.starts), np.int64)
        sizes = offsets[matches.stops] - offsets[matches.starts]
        if sizes.max(initial=0) > 2 * MAX_RECORD_BYTES:  # Packed values are at most twice as large.
            raise DataError(
                f"join.{join.name}: one row matches {matches.counts[sizes.argmax()]:,} rows, which "
                f"pass the limit of {MAX_RECORD_BYTES >> 20} MiB for a record; set its `rows`"
            )
        return sizes + _ITEM_BYTES * matches.counts

    def columns(self, rows: slice) -> dict[str, Column]:
        """The columns of `join.results`."""
        join, matches = self._join, self._matches[rows]
        counts, results = matches.counts, {}
        if join.columns:
            positions, offsets = matches.positions()
            found = self._theirs.columns(join, positions)
            for name, own in join.columns.items():
                if join.spec.rows is None:
                    results[name] = spread(
                        found[own], counts > 0, Column.missing(found[own].type, 1)
                    )
                else:
                    items = self._whole(own, found[own], positions)
                    results[name] = Column(items.dtype, items.values, None, offsets)
        spans = [(matches.starts, matches.own)]
        spans += [(matches.own + 1, matches.stops)] if join.own_time else []
        nodes = {
            own: totals.totals_of(tree, self._theirs.ranks, spans)
            for own, tree in self._theirs.trees.items()
        }
        for name, (operation, own) in join.totals.items():
            is_length = operation == "length"
            results[name] = (
                Column("int64", counts)
                if is_length
                else self._total(operation, own, nodes[own], matches)
            )
        return results | {MATCHED + join.name: Column("bool", counts > 0)}

    def _total(self, operation: str, own: str, nodes: np.ndarray, matches: Matches) -> Column:
        """What the operation would make of the lists."""
        counts, sums = nodes[:, totals.COUNT], np.ascontiguousarray(nodes[:, totals.SUM])
        is_float = self._join.carried[own].dtype in FLOATS
        for row in () if is_float else np.flatnonzero(counts < matches.counts)[:1]:
            positions, _ = matches[row : row + 1].positions()
            self._whole(own, self._theirs.columns(self._join, positions)[own], positions)
        if operation == "row_sum" and is_float:
            return Column("float64", sums)
        if operation == "row_sum":
            wholes = nodes.view(np.int64)[:, totals.WHOLE_SUM].copy()
            for row in np.flatnonzero(np.abs(sums - wholes) > 2.0**62)[:1]:
                place = self._record(int(matches.starts[row]))
                raise DataError(f"{place}: from here on, the sum of {own} overflows int64")
            return Column("int64", wholes)
        with np.errstate(all="ignore"):
            is_mean = operation == "row_mean"
            values = sums / counts if is_mean else np.sqrt(nodes[:, totals.SQUARES] / counts)
        return Column("float64", values, counts > 0)

    def _whole(self, own: str, column: Column, positions: Ints) -> Column:
        """Their column as items of lists, none of which can be missing."""
        items = filled(self._join, own, column)
        if items.valid is not None:
            join, place = self._join.name, self._record(int(positions[items.valid.argmin()]))
            fill = "" if column.item_shape else f", or give a stand-in under join.{join}.fill"
            raise DataError(
                f"{place}: {own} is missing, and a list of {column.dtype} cannot hold that; leave "
                f"such rows out with `not is_missing({column_reference(own)})` under "
                f"join.{join}.filter{fill}"
            )
        return items

    def _two_matches(self, first: int) -> DataError:
        join, row = self._join, self._theirs.columns(self._join, np.array([first]))
        key = values_text([row[name] for name in join.spec.keys.values()])
        return DataError(
            f"join.{join.name}: the key {key} matches both {self._record(first)} and "
            f"{self._record(first + 1)}; choose one with its `filter` or a time, or set its `rows` "
            "to get lists"
        )

    def _record(self, position: int) -> str:
        path, record = self._name(self._join, int(self._theirs.words[position, ID_WORD]))
        return f"{path}, record {record}"


def in_parts(gatherers: list[Gatherer]) -> Iterator[tuple[slice, dict[str, Column]]]:
    """The joins' columns, for so few of our rows at a time that long lists fit in memory."""
    sizes = np.cumsum(sum(gatherer.sizes() for gatherer in gatherers))
    starts = np.flatnonzero(np.diff(sizes // PART_BYTES, prepend=-1)).tolist() or [0]
    for rows in (slice(*bounds) for bounds in pairwise([*starts, len(sizes)])):
        yield rows, {name: one for each in gatherers for name, one in each.columns(rows).items()}
