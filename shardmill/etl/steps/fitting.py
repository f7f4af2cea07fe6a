"""A phase: the pass that summarises rows for some analyzers, and the end that joins the results."""

from collections.abc import Iterable, Iterator
from typing import Any

from shardmill.etl.counts import RowCounts
from shardmill.etl.job import Job
from shardmill.etl.progress import Advance
from shardmill.etl.steps.deduplicating import with_repeats
from shardmill.etl.steps.reading import naming_rows_of, read_task
from shardmill.etl.tasks import ReadTask
from shardmill.transforms.analyzers.summaries import Summary, finish, keyed_summaries
from shardmill.transforms.expressions.table import Table


def summarise(job: Job, phase: int, task: ReadTask, advance: Advance) -> Iterator[Summary]:
    program, positions = job.plan.program, job.plan.phases[phase]
    known = job.statistics.before(phase)

    def summaries() -> Iterator[dict[int, Table]]:
        if task.number == 0:  # Every analyzer gets a table, even if no row reaches it.
            yield program.summarise(program.no_rows(), positions, known)
        batches = read_task(job, task, program.fit_columns(positions), RowCounts(), advance)
        for rows, tables in with_repeats(job, task, batches, known):
            yield program.summarise(rows, positions, tables)

    with naming_rows_of(job, task):
        analyzers = program.analyzers_at(positions)
        yield from keyed_summaries(analyzers, summaries(), job.exchange.buckets)


def save_statistics(job: Job, phase: int, buckets: Iterable[Any]) -> None:
    analyzers = job.plan.program.analyzers_at(job.plan.phases[phase])
    job.statistics.save(phase, finish(analyzers, buckets))
