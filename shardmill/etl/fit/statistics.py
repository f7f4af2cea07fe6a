"""A phase: the pass that summarises rows for some analyzers, and the merging of its results.

A summary is an element, which `CombinePerKey` adds to the others of its analyzer, for as long as it
is small. A large one goes into the exchange, where the rows of each key meet. So no worker holds
more than a bounded part of it, and only what `min_count` and `top_k` leave is gathered. Each large
table is then finished by a task of its own, and the small ones by one more.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from shardmill.core.allocators import make_room
from shardmill.core.schema import Schema
from shardmill.etl.counts import RowCounts
from shardmill.etl.exchange.exchange import Delivery, Exchange, KeyRange, Sent
from shardmill.etl.exchange.spills import Spill
from shardmill.etl.fit.duplicates import with_repeats
from shardmill.etl.fit.summary_blocks import bin_ranges, complete_summaries, to_block
from shardmill.etl.job import Job
from shardmill.etl.progress import Advance
from shardmill.etl.read.batches import naming_rows_of, read_task
from shardmill.etl.tasks import ReadTask
from shardmill.io.storage.scratch import Shelved
from shardmill.transforms.analyzers.tally import TokenTally
from shardmill.transforms.expressions.analyzer import Accumulator
from shardmill.transforms.expressions.table import Table

_HELD_BYTES = 8 << 20  # A larger summary is sent, as is one that is larger than a task's input.
_ELEMENT_BYTES = 1 << 20  # The limit for a summary or table in an element, which Beam copies often.
_PART_BYTES = 4 << 20  # About how much of a large table is read from scratch at a time.
_RANGE_FACTOR = 8  # Ranges are larger than usual, so that `top_k` has something to cut in each.

FinishedTables = dict[int, Table]  # By analyzer, the statistics of some of its keys.


@dataclass
class Subtotal:
    """An analyzer's summary of some rows: the part that is held, and the part that was sent."""

    position: int
    held: Accumulator
    exchange: Exchange | None = None  # Without an exchange, everything is held.
    limit: int = _HELD_BYTES
    spills: list[Spill] = field(default_factory=list)
    sent_bytes: int = 0

    def add(self, summary: Table) -> None:
        self.held.add(summary)
        if self.exchange and self.held.summaries[0].nbytes > self.limit:
            self.send()

    def copy(self) -> "Subtotal":
        held = replace(self.held, summaries=list(self.held.summaries))
        return replace(self, held=held, spills=list(self.spills))

    def __add__(self, other: "Subtotal") -> "Subtotal":
        total = self.copy()
        total.spills += other.spills
        total.sent_bytes += other.sent_bytes
        for summary in other.held.summaries:
            total.add(summary)
        return total

    def send(self) -> None:
        """Move the held summary into spills.

        A runner may repeat the combiner that calls this. Each call writes files under new names,
        which only the subtotal that it returns refers to, so no summary counts twice.
        """
        assert self.exchange
        summary = self.held.total()
        block = to_block(summary)
        self.spills += self.exchange.send([(str(self.position), block)])
        self.sent_bytes += block.footprint
        self.held.summaries = [summary.take(np.zeros(0, np.int64))]


@dataclass(frozen=True)
class _Pending:
    """An analyzer whose summary is in the exchange."""

    position: int
    schema: Schema
    size: int


_Part = FinishedTables | _Pending


@dataclass(frozen=True)
class Concluded:
    """Statistics in scratch: those of some keys of one large table, or all the small tables."""

    position: int | None  # Of the large table's analyzer.
    tables: Shelved[FinishedTables]


def summarise(
    job: Job, task: ReadTask, advance: Advance, *, phase: int
) -> Iterator[tuple[int, Subtotal]]:
    program, positions = job.plan.program, job.plan.phases[phase]
    known, analyzers = job.statistics.before(phase), program.analyzers_at(positions)
    limit = min(_HELD_BYTES, job.task_sizes.largest)
    subtotals = {
        position: Subtotal(position, Accumulator(analyzer), job.exchange, limit)
        for position, analyzer in analyzers.items()
    }

    def summaries() -> Iterator[tuple[int, Table]]:
        if task.number == 0:  # Every analyzer gets a table, even if no row reaches it.
            yield from program.summarise(program.no_rows(), positions, known).items()
        tally = TokenTally()
        batches = read_task(job, task, program.fit_columns(positions), RowCounts(), advance)
        for rows, tables in with_repeats(job, task, batches, known):
            yield from program.summarise(rows, positions, tables, tally).items()
            yield from tally.summaries()
        yield from tally.summaries(is_last=True)

    with naming_rows_of(job, task):
        for position, summary in summaries():
            subtotals[position].add(summary)
    for position, subtotal in subtotals.items():
        if subtotal.held.summaries:
            # On one machine the launcher alone merges the elements, while all workers wait.
            is_large = subtotal.held.total().nbytes > _ELEMENT_BYTES // job.task_sizes.workers
            if is_large or subtotal.spills:
                subtotal.send()
            yield position, subtotal


def conclude_or_send(position: int, total: Subtotal) -> tuple[int, Sent]:
    """Finish an analyzer whose statistics are small, or else send the part that is still held."""
    total = total.copy()  # Beam's elements must not change.
    summary = total.held.total()
    if not total.spills:
        statistics = total.held.analyzer.conclude(summary)
        if statistics.nbytes <= _ELEMENT_BYTES:
            return position, Sent([], [{position: statistics}])
    if len(summary):
        total.send()
    schema = {name: column.type for name, column in summary.columns().items()}
    return position, Sent(total.spills, [_Pending(position, schema, total.sent_bytes)])


def key_ranges(job: Job, parts: list[_Part]) -> list[KeyRange[_Part]]:
    """Ranges of each pending analyzer's keys, and an empty one that carries the finished ones."""
    finished: FinishedTables = {}
    ranges: list[KeyRange[_Part]] = [KeyRange("", 0, 0, finished)]
    for part in parts:
        if isinstance(part, _Pending):
            size = part.size * min(job.task_sizes.workers, _RANGE_FACTOR) // _RANGE_FACTOR
            bounds = bin_ranges(job.exchange.range_count(size))
            ranges += [KeyRange(str(part.position), *keys, part) for keys in bounds]
        else:
            finished |= part
    return ranges


def conclude_range(job: Job, delivery: Delivery[_Part], advance: Advance) -> Iterator[Concluded]:
    part, blocks = delivery.open()
    if not isinstance(part, _Pending):
        yield Concluded(None, *job.scratch.shelve([part]))
        return
    analyzer, kept = job.plan.program.graph[part.position].analyzer, list[Table]()
    for summary in complete_summaries(analyzer, part.schema, blocks):
        advance()
        kept = analyzer.trim([*kept, analyzer.conclude(summary)])
    count = min(sum(table.nbytes for table in kept) // _PART_BYTES + 1, len(kept))
    joined = ({part.position: Table.concatenate(kept[first::count])} for first in range(count))
    for shelved in job.scratch.shelve(joined):
        yield Concluded(part.position, shelved)


def finishing_tasks(
    job: Job, concluded: Iterable[Concluded], *, phase: int
) -> list[list[Concluded]]:
    """The parts of each large table, and the small tables. The largest task comes first.

    The first list counts. So all tries of a task write the same bytes into the fitted state.
    """
    by_position = defaultdict(list)
    for part in concluded:
        by_position[part.position].append(part)
    tasks = sorted(by_position.values(), key=lambda parts: -sum(part.tables.size for part in parts))
    job.scratch.save(name := f"concluded-{phase}", tasks)
    return job.scratch.load(name)


def finish_tables(job: Job, parts: list[Concluded], advance: Advance) -> Iterator[str]:
    """Gather, sort, save and index a task's tables. The result is their name in scratch."""
    name = job.statistics.save(_arranged(job, parts))
    advance()
    job.statistics.index(name)  # By now the tables have left the memory.
    yield name


def end_phase(job: Job, names: Iterable[str], *, phase: int) -> None:
    job.statistics.end_phase(phase, names)


def _arranged(job: Job, parts: list[Concluded]) -> FinishedTables:
    graph, position = job.plan.program.graph, parts[0].position
    if position is None:
        small = parts[0].tables.load()
        return {at: graph[at].analyzer.arrange(small.pop(at)) for at in list(small)}

    def read_parts() -> Iterator[Table]:
        return (part.tables.load()[position] for part in parts)

    make_room(sum(part.tables.size for part in parts))
    return {position: graph[position].analyzer.arrange_parts(read_parts)}
