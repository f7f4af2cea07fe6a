"""`deduplicate`, in memory that does not grow with the rows.

Digests of the rows go through the exchange, so that equal ones meet. The ids of the rows to drop
return to their tasks.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from shardmill.core.rows import Rows
from shardmill.etl.counts import RowCounts
from shardmill.etl.job import Job
from shardmill.etl.progress import Advance
from shardmill.etl.steps.reading import naming_rows_of, read_task
from shardmill.etl.steps.returning import task_ranges, with_findings
from shardmill.etl.steps.sending import Sent, TaskIds, even_key_ranges
from shardmill.etl.tasks import ReadTask
from shardmill.io.exchange.blocks import Block
from shardmill.io.exchange.exchange import Delivery, KeyRange
from shardmill.transforms.expressions.graph import Tables
from shardmill.transforms.expressions.table import Table

_LANE = "repeats"
_DIGEST_BYTES = 48  # Of a row in the exchange.


def send_digests(job: Job, task: ReadTask, advance: Advance) -> Iterator[tuple[int, Sent]]:
    program, phase, ids = job.plan.program, job.plan.phases[0], TaskIds(task.number)
    batches = ids.noting(read_task(job, task, program.fit_columns(phase), RowCounts(), advance))
    summaries = (program.summarise(rows, phase, {})[phase[0]].values for rows in batches)
    blocks = ((_LANE, Block.of_words(one["key"], one["entry"])) for one in summaries)
    with naming_rows_of(job, task):
        yield task.number, Sent(job.exchange.send(blocks), [ids])


def digest_ranges(job: Job, tasks: list[TaskIds]) -> list[KeyRange[int]]:
    job.scratch.save("digested-tasks", tasks)
    return even_key_ranges(job.exchange, _LANE, _DIGEST_BYTES * sum(one.rows for one in tasks))


def send_repeats(job: Job, delivery: Delivery[int], advance: Advance) -> Iterator[tuple[int, Sent]]:
    (analyzer,) = job.plan.program.analyzers_at(job.plan.phases[0]).values()
    number, blocks = delivery.open()

    def repeats() -> Iterator[tuple[str, Block]]:
        for block in blocks:
            advance()
            ids = analyzer.conclude(Table([], {"entry": block.words()})).values["id"]
            yield _LANE, Block.of_words(ids, np.empty((len(ids), 0), np.uint64))

    yield number, Sent(job.exchange.send(repeats()), 0)


def repeat_ranges(job: Job, _: int) -> list[KeyRange[str]]:
    return task_ranges(_LANE, job.scratch.load("digested-tasks"))


def finish(job: Job, _: Iterable[None]) -> None:
    """End the phase. It leaves no table that all tasks share."""
    job.statistics.save(0, [{job.plan.phases[0][0]: Table([], {"id": np.zeros(0, np.uint64)})}])


def with_repeats(
    job: Job, task: ReadTask, batches: Iterable[Rows], tables: Tables
) -> Iterator[tuple[Rows, Tables]]:
    """Each batch of a task with the tables for it, which name its duplicates if there are any."""
    if not job.plan.spec.deduplicate:
        yield from ((rows, tables) for rows in batches)
        return
    for rows, _, positions in with_findings(job, _LANE, task.number, batches):
        yield rows, {**tables, job.plan.phases[0][0]: Table([], {"id": rows.ids[positions >= 0]})}
