"""`deduplicate`, in memory that does not grow with the rows.

Digests of the rows go through the exchange, so that equal ones meet. The ids of the rows to drop go
through it again, to end in one file for each task, which later passes read beside its rows.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from shardmill.core.rows import Rows
from shardmill.etl.counts import RowCounts
from shardmill.etl.job import Job
from shardmill.etl.progress import Advance
from shardmill.etl.steps.reading import naming_rows_of, read_task
from shardmill.etl.steps.sending import Sent
from shardmill.etl.tasks import ReadTask
from shardmill.io.exchange.blocks import Block
from shardmill.io.exchange.exchange import Delivery, KeyRange, even_ranges
from shardmill.io.storage import files
from shardmill.transforms.expressions.graph import Tables
from shardmill.transforms.expressions.table import Table

_LANE = "rows"
_DIGEST_BYTES = 48  # Of a row in the exchange.
_READ_BYTES = 1 << 20


@dataclass(frozen=True)
class TaskIds:
    """The rows of one task. Their ids rise, from task to task too."""

    task: int
    rows: int
    first: int
    last: int


def send_digests(job: Job, task: ReadTask, advance: Advance) -> Iterator[tuple[int, Sent]]:
    program, phase = job.plan.program, job.plan.phases[0]
    count = first = last = 0

    def blocks() -> Iterator[tuple[str, Block]]:
        nonlocal count, first, last
        batches = read_task(job, task, program.fit_columns(phase), RowCounts(), advance)
        for rows in filter(len, batches):
            first, last = first if count else int(rows.ids[0]), int(rows.ids[-1])
            count += len(rows)
            (summary,) = program.summarise(rows, phase, {}).values()
            yield _LANE, Block.of_words(summary.values["key"], summary.values["entry"])

    with naming_rows_of(job, task):
        spills = job.exchange.send(blocks())
    yield task.number, Sent(spills, [TaskIds(task.number, count, first, last)])


def digest_ranges(job: Job, tasks: list[TaskIds]) -> list[KeyRange[int]]:
    job.scratch.save("task-ids", tasks)
    count = job.exchange.range_count(_DIGEST_BYTES * sum(one.rows for one in tasks))
    return [KeyRange(_LANE, *keys, number) for number, keys in enumerate(even_ranges(count))]


def send_repeats(job: Job, delivery: Delivery[int], advance: Advance) -> Iterator[tuple[int, Sent]]:
    program = job.plan.program
    (analyzer,) = program.analyzers_at(job.plan.phases[0]).values()
    number, blocks = delivery.open()

    def repeats() -> Iterator[tuple[str, Block]]:
        for block in blocks:
            advance()
            ids = analyzer.conclude(Table([], {"entry": block.words()})).values["id"]
            yield _LANE, Block.of_words(ids, np.empty((len(ids), 0), np.uint64))

    yield number, Sent(job.exchange.send(repeats()), 0)


def task_ranges(job: Job, _: int) -> list[KeyRange[int]]:
    return [KeyRange(_LANE, one.first, one.last, one.task) for one in job.scratch.load("task-ids")]


def save_repeats(job: Job, delivery: Delivery[int], advance: Advance) -> Iterator[None]:
    task, blocks = delivery.open()
    with files.create(_repeats_path(job, task)) as stream:
        for block in blocks:
            stream.write(np.sort(block.keys).tobytes())
    yield None


def finish(job: Job, _: Iterable[None]) -> None:
    """End the phase. It leaves no table that all tasks share."""
    job.statistics.save(0, {job.plan.phases[0][0]: Table([], {"id": np.zeros(0, np.uint64)})})


def with_repeats(
    job: Job, task: ReadTask, batches: Iterable[Rows], tables: Tables
) -> Iterator[tuple[Rows, Tables]]:
    """Each batch of a task with the tables for it, which name its duplicates if there are any."""
    if not job.plan.spec.deduplicate:
        yield from ((rows, tables) for rows in batches)
        return
    ids = np.zeros(0, np.uint64)
    with files.open_file(_repeats_path(job, task.number)) as stream:
        for rows in batches:
            last = rows.ids.max(initial=0)
            while not (len(ids) and ids[-1] >= last) and (more := stream.read(_READ_BYTES)):
                ids = np.concatenate([ids, np.frombuffer(more, np.uint64)])
            yield rows, {**tables, job.plan.phases[0][0]: Table([], {"id": ids})}
            ids = ids[ids.searchsorted(last, "right") :]


def _repeats_path(job: Job, task: int) -> str:
    return job.scratch.path(f"repeats-{task}")
