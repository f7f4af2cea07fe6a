"""A task's rows, filtered and split: from the source, or as an earlier pass kept them."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import partial

from shardmill.core.rows import Rows
from shardmill.etl.counts import RowCounts
from shardmill.etl.job import Job
from shardmill.etl.kept_rows import read_batches, write_batch
from shardmill.etl.progress import Advance
from shardmill.etl.steps.batch import select_rows
from shardmill.etl.steps.decoding import Select, naming_rows, read_pieces
from shardmill.etl.steps.joining import with_joins
from shardmill.etl.steps.quarantine import Quarantine
from shardmill.etl.tasks import ReadTask
from shardmill.io.formats.format import Input
from shardmill.io.storage import files


def read_task(
    job: Job, task: ReadTask, names: list[str], counts: RowCounts, advance: Advance
) -> Iterator[Rows]:
    """The named columns. What is read, filtered and rejected is added to `counts`."""
    if not (path := _kept_path(job, task)):
        batches = decode(job, task, names, counts, advance)
    elif os.path.exists(path):
        batches = _read_kept(job, task, path, counts, advance)
    else:
        batches = _decode_and_keep(job, task, path, counts, advance)
    for rows in batches:
        advance(rows=len(rows))
        yield rows.select(names)


def decode(
    job: Job,
    task: ReadTask,
    names: list[str],
    counts: RowCounts,
    advance: Advance,
    select: Select | None = None,
) -> Iterator[Rows]:
    """The rows from the source, joined, and by default filtered and split."""
    plan = job.plan
    read = partial(
        read_pieces,
        plan,
        task.work.load(),
        counts=counts,
        join=partial(with_joins, job, task),
        select=select or partial(select_rows, plan.program, job.cut_points),
        advance=advance,
    )
    if plan.spec.on_error == "fail":
        yield from read(names)
        return
    # Every pass decodes the same columns, or it could fit on a record that a later one rejects.
    with Quarantine(job.destination, task.number, counts) as quarantine:
        yield from read([*names, *plan.columns], reject=quarantine.add)


def release_task(job: Job, task: ReadTask) -> None:
    """Delete kept rows after the last pass, often before they reach the disk."""
    if path := _kept_path(job, task):
        os.replace(path, spent := f"{path}.spent")  # So that a retry does not find it half gone.
        files.discard_local([spent])


def naming_rows_of(job: Job, task: ReadTask) -> AbstractContextManager[None]:
    def inputs() -> Iterator[Input]:
        yield from (piece.input for piece in task.work.load())

    return naming_rows(job.plan.source, inputs())


def _kept_path(job: Job, task: ReadTask) -> str | None:
    """Where the first pass leaves its rows, if that spares the others time."""
    passes_again = job.plan.phases or job.plan.preprocessor
    is_costly = job.plan.source.format.is_costly or job.plan.joins
    if job.exchange.keeps_rows and passes_again and is_costly:
        return job.scratch.path(f"kept-{task.number}.rows")
    return None


def _decode_and_keep(
    job: Job, task: ReadTask, path: str, counts: RowCounts, advance: Advance
) -> Iterator[Rows]:
    own = RowCounts()
    with files.create(path) as stream:
        for rows in decode(job, task, job.plan.columns, own, advance):
            write_batch(rows, stream)
            yield rows
        job.scratch.save(f"kept-{task.number}.counts", own)
    counts.update(own)


def _read_kept(
    job: Job, task: ReadTask, path: str, counts: RowCounts, advance: Advance
) -> Iterator[Rows]:
    counts.update(job.scratch.load(f"kept-{task.number}.counts"))
    done, size = 0, os.path.getsize(path)
    with open(path, "rb") as stream:
        for rows in read_batches(stream, size):
            yield rows
            advance((now := task.size * stream.tell() // size) - done)
            done = now
    advance(task.size - done)
