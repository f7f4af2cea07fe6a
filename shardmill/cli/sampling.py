"""The steps and joins of `plan`, which run on samples of their tables."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np

from shardmill.core.blocks import Block
from shardmill.core.errors import DataError
from shardmill.core.rows import Rows
from shardmill.etl.counts import RowCounts
from shardmill.etl.join.stage import filter_table
from shardmill.etl.join.tables import Join, Joining, reading_table
from shardmill.etl.plan import Plan
from shardmill.etl.read.bad_rows import record_of
from shardmill.etl.read.batches import read_chunks, to_rows
from shardmill.etl.steps.planning import Stage
from shardmill.etl.steps.running import StepRunner, account_for, grouped_rows, in_step
from shardmill.etl.steps.staged import in_order, origins_of, write_staged
from shardmill.etl.steps.step import SortingStep
from shardmill.etl.steps.table import SOURCE, SteppedTable
from shardmill.io.formats.bad_records import Reject, fail, ignore
from shardmill.io.formats.format import Input, Piece
from shardmill.io.storage.scratch import Scratch
from shardmill.report.sample import SourceSample
from shardmill.report.text import percent, size, table
from shardmill.transforms.matching.gathering import NameRecord, join_in_memory
from shardmill.transforms.matching.keys import left_block, right_block
from shardmill.transforms.matching.rules import MATCHED
from shardmill.transforms.matching.table import LoadedTable

SOURCE_BYTES = 32 << 20
_TABLE_BYTES = 256 << 20  # How much of a large table is searched for the sample's keys.


class SampledTables:
    """A sample of each of a plan's tables, on which its steps have been run."""

    def __init__(self, plan: Plan, inputs: list[Input], scratch: Scratch) -> None:
        self._plan, self._scratch = plan, scratch
        self._inputs = {SOURCE: inputs, **plan.join_inputs}  # By `SteppedTable.result`.
        self._partial: set[str] = set()  # The tables that are made of only some of the rows.
        self._counts: dict[str, RowCounts] = {}
        self._sorted: dict[Join, LoadedTable] = {}
        self._rows, self._matched = Counter[Join](), Counter[Join]()
        self._ignore: Reject = fail if plan.spec.on_error == "fail" else ignore
        for stage in plan.stages:
            with reading_table(stage.given.place):
                self._run(stage)

    def sample(self, of: SteppedTable, *, is_right: bool = False) -> SourceSample:
        budget = _TABLE_BYTES if is_right or of.name != SOURCE else SOURCE_BYTES
        is_whole = of.result not in self._partial
        return SourceSample(of.source, self._inputs[of.result], budget, is_whole)

    def with_steps(self, of: SteppedTable, counts: RowCounts) -> RowCounts:
        """The counts of a pass over a table, within the accounting that begins at its files."""
        return self._counts[of.result].then(counts) if of.steps else counts

    @property
    def step_counts(self) -> Counter[tuple[str, str]]:
        tables = (self.with_steps(planned, RowCounts()) for planned in self._plan.tables)
        return sum((counts.steps for counts in tables), Counter())

    def add_joins(self, joining: Joining, batches: Iterator[Rows]) -> Iterator[Rows]:
        for join in joining.joins:
            if join not in self._sorted:
                self._sorted[join] = self._load(join, joining.left)
            name_record = self._naming(join.table.made)
            batches = join_in_memory(join, self._sorted[join], name_record, batches)
        for rows in batches:
            for join in joining.joins:
                self._rows[join] += len(rows)
                self._matched[join] += int(rows.columns[MATCHED + join.name].values.sum())
            yield rows

    def joins_table(self) -> str:
        """Each join's strategy, and its match rate among the rows that were joined."""
        lines = []
        for join in self._plan.all_joins:
            strategy = "loaded by each worker" if join.table.is_loaded else "sorted with the source"
            rate = percent(self._matched[join], self._rows[join])
            rate = f"at least {rate}" if f"right of {join.key}" in self._partial else rate
            lines.append((join.key, size(join.table.size), strategy, f"{rate} matched"))
        return table(lines, "<><>")

    def unmatched(self) -> list[str]:
        return [join.key for join, rows in self._rows.items() if rows and not self._matched[join]]

    def _run(self, stage: Stage) -> None:
        given, counts = stage.given, RowCounts()
        sample = self.sample(given)
        reject = fail if self._plan.spec.on_error == "fail" else counts.reject
        runner = StepRunner(counts, self.add_joins, self._naming(given), reject)
        batches = runner.run(stage, _batches(sample, stage.reads, reject))
        if stage.sorting:
            batches = _grouped(stage.sorting, batches, sample, self._naming(given), counts)
        origins = origins_of(sample.inputs)
        written = write_staged(self._scratch, batches, origins, renumbers=stage.renumbers)
        result = stage.made.result
        self._inputs[result] = in_order(written, renumbers=stage.renumbers)
        self._counts[result] = self.with_steps(given, account_for(stage, counts))
        rights = {f"right of {join.key}" for step in stage.join_steps for join in step.joins}
        if not sample.is_whole or rights & self._partial:
            self._partial.add(result)

    def _load(self, join: Join, left: SteppedTable) -> LoadedTable:
        """The right rows that have a key of the left sample, or all if that is not staged."""
        right, keys, needed = self.sample(join.table.made, is_right=True), None, []
        if left.result in self._inputs:
            batches = _batches(self.sample(left), join.left_columns, self._ignore)
            blocks = (left_block([join], rows)[0] for rows in batches)
            keys = np.concatenate([np.zeros(0, np.uint64), *(block.keys for block in blocks)])
        with reading_table(join.table.made.place):
            for rows in _batches(right, join.right_columns, self._ignore):
                kept, _ = filter_table([join], rows, right.inputs, self._ignore)
                block = right_block(join, kept[join])
                if keys is not None:
                    block = block.take(np.flatnonzero(np.isin(block.keys, keys)))
                needed.append(block)
        if not right.is_whole:
            self._partial.add(f"right of {join.key}")
        return LoadedTable.of(join, needed)

    def _naming(self, of: SteppedTable) -> NameRecord:
        return partial(record_of, of.source, self._inputs[of.result])


def _batches(sample: SourceSample, names: list[str], reject: Reject) -> Iterator[Rows]:
    def read(piece: Piece) -> Iterator[Rows]:
        groups = read_chunks(sample.source, [piece], names, reject=reject, is_preview=True)
        return map(to_rows, groups)

    return sample.batches(read)


def _grouped(
    group: SortingStep,
    batches: Iterable[Rows],
    sample: SourceSample,
    name_record: NameRecord,
    counts: RowCounts,
) -> Iterator[Rows]:
    facts = group.no_facts()
    # A sample takes its files in a scattered order, and each is sent as a task of its own would be.
    blocks = [block for rows in batches for block in group.blocks([rows], facts)]
    try:
        settled = group.settle(facts, name_record)
        made = group.rows(settled, [Block.sorted(blocks)] if blocks else [], name_record)
        for rows in grouped_rows(group, made):
            counts.steps[group.name, "out"] += len(rows)
            yield rows
    except DataError as error:
        doubt = "" if sample.is_whole else " (this is a sample, and the run may find otherwise)"
        raise in_step(group, DataError(f"{error}{doubt}")) from None
