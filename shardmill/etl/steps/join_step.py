"""The `join` step, which is the spec's join on another left table."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

from shardmill.core.rows import Rows
from shardmill.etl.join.planning import (
    joined_columns,
    joined_durations,
    joined_schema,
    settle_joins,
)
from shardmill.etl.join.tables import Join, Joining
from shardmill.etl.steps.step import RowStep, StepCompiler, only
from shardmill.etl.steps.table import SteppedTable
from shardmill.spec.join import StepSpec
from shardmill.spec.variables import SpecKeys, column_reference
from shardmill.transforms.program import Program


@dataclass(frozen=True, eq=False, kw_only=True)
class JoinStep(RowStep):
    """Adds the columns of some joins. `apply` gets the rows once they are matched."""

    left: SteppedTable
    joins: list[Join]
    program: Program  # Its features are the joined columns that `rows` cuts or `fill` fills.

    @classmethod
    def plan(
        cls,
        spec: StepSpec,
        at: SpecKeys,
        left: SteppedTable,
        joins: list[Join],
        compiler: StepCompiler,
    ) -> Self:
        joined, given = joined_columns(joins), left.columns
        schema = given | joined_schema(joins)
        changed = {
            name: column_reference(name)
            for name, column in joined.items()
            if column.rows or column.fill is not None
        }
        compiler = replace(compiler, durations=compiler.durations | joined_durations(joins))
        program = compiler.compile(schema, columns=changed, joined=joined)
        return cls(
            at=at, spec=spec, given=given, schema=schema, left=left, joins=joins, program=program
        )

    def using(self, names: Iterable[str]) -> Self:
        step = super().using(names)
        return replace(step, joins=settle_joins(self.joins, self.program, list(step.gives)))

    @property
    def reads(self) -> list[str]:
        names = [name for name in self.gives if name in self.given]
        for join in self.joins:
            names += join.left_columns
            names += join.right_columns if join.table.is_source else []
        return names

    @property
    def programs(self) -> list[Program]:
        return [self.program, *(join.filter for join in self.joins)]

    def durations(self, given: frozenset[str]) -> frozenset[str]:
        return given | joined_durations(self.joins)

    @property
    def joining(self) -> Joining:
        return Joining(self.name, self.left, self.joins, list(dict.fromkeys(self.reads)))

    @property
    def reads_left_first(self) -> bool:
        """Whether matching needs a pass of its own over the left rows, which must so be staged."""
        return any(join.table.is_source or not join.table.is_loaded for join in self.joins)

    def apply(self, rows: Rows, dropped: Counter[str]) -> Iterable[Rows]:
        filled, _ = only(self.program, self.gives).apply(rows, {})
        return [rows.adding(filled.columns)]
