"""The pass that runs the joins of one left table, before any pass that needs their columns.

Small tables are read and saved for each worker to load. The rows of large ones meet the source's
in the exchange, and the columns that the source's rows gain return to their tasks.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial

from shardmill.core.blocks import Block
from shardmill.core.rows import RowError, Rows
from shardmill.etl.counts import RowCounts
from shardmill.etl.exchange.exchange import Delivery, KeyRange, Sent, even_key_ranges
from shardmill.etl.findings import TaskIds, task_ranges
from shardmill.etl.job import Job
from shardmill.etl.join import sorted_join
from shardmill.etl.join.tables import Join, Joining, in_table, left_side_of, reading_table
from shardmill.etl.progress import Advance
from shardmill.etl.read.bad_rows import (
    Quarantine,
    check_share,
    count_losses,
    record_of,
    reject_batch,
)
from shardmill.etl.read.batches import name_joined_record, read_chunks, to_rows
from shardmill.etl.read.cutting import read_tasks
from shardmill.etl.tasks import ReadTask
from shardmill.io.formats.bad_records import BadRecord, Reject, fail, ignore
from shardmill.io.formats.format import Input
from shardmill.spec.join import place_text
from shardmill.transforms.matching.keys import LEFT, filter_right, left_block, right_block
from shardmill.transforms.matching.table import LoadedTable

_Filtered = tuple[Rows, dict[Join, Rows]]  # A batch, and the rows that pass each join's filter.


@dataclass(frozen=True)
class JoinTask:
    """All tasks of a table to load, or one of a table to sort."""

    number: int
    reads: list[ReadTask]
    joins: list[str]  # The joins that get their right rows from it.
    sends_left: bool = False

    @property
    def size(self) -> int:
        return sum(task.size for task in self.reads)


@dataclass
class _Facts:
    """What one task reports beside the rows that it sends."""

    table: str | None  # The name of the right table, or None if only left rows are read.
    counts: RowCounts = field(default_factory=RowCounts)
    left_ids: TaskIds | None = None
    lane_bytes: Counter[str] = field(default_factory=Counter)


def join_tasks(job: Job, *, joining: int) -> list[JoinTask]:
    planned = job.plan.joinings[joining]
    work: list[tuple[list[ReadTask], list[str], bool]] = []
    self_joins: list[str] = []
    for table in dict.fromkeys(join.table for join in planned.joins):
        reads = read_tasks(job, table.made.result)
        names = [join.name for join in planned.joins if join.table is table]
        if table.is_loaded:
            work.append((reads, names, False))
        elif table.is_source:
            self_joins = names
        else:
            work += [([task], names, False) for task in reads]
    if planned.lanes:
        work += [([task], self_joins, True) for task in read_tasks(job, planned.left.result)]
    return [JoinTask(number, *fields) for number, fields in enumerate(work)]


def load_or_send(
    job: Job, task: JoinTask, advance: Advance, *, joining: int
) -> Iterator[tuple[int, Sent]]:
    """Read a task's rows, and either save them as a sorted table or send them to the exchange."""
    planned = job.plan.joinings[joining]
    joins = [join for join in planned.joins if join.name in task.joins]
    right = joins[0].table if joins else None
    table = right.made if right else planned.left
    facts = _Facts(right.name if right else None)
    pieces = [piece for read in task.reads for piece in read.work.load()]
    inputs = [piece.input for piece in pieces]
    with ExitStack() as stack:
        stack.enter_context(reading_table(table.place))
        names = [name for join in joins for name in join.right_columns]
        set_aside: Reject = fail
        if job.plan.spec.on_error == "quarantine" and right:
            number = job.plan.quarantine_number(right.name, task.reads[0].number)
            quarantine = Quarantine(job.destination, number, facts.counts, right.name)
            set_aside = partial(_set_aside, stack.enter_context(quarantine), joins[0])
        reject = set_aside
        if job.plan.spec.on_error == "quarantine" and (not right or right.is_source):
            # The left table's own passes report the records that cannot be read.
            names, reject = list(planned.left_columns), ignore
        if task.sends_left:
            names += [name for join in planned.joins for name in join.left_columns]
        read = partial(read_chunks, reject=reject, advance=advance)
        batches: Iterable[Rows] = map(to_rows, read(table.source, pieces, dict.fromkeys(names)))
        if task.sends_left:
            facts.left_ids = TaskIds(task.reads[0].number)
            batches = facts.left_ids.noting(batches)

        def filtered() -> Iterator[_Filtered]:
            for rows in batches:
                kept, sound = filter_table(joins, rows, inputs, set_aside)
                facts.counts.read += sound
                advance(rows=len(rows))
                yield rows, kept

        spills = []
        if right and right.is_loaded:
            _load(job, joins, filtered())
        else:
            spills = job.exchange.send(_blocks(planned, filtered(), task.sends_left, facts))
    yield task.number, Sent(spills, [facts])


def filter_table(
    joins: list[Join], rows: Rows, inputs: list[Input], reject: Reject
) -> tuple[dict[Join, Rows], int]:
    """Each join's rows of a batch of their table, and the number of rows on which no filter failed.

    A row on which one fails is a bad record of the table, and no join gets it.
    """
    while True:
        try:
            return {join: filter_right(join, rows) for join in joins}, len(rows)
        except RowError as error:
            name_record = partial(record_of, joins[0].table.source, inputs)
            rows = reject_batch(rows, error, name_record, reject)


def finish_loading(job: Job, sent: Iterable[tuple[int, Sent]], *, joining: int) -> None:
    """End a pass that has only loaded tables."""
    _settle(job, job.plan.joinings[joining], [facts for _, part in sent for facts in part.facts])


def key_ranges(job: Job, facts: list[_Facts], *, joining: int) -> list[KeyRange[tuple[str, int]]]:
    planned = job.plan.joinings[joining]
    _settle(job, planned, facts)
    job.scratch.save(f"joined-tasks-{joining}", [task.left_ids for task in facts if task.left_ids])
    sizes = sum((task.lane_bytes for task in facts), Counter[str]())
    return [
        KeyRange(lane, keys.first_key, keys.last_key, (lane, keys.purpose))
        for lane in planned.lanes
        for keys in even_key_ranges(job.exchange, lane, sizes[lane])
    ]


def match_range(
    job: Job, delivery: Delivery[tuple[str, int]], advance: Advance, *, joining: int
) -> Iterator[tuple[int, Sent]]:
    (lane, number), blocks = delivery.open()
    planned, name_record = job.plan.joinings[joining], partial(name_joined_record, job)
    joins, schema = planned.lanes[lane], planned.left.columns

    def results() -> Iterator[tuple[str, Block]]:
        for block in sorted_join.join_range(joins, schema, name_record, blocks):
            advance()
            yield lane, block

    yield number, Sent(job.exchange.send(results()), 0)


def result_ranges(job: Job, _: int, *, joining: int) -> list[KeyRange[str]]:
    tasks = job.scratch.load(f"joined-tasks-{joining}")
    return [keys for lane in job.plan.joinings[joining].lanes for keys in task_ranges(lane, tasks)]


def _set_aside(quarantine: Quarantine, join: Join, record: BadRecord) -> None:
    quarantine.add(replace(record, detail=in_table(record.detail, place_text(join.at))))


def _load(job: Job, joins: list[Join], batches: Iterable[_Filtered]) -> None:
    """Sort a small table for each of its joins, and save it for the workers."""
    blocks: dict[Join, list[Block]] = {join: [] for join in joins}
    for _, kept in batches:
        for join, rows in kept.items():
            blocks[join].append(right_block(join, rows))
    for join in joins:
        job.scratch.save(f"loaded-{join.key}", LoadedTable.of(join, blocks.pop(join)))


def _blocks(
    joining: Joining, batches: Iterable[_Filtered], sends_left: bool, facts: _Facts
) -> Iterator[tuple[str, Block]]:
    """The batches as blocks for the exchange, each with its lane."""
    for rows, kept in batches:
        for lane, joins in joining.lanes.items():
            blocks = [
                right_block(join, kept[join], side)
                for side, join in enumerate(joins)
                if join in kept
            ]
            if sends_left and left_side_of(joins) == LEFT:
                blocks.append(left_block(joins, rows)[0])
            for block in blocks:
                facts.lane_bytes[lane] += block.footprint
                yield lane, block


def _settle(job: Job, joining: Joining, facts: list[_Facts]) -> None:
    """Save what was read and rejected of each right table, under its first join."""
    for join in joining.joins:
        if (table := join.table).name != join.key:
            continue
        counts = sum((task.counts for task in facts if task.table == table.name), RowCounts())
        if counts.losses:  # A self join has none, nor a list of inputs of its own.
            count_losses(counts, job.inputs(table.name))
        check_share(counts, job.plan.spec.max_bad_share, place_text(join.at))
        whole = counts if table.is_source else job.with_steps(table.made, counts)
        job.scratch.save(f"table-counts-{table.name}", whole)
