"""A stage's steps on a stream of batches. A job and the sample of `plan` both run them here."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from shardmill.core.columns import Column
from shardmill.core.errors import ShardmillError
from shardmill.core.rows import RowError, Rows
from shardmill.core.schema import FLOATS
from shardmill.etl.counts import RowCounts
from shardmill.etl.join.tables import Joining
from shardmill.etl.read.bad_rows import reject_batch
from shardmill.etl.read.batches import in_slices
from shardmill.etl.steps.join_step import JoinStep
from shardmill.etl.steps.planning import Stage
from shardmill.etl.steps.row_steps import ColumnsStep
from shardmill.etl.steps.step import PARENT, RowStep, SortingStep, Step
from shardmill.io.formats.bad_records import Reject
from shardmill.transforms.matching.gathering import NameRecord
from shardmill.transforms.matching.rules import MATCHED
from shardmill.transforms.program import Program

AddJoins = Callable[[Joining, Iterator[Rows]], Iterator[Rows]]


@dataclass(frozen=True)
class StepRunner:
    """Runs steps on the rows of one task, and accounts for them."""

    counts: RowCounts
    add_joins: AddJoins
    name_record: NameRecord  # For the ids of the rows that the stage reads.
    reject: Reject

    def run(self, stage: Stage, batches: Iterable[Rows]) -> Iterator[Rows]:
        """The stage's result, or if it ends in a `group`, the rows that are to be sorted."""
        made = self._reading(batches)
        for step in stage.steps:
            assert isinstance(step, RowStep)
            made = self._through(step, made)
        return made

    def _reading(self, batches: Iterable[Rows]) -> Iterator[Rows]:
        for rows in batches:
            self.counts.read += len(rows)
            yield rows

    def _through(self, step: RowStep, batches: Iterator[Rows]) -> Iterator[Rows]:
        tally = self.counts.steps
        if isinstance(step, JoinStep):
            batches = self._matching(step, batches)
        for program in step.programs:
            batches = _in_slices(program, batches)
        for rows in filter(len, batches):
            tally[step.name, "in"] += len(rows)
            if isinstance(step, ColumnsStep):
                self._note_nans(step.program, rows)
            for made in filter(len, self._apply(step, rows)):
                if isinstance(step, SortingStep):
                    yield made
                else:
                    tally[step.name, "out"] += len(made)
                    yield made.select(step.gives)

    def _note_nans(self, program: Program, rows: Rows) -> None:
        """Record which of a step's inputs hold a NaN, which serving must then take for a value."""
        for name in rows.columns.keys() & program.apply_columns:
            column = rows.columns[name]
            if column.dtype in FLOATS and not column.type.shape:
                is_present = True if column.valid is None else column.valid
                if np.isnan(column.values).any(where=is_present):
                    self.counts.nan_inputs.add(name)

    def _matching(self, step: JoinStep, batches: Iterator[Rows]) -> Iterator[Rows]:
        for rows in self.add_joins(step.joining, batches):
            for join in step.joins:
                matched = rows.columns[MATCHED + join.name].values
                self.counts.steps[join.key, "matched"] += int(matched.sum())
            yield rows

    def _apply(self, step: RowStep, rows: Rows) -> Iterable[Rows]:
        """The step's result, without the rows on which it fails."""
        if PARENT not in step.given or isinstance(step, SortingStep):
            return self._without_bad_rows(step, rows, self.name_record)
        # The parts of a row may still share its id, and one that fails must not take the others.
        ids, numbered = rows.ids, replace(rows, ids=np.arange(len(rows), dtype=np.uint64))
        made = self._without_bad_rows(step, numbered, lambda row: self.name_record(int(ids[row])))
        return (replace(part, ids=ids[part.ids]) for part in made)

    def _without_bad_rows(
        self, step: RowStep, rows: Rows, name_record: NameRecord
    ) -> Iterable[Rows]:
        while True:
            try:
                made = step.apply(rows, dropped := Counter[str]())
            except RowError as error:
                error.detail = f"in {step.name}: {error.detail}"
                sound = reject_batch(rows, error, name_record, self.reject)
                self.counts.steps[step.name, "rejected"] += len(rows) - len(sound)
                self.counts.read -= len(rows) - len(sound)  # Rejecting has counted them again.
                rows = sound
            except ShardmillError as error:
                raise in_step(step, error) from error.__cause__
            else:
                self.counts.filtered.update(dropped)
                return made


def account_for(stage: Stage, counts: RowCounts) -> RowCounts:
    """A stage's counts, with the rows that its `explode` has added or its `group` has merged."""
    if stage.renumbers:
        lost = counts.filtered.total() + counts.rejected.total()
        counts.added = counts.steps[stage.steps[-1].name, "out"] + lost - counts.read
    return counts


def grouped_rows(step: SortingStep, batches: Iterable[dict[str, Column]]) -> Iterator[Rows]:
    """The result of a `group` as rows, which get their ids when they are staged."""
    for columns in batches:
        count = len(next(iter(columns.values())))
        rows = Rows(columns, np.zeros(count, np.uint64), np.zeros(count, np.int64))
        yield rows.select(step.gives)


def in_step(step: Step, error: ShardmillError) -> ShardmillError:
    """The error, with the step's name in front."""
    error.args = (f"{step.name}: {error}",)
    return error


def _in_slices(program: Program, batches: Iterator[Rows]) -> Iterator[Rows]:
    return (part for rows in batches for part in in_slices(program, rows))
