"""A planned join and its table: opening the table, and wording its errors in the join's terms."""

import re
from bisect import bisect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from shardmill.core.errors import DataError, SpecError
from shardmill.core.kernels.compiler import Ints
from shardmill.core.schema import Schema
from shardmill.etl.steps.data import open_source, shared_rows
from shardmill.etl.steps.table import SteppedTable
from shardmill.io.formats.format import RECORD_BITS, Input
from shardmill.io.formats.text.values import EMPTY
from shardmill.io.sources.inference import sample_schemas
from shardmill.io.sources.source import Source
from shardmill.io.storage import files
from shardmill.spec.join import JoinSpec, table_name
from shardmill.spec.variables import SpecKeys
from shardmill.spec.whole import Spec
from shardmill.transforms.matching.keys import LEFT
from shardmill.transforms.matching.rules import JoinRules

# Not in a path, such as raw/source.csv, nor in the name of a step.
_SOURCE_KEY = re.compile(r"(?<![^ `])source\.(?=[a-z])(?!steps)")

_SAMPLE_BYTES = 64 << 20
_COMPARED_FILES, _COMPARED_BYTES = 64, 1 << 20


@dataclass(frozen=True, eq=False)
class JoinTable:
    """The right table of one or more joins. The plan lists its inputs."""

    name: str  # Of the first join that reads it.
    made: SteppedTable
    is_source: bool  # Whether it is the left table, whose own passes then report its bad records.
    # If it shares files with the source: for each input of the source, the ordinal that it has
    # here, or else the complement (~) of that of the next one.
    ordinals: Ints | None = None
    is_loaded: bool = False
    # Its inputs, only while planning still has to look into them. Workers never get these.
    inputs: Sequence[Input] = ()
    source_copy: str | None = None  # A file of the table that is a copy of one of the source's.

    @property
    def source(self) -> Source:
        return self.made.source

    @property
    def size(self) -> int:
        """The bytes of its files."""
        return self.made.size

    @property
    def holds_left_rows(self) -> bool:
        return self.is_source or self.ordinals is not None


@dataclass(frozen=True, eq=False, kw_only=True)
class Join(JoinRules):
    """The rules of a join, with the files that hold its right rows."""

    at: SpecKeys
    table: JoinTable

    @property
    def key(self) -> str:
        """A name that no other join of the spec has, not even one in a step."""
        return table_name(self.at)

    def places(self, ids: Ints) -> Ints:
        """The ids that left rows have in the table, or else a number between two of its inputs."""
        if self.table.ordinals is None or not self.holds_left_rows:
            return ids
        ordinals = self.table.ordinals[ids >> RECORD_BITS]
        records = ids & ((1 << RECORD_BITS) - 1)
        return np.where(
            ordinals >= 0, ordinals << RECORD_BITS | records, (~ordinals << RECORD_BITS) - 1
        )

    @property
    def lane(self) -> tuple[object, ...]:
        """A value that is equal for joins that sort the left rows alike."""
        return tuple(self.spec.keys), self.key_dtypes, self.left_time, self.time_dtype


@dataclass(frozen=True, eq=False)
class Joining:
    """Some joins of one left table, which run together: the spec's, or those of a step."""

    name: str  # The step's, or else empty.
    left: SteppedTable
    joins: list[Join]
    left_columns: list[str]  # All that the left table's own passes read.

    @cached_property
    def lanes(self) -> dict[str, list[Join]]:
        """The joins that go through the exchange, by the sort that they share."""
        lanes: dict[object, list[Join]] = {}
        for join in self.joins:
            if not join.table.is_loaded:
                lanes.setdefault(join.lane, []).append(join)
        return {f"join-{joins[0].key}": joins for joins in lanes.values()}


def left_side_of(joins: list[Join]) -> int:
    """The side that a lane's left rows come on: their own, or else that of its last join.

    A self join's right rows are the left ones too, if it compares each column with itself and
    filters nothing. If it also looks only backwards, a row's matches all arrive before that row.
    """
    last = joins[-1]
    pairs = [*last.spec.keys.items(), (last.left_time, last.right_time)]
    is_same = last.table.is_source and not last.filter.filters
    is_same = is_same and all(left == right for left, right in pairs)
    if is_same and last.spec.direction == "before" and not any(join.own_time for join in joins):
        return len(joins) - 1
    return LEFT


PlanTable = Callable[[SpecKeys, Source, list[Input]], SteppedTable]  # Plans a table's steps.


def in_table(message: str, place: str) -> str:
    """Advice about the keys of `source`, for those of the table at this place in the spec."""
    return _SOURCE_KEY.sub(f"{place}.", message)


@contextmanager
def reading_table(place: str) -> Iterator[None]:
    """Reword what goes wrong in the table at this place in the spec."""
    try:
        yield
    except DataError as error:
        if place == "source":
            raise
        raise DataError(in_table(str(error), place)) from None


@contextmanager
def using_tables(spec: Spec) -> Iterator[None]:
    """Complete an expression's advice to declare a column, which may be a joined table's."""
    try:
        yield
    except SpecError as error:
        has_tables = any(join.has_table for join in spec.join.values())
        if "source.schema" not in str(error) or not has_tables:
            raise
        raise SpecError(f"{error}, or a joined one under its join's `schema`", error.at) from None


def open_table(
    at: SpecKeys,
    joins: list[JoinSpec],
    spec: Spec,
    left: SteppedTable,
    inputs: list[Input],
    plan_table: PlanTable,
) -> JoinTable:
    """The one table of some joins, the first of which is at `at`. `inputs` are the left files."""
    name, join = table_name(at), joins[0]
    if not join.has_table:
        return JoinTable(name, left, is_source=True, inputs=inputs)
    table = spec.in_job(join)
    right, listed = open_source(table, at)
    if not join.steps and (types := _types_of_empty_keys(joins, left.columns, right, listed)):
        right, listed = open_source(table.expecting(types), at)
    if join.data or left.files.format.spec.data:
        ordinals, copy = shared_rows(left.files, right)
    else:
        ordinals = _ordinals(inputs, listed)
        copy = _find_copy(inputs, listed) if spec.labels and ordinals is None else None
    if ordinals is not None and (
        left.files.format.row_is_file or join.window != left.files.format.spec.window
    ):
        raise SpecError(
            "it shares files with the source, but its rows cannot be told from the source's; "
            f"leave `{join.place_key}` out to join the source itself"
        )
    made = plan_table(at, right, listed)
    return JoinTable(name, made, False, ordinals, inputs=listed, source_copy=copy)


def _types_of_empty_keys(
    joins: list[JoinSpec], left_schema: Schema, table: Source, inputs: list[Input]
) -> dict[str, str]:
    """The left types for the right keys and times that are text only for want of any value."""
    pairs = [pair for join in joins for pair in (*join.keys.items(), join.time) if pair]
    clashes = {
        right: str(left_schema[left])
        for left, right in pairs
        if left in left_schema and right in table.schema
        if table.schema[right].dtype == "bytes" != left_schema[left].dtype
    }
    if not clashes:
        return {}
    sampled = sample_schemas(table.format, [item for item in inputs if item.size], _SAMPLE_BYTES)
    return {
        column: kind
        for column, kind in clashes.items()
        if {schema[column] for schema in sampled.values() if column in schema} == {EMPTY}
    }


def _ordinals(left: list[Input], right: list[Input]) -> Ints | None:
    """The value of `JoinTable.ordinals`, for the inputs of the source and of a table."""
    known = {files.real_file(file.path): item.ordinal for item in right for file in item.files}
    paths = [item.path for item in right]
    ordinals = np.array(
        [known.get(files.real_file(item.path), ~bisect(paths, item.path)) for item in left]
    )
    return ordinals if (ordinals >= 0).any() else None


def _find_copy(left: list[Input], right: list[Input]) -> str | None:
    """A right file that has the size and the first MB of a left one."""

    def start_of(path: str) -> bytes:
        with files.open_file(path) as stream:
            return stream.read(_COMPARED_BYTES)

    left_paths = {item.size: item.path for item in left if item.size}
    alike = [item for item in right if item.size in left_paths][:_COMPARED_FILES]
    copies = (item for item in alike if start_of(item.path) == start_of(left_paths[item.size]))
    return next((item.path for item in copies), None)
