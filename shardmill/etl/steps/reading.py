"""A task's rows, filtered and split: from the source, or as an earlier pass kept them."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager

import pyarrow as pa

from shardmill.core.rows import Rows
from shardmill.etl.counts import RowCounts
from shardmill.etl.job import Job
from shardmill.etl.progress import Advance
from shardmill.etl.steps.decoding import naming_rows, read_pieces
from shardmill.etl.steps.quarantine import Quarantine
from shardmill.etl.tasks import ReadTask
from shardmill.io.formats.format import Input
from shardmill.io.storage import files


def read_task(
    job: Job, task: ReadTask, names: list[str], counts: RowCounts, advance: Advance
) -> Iterator[Rows]:
    """The named columns. What is read, filtered and rejected is added to `counts`."""
    if not (path := _kept_path(job, task)):
        batches = _decode(job, task, names, counts, advance)
    elif os.path.exists(path):
        batches = _read_kept(job, task, path, counts, advance)
    else:
        batches = _decode_and_keep(job, task, path, counts, advance)
    for rows in batches:
        advance(rows=len(rows))
        yield rows.select(names)


def release_task(job: Job, task: ReadTask) -> None:
    """Delete kept rows after the last pass, often before they reach the disk."""
    if path := _kept_path(job, task):
        os.replace(path, spent := f"{path}.spent")  # So that a retry does not find it half gone.
        files.discard_local([spent])


def naming_rows_of(job: Job, task: ReadTask) -> AbstractContextManager[None]:
    def inputs() -> Iterator[Input]:
        yield from (piece.input for piece in task.work.load())

    return naming_rows(job.plan.source, inputs())


def _decode(
    job: Job, task: ReadTask, names: list[str], counts: RowCounts, advance: Advance
) -> Iterator[Rows]:
    plan, pieces = job.plan, task.work.load()
    if plan.spec.on_error == "fail":
        yield from read_pieces(plan, pieces, names, counts, advance=advance)
        return
    # Every pass decodes the same columns, or it could fit on a record that a later one rejects.
    with Quarantine(job.destination, task.number, counts) as quarantine:
        yield from read_pieces(plan, pieces, plan.columns, counts, quarantine.add, advance)


def _kept_path(job: Job, task: ReadTask) -> str | None:
    """Where the first pass leaves its rows as Arrow batches, if that spares the others time."""
    passes_again = job.plan.phases or job.plan.preprocessor
    if job.exchange.keeps_rows and passes_again and job.plan.source.format.is_costly:
        return job.scratch.path(f"kept-{task.number}.arrow")
    return None


def _decode_and_keep(
    job: Job, task: ReadTask, path: str, counts: RowCounts, advance: Advance
) -> Iterator[Rows]:
    own, writer = RowCounts(), None
    with files.create(path) as stream:
        for rows in _decode(job, task, job.plan.columns, own, advance):
            batch = rows.to_arrow()
            writer = writer or pa.ipc.new_stream(stream, batch.schema)
            writer.write_batch(batch)
            yield rows
        if writer:
            writer.close()
        job.scratch.save(f"kept-{task.number}.counts", own)
    counts.update(own)


def _read_kept(
    job: Job, task: ReadTask, path: str, counts: RowCounts, advance: Advance
) -> Iterator[Rows]:
    counts.update(job.scratch.load(f"kept-{task.number}.counts"))
    done = 0
    with pa.OSFile(path) as stream:
        for batch in pa.ipc.open_stream(stream) if stream.size() else ():
            yield Rows.from_arrow(batch)
            advance((now := task.size * stream.tell() // stream.size()) - done)
            done = now
    advance(task.size - done)
