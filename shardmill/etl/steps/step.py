"""What all planned steps have in common, and the compiler of their expressions."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from shardmill.core.blocks import Block
from shardmill.core.columns import Column
from shardmill.core.rows import Rows
from shardmill.core.schema import Schema
from shardmill.etl.spec_files import read_lines
from shardmill.spec.join import StepSpec, place_text
from shardmill.spec.variables import SpecKeys
from shardmill.transforms.compiler import compile_step
from shardmill.transforms.joined import JoinedColumn
from shardmill.transforms.matching.gathering import NameRecord
from shardmill.transforms.program import Program

# After `explode`, the id that a row's parent had before the first one, or after the last `group`.
PARENT = "shardmill:parent"


def visible(schema: Schema) -> Schema:
    """The columns that a spec can name."""
    return {name: kind for name, kind in schema.items() if not name.startswith("shardmill:")}


@dataclass(frozen=True, eq=False, kw_only=True)
class Step(ABC):
    """A step, checked against the columns that reach it."""

    at: SpecKeys  # Its place in the spec, such as ("source", "steps", 2).
    spec: StepSpec
    given: Schema  # The columns before the step, hidden ones too.
    schema: Schema  # The columns after it.
    gives: tuple[str, ...] = ()  # Those of `schema` that are used later, once `using` has run.

    @property
    def kind(self) -> str:
        return self.spec.kind

    @property
    def name(self) -> str:
        return f"{place_text(self.at)}.{self.kind}"

    def using(self, names: Iterable[str]) -> Self:
        """The step that gives only these columns."""
        return replace(self, gives=tuple(dict.fromkeys(names)))

    def kept_as(self, column: str) -> str:
        """The name in `schema` of a given column's values."""
        return column

    @property
    @abstractmethod
    def reads(self) -> list[str]:
        """The given columns that the step needs, in order to do its work and give `gives`."""

    @property
    def programs(self) -> list[Program]:
        """The step's compiled expressions."""
        return []

    def durations(self, given: frozenset[str]) -> frozenset[str]:
        """The columns of `schema` that are known to be durations, if these given ones are."""
        for program in self.programs:
            given = given.difference(program.features).union(program.durations)
        return given.intersection(self.schema)


class RowStep(Step):
    """A step that works on one batch at a time."""

    @abstractmethod
    def apply(self, rows: Rows, dropped: Counter[str]) -> Iterable[Rows]:
        """The resulting rows, which hold at least `gives`. `dropped` gains counts by rule.

        A `RowError` is raised by the call itself, before any row is given.
        """


class SortingStep(RowStep):
    """A step that brings equal keys together, through the exchange. `apply` prepares the rows."""

    def using(self, names: Iterable[str]) -> Self:
        # Without any column, the result would not tell its number of rows.
        return super().using(list(names) or list(self.schema)[:1])

    @abstractmethod
    def no_facts(self) -> Any:
        """The facts about no rows. Facts add up with `+`."""

    @abstractmethod
    def blocks(self, batches: Iterable[Rows], facts: Any) -> Iterator[Block]:
        """A task's prepared rows as blocks to be sorted. They are also noted in `facts`."""

    @abstractmethod
    def settle(self, facts: Any, name_record: NameRecord) -> Any:
        """What each range of keys must know of the whole table."""

    @abstractmethod
    def rows(
        self, settled: Any, blocks: Iterable[Block], name_record: NameRecord
    ) -> Iterator[dict[str, Column]]:
        """The columns of `gives` for one range of keys, in batches of bounded size.

        The rows are in the order of the blocks' keys, so that it does not depend on the ranges.
        """


@dataclass(frozen=True)
class StepCompiler:
    """Compiles the expressions of a spec's steps."""

    functions: str | None
    folder: str
    earlier: Callable[[Mapping[str, str]], Program | None]  # The stored program of these columns.
    durations: frozenset[str] = frozenset()  # The given columns that are known to be durations.

    def compile(
        self,
        schema: Schema,
        *,
        columns: Mapping[str, str] | None = None,
        filters: Sequence[str] = (),
        joined: Mapping[str, JoinedColumn] | None = None,
    ) -> Program:
        """A program whose features are the columns. Errors are placed in `columns` or `filter`."""
        return compile_step(
            visible(schema),
            columns=columns,
            filters=filters,
            functions=self.functions,
            read_lines=partial(read_lines, self.folder),
            folder=self.folder,
            durations=self.durations,
            joined=joined,
            earlier=self.earlier(columns) if columns else None,
        )


def made_by(program: Program) -> Schema:
    """The types of a program's features."""
    rows, _ = program.apply(program.no_rows(), {})
    return {name: column.type for name, column in rows.columns.items()}


def only(program: Program, names: Collection[str]) -> Program:
    """The program with only those of its features that are named."""
    features = {name: at for name, at in program.features.items() if name in names}
    return replace(program, features=features)
