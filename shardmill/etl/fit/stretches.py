"""The pass that finds where overlapping windows change their split, across batches and tasks."""

from collections.abc import Iterable, Iterator

from shardmill.etl.counts import RowCounts
from shardmill.etl.job import Job
from shardmill.etl.progress import Advance
from shardmill.etl.read.batches import decode, naming_rows_of
from shardmill.etl.tasks import ReadTask
from shardmill.transforms.window_overlaps import Stretches


def find_stretches(job: Job, task: ReadTask, advance: Advance) -> Iterator[Stretches]:
    windows = job.plan.windows
    assert windows
    names = [*job.plan.program.selection_columns, *windows.columns]
    with naming_rows_of(job, task):
        yield windows.stretches(decode(job, task, names, RowCounts(), advance))


def save_stretches(job: Job, parts: Iterable[Stretches]) -> None:
    assert job.plan.windows
    job.scratch.save("stretches", job.plan.windows.settle(parts))
