"""What each column of a table is made of, back through the steps to the columns of files.

The guards against leaks read this. `etl/steps/tracing.py` works it out for a job's tables.
"""

import hashlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, Self

from shardmill.spec.group import GroupSpec
from shardmill.spec.variables import SpecKeys
from shardmill.transforms.expressions.graph import Graph
from shardmill.transforms.grouping.rules import PERIOD_END
from shardmill.transforms.program import Program

SOURCE = ""  # Stands for the source's files, whichever table reads them.
ROW_COUNT = "the number of rows"  # A stand-in for a column, which is all that `length` reads.


class FileColumn(NamedTuple):
    files: str  # `SOURCE`, or the name of the joined table that reads them.
    name: str


class Exposure(NamedTuple):
    """A column of the source's files that a join may read of a row itself, or of its future."""

    column: FileColumn
    join: SpecKeys
    cause: str
    advice: str
    reaches_future: bool = True


@dataclass(frozen=True)
class ColumnOrigin:
    """Where a column's values come from."""

    identity: str  # Equal for columns that are computed alike, or are the periods of such a time.
    values: frozenset[FileColumn] = frozenset()
    choosers: frozenset[FileColumn] = frozenset()  # What decides which rows a join gave for it.
    items: frozenset[FileColumn] = frozenset()  # Those of `values` that `explode` has divided.
    exposures: frozenset[Exposure] = frozenset()
    is_copy: bool = False  # Whether a join took it from other rows of the source's files.
    future: str | None = None  # If it lies in a row's future, the reason.
    period: Literal["start", "end"] | None = None  # Set for the two times of a group with `every`.
    # For a time computed from those: whether it is sure to be no later than the period's start, or
    # no earlier than its end.
    near_period: Literal["start", "end", "within"] | None = None

    @classmethod
    def of_file(cls, files: str, name: str) -> Self:
        return cls(repr((files, name)), frozenset([FileColumn(files, name)]))

    @classmethod
    def computed(cls, recipe: object, inputs: Collection["ColumnOrigin"]) -> Self:
        identity = repr((recipe, [origin.identity for origin in inputs]))
        return cls(
            hashlib.sha256(identity.encode()).hexdigest(),
            frozenset().union(*(origin.values for origin in inputs)),
            frozenset().union(*(origin.choosers for origin in inputs)),
            frozenset().union(*(origin.items for origin in inputs)),
            frozenset().union(*(origin.exposures for origin in inputs)),
            any(origin.is_copy for origin in inputs),
            next((origin.future for origin in inputs if origin.future), None),
            near_period="within" if any(origin.period_side for origin in inputs) else None,
        )

    @property
    def period_side(self) -> str | None:
        """Where a period's time lies, or one computed from it: "start", "end" or "within"."""
        return self.period or self.near_period

    @property
    def inputs(self) -> frozenset[FileColumn]:
        return self.values | self.choosers


@dataclass(frozen=True)
class Lineage:
    """The origins of a table's columns. Each method gives the lineage after one more step."""

    files: str
    columns: Mapping[str, ColumnOrigin]
    # The conditions of its filters and the keys of its groups, which decide what rows there are.
    choosers: frozenset[ColumnOrigin] = frozenset()
    # After `group`, the identities of its keys and time. No other time bounds a group's rows.
    group_bounds: frozenset[str] | None = None
    row_count: ColumnOrigin = field(default=ColumnOrigin(ROW_COUNT))

    @classmethod
    def of_files(cls, files: str, names: Iterable[str]) -> Self:
        columns = {name: ColumnOrigin.of_file(files, name) for name in names}
        return cls(files, columns, row_count=ColumnOrigin.of_file(files, ROW_COUNT))

    def origin_of(self, program: Program, position: int) -> ColumnOrigin:
        """The origin of a node of a program that reads this table."""
        graph = program.graph
        inputs = [self.columns[name] for name in sorted(graph.columns([position]))]
        if graph[position].op == "input":
            return inputs[0]
        origin = ColumnOrigin.computed(graph.digests[position], inputs)
        if len(inputs) == 1 and _moves_away(graph, position, inputs[0].period_side):
            return replace(origin, near_period=inputs[0].period or inputs[0].near_period)
        return origin

    def filtered(self, program: Program) -> Self:
        conditions = {self.origin_of(program, rule.node) for rule in program.filters}
        return replace(self, choosers=self.choosers | conditions)

    def adding(self, columns: Mapping[str, ColumnOrigin]) -> Self:
        return replace(self, columns={**self.columns, **columns})

    def computing(self, program: Program) -> Self:
        features = program.features.items()
        return self.adding({name: self.origin_of(program, at) for name, at in features})

    def exploded(self, names: Iterable[str]) -> Self:
        items = {name: ColumnOrigin.computed("explode", [self.columns[name]]) for name in names}
        return self.adding({name: replace(item, items=item.values) for name, item in items.items()})

    def grouped(self, spec: GroupSpec, program: Program) -> Self:
        kept = {name: self.columns[name] for name in [*spec.by, spec.time] if name}
        columns = dict(kept)
        if spec.time and spec.every is not None:
            columns[spec.time] = replace(kept[spec.time], period="start")
            columns[PERIOD_END] = replace(kept[spec.time], period="end")
        grouping = spec.model_dump_json(exclude={"columns"})
        for name, position in program.features.items():
            recipe = grouping, program.graph.digests[position]
            columns[name] = ColumnOrigin.computed(recipe, self._listed(program, position))
        return replace(
            self,
            columns={name: replace(origin, items=frozenset()) for name, origin in columns.items()},
            choosers=self.choosers | {kept[name] for name in spec.by},
            group_bounds=frozenset(origin.identity for origin in kept.values()),
        )

    def _listed(self, program: Program, target: int) -> list[ColumnOrigin]:
        """What a group's column reads of its lists. The length of a bare list reads no value."""
        graph, needed, origins = program.graph, {target}, []
        for position in reversed(graph.reach([target])):
            node = graph[position]
            if position not in needed:
                continue
            if node.op == "input":
                origins.append(self.columns[node.options["name"]])
            elif node.op == "length" and graph[node.inputs[0]].op in ("input", "fill_items"):
                origins.append(self.row_count)
            else:
                needed.update(node.inputs)
        return origins


def _moves_away(graph: Graph, position: int, side: str | None) -> bool:
    """Whether a node is a period's start less a fixed time, or its end plus one."""
    node = graph[position]
    node = graph[node.inputs[0]] if node.op == "as_time" else node
    if node.op != "arithmetic" or node.options["symbol"] != ("-" if side == "start" else "+"):
        return False
    time, shift = (graph[at] for at in node.inputs)
    amount = shift.options.get("nanoseconds" if shift.op == "duration" else "value")
    return time.op == "input" and isinstance(amount, int | float) and amount >= 0
