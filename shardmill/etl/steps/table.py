"""A table of a spec: its files, and the steps that make its rows from them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from shardmill.core.schema import Schema
from shardmill.etl.steps.staged import staged_source
from shardmill.etl.steps.step import PARENT, Step
from shardmill.io.sources.source import Source
from shardmill.spec.join import place_text, table_name
from shardmill.spec.variables import SpecKeys

SOURCE = ""  # The name of the source among the tables. A joined table has its first join's.


@dataclass(frozen=True, eq=False)
class SteppedTable:
    """The source or a joined table, as it is after some steps. Most have none."""

    at: SpecKeys
    files: Source
    size: int  # Of its files.
    steps: tuple[Step, ...] = ()

    @property
    def name(self) -> str:
        """The name under which a job lists the table's files."""
        return table_name(self.at)

    @property
    def place(self) -> str:
        return place_text(self.at)

    @property
    def stored(self) -> str:
        """The name of the list of files that are read, which for `data` are staged ones."""
        return f"{self.name}.staged.0" if self.files.format.spec.data else self.name

    @property
    def result(self) -> str:
        """The name under which a job lists the inputs and the tasks of `source`."""
        return f"{self.name}.staged.{len(self.steps)}" if self.steps else self.name

    @property
    def columns(self) -> Schema:
        """The columns that the steps leave, hidden ones too."""
        return self.steps[-1].schema if self.steps else self.files.schema

    @cached_property
    def source(self) -> Source:
        """The result of the steps, to be read like any files."""
        if not self.steps:
            return self.files
        groups = [f"the result of {step.name}" for step in self.steps if step.kind == "group"]
        return staged_source(self.columns, groups[-1] if groups else self.files)

    @property
    def durations(self) -> frozenset[str]:
        """The columns that their files type as durations, or that the steps compute as such."""
        if self.steps:
            return self.steps[-1].durations(self.before(len(self.steps) - 1).durations)
        return frozenset(
            name for name, kind in self.files.conversions.items() if kind == "duration"
        )

    def has(self, kind: str) -> bool:
        return any(step.kind == kind for step in self.steps)

    @property
    def is_renumbered(self) -> bool:
        """Whether a row is no longer a record of a file, and so has an id of its own."""
        return self.has("explode") or self.has("group")

    @property
    def is_exploded(self) -> bool:
        """Whether the rows are parts of other rows, with no `group` since."""
        return PARENT in self.columns

    def before(self, number: int) -> Self:
        """The table as it reaches the step of this number."""
        return replace(self, steps=self.steps[:number])

    def name_of(self, column: str, number: int) -> str:
        """The name in the result of a column as it reached this step. It is hidden if replaced."""
        for step in self.steps[number:]:
            column = step.kept_as(column)
        return column

    def using(self, names: Iterable[str]) -> Self:
        """The table whose steps compute and move only what these columns of the result need."""
        steps: list[Step] = []
        for step in reversed(self.steps):
            # The parent tells the record that an error is about.
            steps.insert(0, step.using([*names, PARENT] if PARENT in step.schema else names))
            names = steps[0].reads
        return replace(self, steps=tuple(steps))
