"""`deduplicate`, in memory that does not grow with the rows.

Digests of the rows go through the exchange, so that equal ones meet. The ids of the rows to drop
return to their tasks.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from shardmill.core.blocks import Block
from shardmill.core.columns import Column
from shardmill.core.kernels.compiler import Flags, Words
from shardmill.core.rows import TRAIN, Rows
from shardmill.core.schema import FLOATS
from shardmill.etl.counts import RowCounts
from shardmill.etl.exchange.exchange import Delivery, KeyRange, Sent, even_key_ranges
from shardmill.etl.findings import TaskIds, task_ranges, with_findings
from shardmill.etl.job import Job
from shardmill.etl.plan import Plan
from shardmill.etl.progress import Advance
from shardmill.etl.read.batches import naming_rows_of, read_task
from shardmill.etl.tasks import ReadTask
from shardmill.transforms.analyzers.duplicates import ranked
from shardmill.transforms.expressions.alignment import is_present
from shardmill.transforms.expressions.backend import Backend
from shardmill.transforms.expressions.graph import Tables
from shardmill.transforms.expressions.table import Table

_LANE = "repeats"
_DIGEST_BYTES = 48  # The size of a row's digest in the exchange.
_RANKS = {"test": 0, TRAIN: 2}  # Other splits lie between.


def digest_rows(plan: Plan, rows: Rows) -> Table:
    """A batch's summary for the analyzer of duplicates, which is the first phase."""
    node = plan.program.graph[plan.phases[0][0]]
    xp, keys = plan.program.evaluate(rows, list(node.inputs[1:]), {})
    columns = [Column("uint64", rows.ids if plan.spec.split else _held_out_first(rows)), *keys]
    if plan.spec.deduplicate is not True:  # A row without a key is no duplicate.
        has_key = np.logical_and.reduce([_has_value(xp, key) for key in keys])
        if not has_key.all():
            columns = [column.take(np.flatnonzero(has_key)) for column in columns]
    return node.analyzer.summarise(columns)


def _held_out_first(rows: Rows) -> Words:
    """The ids of rows that came in splits, so that train loses its copy and test never does."""
    ranks = np.array([_RANKS.get(name, 1) for name in rows.split_names], np.uint64)
    return ranked(rows.ids, ranks[rows.splits])


def _has_value(xp: Backend, key: Column) -> Flags:
    present = is_present(xp, key)
    return (
        present & ~np.isnan(key.values) if key.dtype in FLOATS and not key.type.shape else present
    )


def send_digests(job: Job, task: ReadTask, advance: Advance) -> Iterator[tuple[int, Sent]]:
    program, phase, ids = job.plan.program, job.plan.phases[0], TaskIds(task.number)
    batches = ids.noting(read_task(job, task, program.fit_columns(phase), RowCounts(), advance))
    summaries = (digest_rows(job.plan, rows).values for rows in batches)
    blocks = ((_LANE, Block.of_words(summary["key"], summary["entry"])) for summary in summaries)
    with naming_rows_of(job, task):
        yield task.number, Sent(job.exchange.send(blocks), [ids])


def digest_ranges(job: Job, tasks: list[TaskIds]) -> list[KeyRange[int]]:
    job.scratch.save("digested-tasks", tasks)
    return even_key_ranges(job.exchange, _LANE, _DIGEST_BYTES * sum(task.rows for task in tasks))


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
    """End the phase with an empty table, since each task has its own list of duplicates."""
    empty = Table([], {"id": np.zeros(0, np.uint64)})
    job.statistics.end_phase(0, [job.statistics.save({job.plan.phases[0][0]: empty})])


def with_repeats(
    job: Job, task: ReadTask, batches: Iterable[Rows], tables: Tables
) -> Iterator[tuple[Rows, Tables]]:
    """Each batch of a task with the tables for it, which name its duplicates if there are any."""
    if not job.plan.spec.deduplicate:
        yield from ((rows, tables) for rows in batches)
        return
    for rows, _, positions in with_findings(job, _LANE, task.number, batches):
        yield rows, {**tables, job.plan.phases[0][0]: Table([], {"id": rows.ids[positions >= 0]})}
