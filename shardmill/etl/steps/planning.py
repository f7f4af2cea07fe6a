"""From a table's `steps` to planned steps, and from those to the stages that run them."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from shardmill.core.errors import SpecError
from shardmill.dataset.fitted import FittedStep
from shardmill.etl.fitted_steps import earlier_program
from shardmill.etl.join.planning import open_joins
from shardmill.etl.join.tables import Join
from shardmill.etl.steps.group import GroupStep
from shardmill.etl.steps.join_step import JoinStep
from shardmill.etl.steps.row_steps import ColumnsStep, ExplodeStep, FilterStep
from shardmill.etl.steps.step import SortingStep, Step, StepCompiler
from shardmill.etl.steps.table import SteppedTable
from shardmill.io.formats.format import Input
from shardmill.io.sources.source import Source
from shardmill.spec.join import JoinSpec, StepSpec, table_name
from shardmill.spec.variables import SpecKeys
from shardmill.spec.whole import Spec

_PLANNERS: dict[str, Callable[..., Step]] = {
    "filter": FilterStep.plan,
    "columns": ColumnsStep.plan,
    "explode": ExplodeStep.plan,
    "group": GroupStep.plan,
}


class TablePlanner:
    """Plans the tables of one spec, and lists their files."""

    def __init__(self, spec: Spec, stored: Sequence[FittedStep] = ()) -> None:
        earlier = partial(earlier_program, stored)
        self._spec, self._compiler = spec, StepCompiler(spec.functions, spec.folder, earlier)
        self.inputs: dict[str, list[Input]] = {}  # By the table's name.

    def table(self, at: SpecKeys, files: Source, inputs: list[Input]) -> SteppedTable:
        """The table at a place in the spec, whose files are open. It gives no column as yet."""
        self.inputs[table_name(at)] = inputs
        table = SteppedTable(at, files, sum(listed.size for listed in inputs))
        for number, spec in enumerate(self._spec.tables[at].steps):
            place = (*at, "steps", number)
            try:
                step = self._step(spec, place, table)
            except SpecError as error:
                is_placed = error.at[: len(place)] == place
                raise SpecError(str(error), error.at if is_placed else place + error.at) from None
            table = replace(table, steps=(*table.steps, step))
        return table

    def joins(self, specs: dict[str, JoinSpec], at: SpecKeys, left: SteppedTable) -> list[Join]:
        """The joins of a step, or with an empty `at` those of the spec."""
        return open_joins(self._spec, specs, at, left, self.inputs[left.name], self.table)

    def _step(self, spec: StepSpec, at: SpecKeys, table: SteppedTable) -> Step:
        compiler = replace(self._compiler, durations=table.durations)
        if spec.join:
            return JoinStep.plan(spec, at, table, self.joins(spec.join, at, table), compiler)
        return _PLANNERS[spec.kind](spec, at, table.columns, compiler)


def check_names_are_new(table: SteppedTable, used: Collection[str]) -> None:
    """Refuse a column of a `preprocessing_fn` that a caller could mistake for the raw one."""
    for step in reversed(table.steps):
        if step.kind in ("explode", "group"):
            return
        for name in (name for name in sorted(used) if step.kept_as(name) != name):
            raise SpecError(
                f"a preprocessing_fn is served without the steps, so a caller would send it the "
                f"raw {name}; give this column a new name, or compute it in the function",
                (*step.at, "columns", name),
            )


@dataclass(frozen=True, eq=False)
class Stage:
    """One pass, which runs some neighbouring steps and leaves their result as a staged table."""

    given: SteppedTable
    made: SteppedTable
    strict: bool  # Whether a column of the files that planning has not seen would be lost.

    @property
    def steps(self) -> tuple[Step, ...]:
        return self.made.steps[len(self.given.steps) :]

    @property
    def reads(self) -> list[str]:
        return list(dict.fromkeys(self.steps[0].reads))

    @property
    def sorting(self) -> SortingStep | None:
        """The `group` that ends the stage."""
        return last if isinstance(last := self.steps[-1], SortingStep) else None

    @property
    def renumbers(self) -> bool:
        return any(step.kind in ("explode", "group") for step in self.steps)

    @property
    def join_steps(self) -> list[JoinStep]:
        return [step for step in self.steps if isinstance(step, JoinStep)]


def with_joined_tables(table: SteppedTable, joins: list[Join]) -> Iterator[SteppedTable]:
    """A table and all that it needs or joins, each after those that its own steps join."""
    for step in table.steps:
        if isinstance(step, JoinStep):
            yield from _right_tables(step.joins)
    yield table
    yield from _right_tables(joins)


def _right_tables(joins: list[Join]) -> Iterator[SteppedTable]:
    for right in dict.fromkeys(join.table for join in joins if not join.table.is_source):
        yield from with_joined_tables(right.made, [])


def stages_of(table: SteppedTable, *, uses_whole_rows: bool = False) -> Iterator[Stage]:
    """A table's steps in as few stages as they allow."""
    first, strict = 0, uses_whole_rows and not table.has("group")
    for stop in range(1, len(table.steps) + 1):
        stage = Stage(table.before(first), table.before(stop), strict)
        if stop == len(table.steps) or not _can_follow(stage, table.steps[stop]):
            yield stage
            first = stop


def _can_follow(stage: Stage, step: Step) -> bool:
    if stage.sorting or (isinstance(step, JoinStep) and step.reads_left_first):
        return False
    # Exploded rows have no ids to be sorted by, until all tasks have counted theirs.
    return not (isinstance(step, SortingStep) and stage.renumbers)
