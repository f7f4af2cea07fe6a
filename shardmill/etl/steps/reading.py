"""A task's rows, filtered and split: from the source, or as an earlier phase kept them."""

import os
import pickle
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import pyarrow as pa

from shardmill.core.columns import Column, to_batch
from shardmill.core.rows import TRAIN, RowError, Rows
from shardmill.etl.job import Job, Task
from shardmill.etl.plan import Plan
from shardmill.etl.progress import monitor_of
from shardmill.etl.steps.quarantine import Quarantine
from shardmill.io.dataset.census import Tally
from shardmill.io.formats.bad_records import BadRecord, Reject, fail
from shardmill.io.formats.format import Chunk, Input, Piece
from shardmill.io.sources.source import place_of, row_ids
from shardmill.io.storage import files

_BATCH_BYTES, _COLUMN_BYTES, _WIDE_BATCH_BYTES = 1 << 20, 16 << 10, 32 << 20  # At least.


def read_task(job: Job, task: Task, names: list[str], tally: Tally) -> Iterator[Rows]:
    """The named columns. What is read, filtered and rejected is counted in `tally`."""
    monitor = monitor_of(job.run)
    if path := _kept_path(job, task):
        batches = _read_kept(job, task, path, tally)
    else:
        batches = _read_source(job, task, names, tally)
    for rows in batches:
        monitor.advance(rows=len(rows))
        yield rows.select(names)
    monitor.advance(done=task.size)


def release_task(job: Job, task: Task) -> None:
    """Delete kept rows after the last pass, often before they reach the disk."""
    if path := _kept_path(job, task):
        os.replace(path, spent := f"{path}.spent")  # So that a retry does not find it half gone.
        files.discard_local([spent])


def read_pieces(
    plan: Plan, pieces: Iterable[Piece], names: Iterable[str], tally: Tally, reject: Reject = fail
) -> Iterator[Rows]:
    program, names = plan.program, list(names)
    wanted = dict.fromkeys([*program.selection_columns, *names])
    chunks = (
        (piece.input, chunk)
        for piece in pieces
        for chunk in plan.source.read(piece, wanted, strict=program.uses_whole_rows, reject=reject)
    )
    for group in _coalesce(chunks):
        rows = _to_rows(plan, group)
        while True:
            dropped = Counter[str]()
            try:
                kept = program.split(program.filter(rows, program.filters, {}, dropped))
                kept = program.filter(kept, program.split_filters, {}, dropped)
                break
            except RowError as error:
                for source, chunk in group:
                    for row in np.flatnonzero(np.isin(row_ids(source, chunk), error.rows)).tolist():
                        reject(_bad_row(plan, source, chunk, row, error))
                rows = rows.keep(~np.isin(rows.ids, error.rows))
        tally.read += len(rows)
        tally.filtered.update(dropped)
        yield kept.select(names)


def _coalesce(chunks: Iterable[tuple[Input, Chunk]]) -> Iterator[list[tuple[Input, Chunk]]]:
    """Join the chunks of small files, since each batch costs some time for each column."""
    group: list[tuple[Input, Chunk]] = []
    size = 0
    for source, chunk in chunks:
        group.append((source, chunk))
        size += chunk.records.nbytes + sum(column.nbytes for column in chunk.columns.values())
        if size >= min(max(_BATCH_BYTES, len(chunk.columns) * _COLUMN_BYTES), _WIDE_BATCH_BYTES):
            yield group
            group, size = [], 0
    if group:
        yield group


def _to_rows(plan: Plan, group: list[tuple[Input, Chunk]]) -> Rows:
    inputs, chunks = zip(*group, strict=True)
    columns = {
        name: Column.concatenate([chunk.columns[name] for chunk in chunks])
        for name in chunks[0].columns
    }
    given = [
        0 if plan.program.splitter else plan.split_names.index(one.split or TRAIN) for one in inputs
    ]
    splits = np.repeat(given, [len(chunk.records) for chunk in chunks])
    return Rows(
        columns, np.concatenate([row_ids(*pair) for pair in group]), splits, plan.split_names
    )


@contextmanager
def naming_rows(plan: Plan, task: Task) -> Iterator[None]:
    """Turn a `RowError` into one that names file and record."""
    try:
        yield
    except RowError as error:
        ordinal, record = place_of(int(error.rows[0]))
        source = next(piece.input for piece in task.pieces if piece.input.ordinal == ordinal)
        fail(BadRecord(*_place(plan, source, record), None, error.cause, error.detail))


def _bad_row(plan: Plan, source: Input, chunk: Chunk, row: int, error: RowError) -> BadRecord:
    offset = None if chunk.offsets is None else int(chunk.offsets[row])
    values = to_batch({name: one.take(np.array([row])) for name, one in chunk.columns.items()})
    content = repr(values.to_pylist()[0]).encode()
    place = _place(plan, source, int(chunk.records[row]))
    return BadRecord(*place, offset, error.cause, error.detail, content)


def _place(plan: Plan, source: Input, record: int) -> tuple[str, int]:
    row_is_file = plan.source.format.row_is_file
    return (source.files[record].path, 0) if row_is_file else (source.path, record)


def _all_columns(plan: Plan) -> list[str]:
    fitted = [position for phase in plan.phases for position in phase]
    return list(dict.fromkeys([*plan.program.apply_columns, *plan.program.fit_columns(fitted)]))


def _read_source(job: Job, task: Task, names: list[str], tally: Tally) -> Iterator[Rows]:
    plan = job.plan
    if plan.spec.on_error == "fail":
        yield from read_pieces(plan, task.pieces, names, tally)
        return
    # Every phase decodes the same columns, or it could fit on a record that a later one rejects.
    with Quarantine(job.sink.destination, task.number, tally) as quarantine:
        yield from read_pieces(plan, task.pieces, _all_columns(plan), tally, quarantine.add)


def _kept_path(job: Job, task: Task) -> str | None:
    passes_again = job.plan.phases or job.plan.preprocessor
    if job.sink.scratch and passes_again and job.plan.source.format.is_costly:
        return os.path.join(job.sink.scratch, f"{task.number}.arrow")
    return None


def _read_kept(job: Job, task: Task, path: str, tally: Tally) -> Iterator[Rows]:
    """Decode once: the first pass leaves Arrow batches on local disk for the others."""
    if os.path.exists(path):
        tally.merge(pickle.loads(files.read_bytes(f"{path}.tally")))
        with pa.OSFile(path) as stream:
            yield from map(Rows.from_arrow, pa.ipc.open_stream(stream) if stream.size() else ())
        return
    counts, writer = Tally(), None
    with files.create(path) as stream:
        for rows in _read_source(job, task, _all_columns(job.plan), counts):
            batch = rows.to_arrow()
            writer = writer or pa.ipc.new_stream(stream, batch.schema)
            writer.write_batch(batch)
            yield rows
        if writer:
            writer.close()
        files.write_bytes(f"{path}.tally", pickle.dumps(counts))
    tally.merge(counts)
