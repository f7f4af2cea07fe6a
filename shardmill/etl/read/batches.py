"""The start of every pass: a task's pieces become batches that are joined, filtered and split."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from shardmill.core.columns import Column
from shardmill.core.errors import DataError
from shardmill.core.kernels.compiler import Ints
from shardmill.core.rows import TRAIN, RowError, Rows
from shardmill.etl.counts import RowCounts
from shardmill.etl.findings import with_findings
from shardmill.etl.job import Job
from shardmill.etl.join import sorted_join
from shardmill.etl.join.tables import Join, Joining
from shardmill.etl.plan import Plan
from shardmill.etl.progress import Advance, unwatched
from shardmill.etl.read.bad_rows import (
    Chunks,
    Quarantine,
    naming_rows,
    record_of,
    reject_rows,
)
from shardmill.etl.read.kept_rows import keep_batches, keeping_splits, read_batches
from shardmill.etl.steps.table import SteppedTable
from shardmill.etl.tasks import ReadTask
from shardmill.io.formats.bad_records import Reject, fail, ignore
from shardmill.io.formats.damage import stream_damage
from shardmill.io.formats.format import Chunk, Input, Piece
from shardmill.io.sources.source import Source, row_ids
from shardmill.io.storage import files
from shardmill.transforms.extents import add_extents, extents_of
from shardmill.transforms.listed_values import marks_after_filters, marks_before_filters
from shardmill.transforms.matching.gathering import join_in_memory
from shardmill.transforms.program import Program
from shardmill.transforms.splits import CutPoints

Select = Callable[[Rows, Counter[str]], Rows]  # The counter gets the dropped rows, by rule.

_BATCH_BYTES, _COLUMN_BYTES, _WIDE_BATCH_BYTES = 1 << 20, 16 << 10, 32 << 20  # At least.

_GROWN_VALUES = 2 << 20  # The most values that widening expressions may add to a batch.


def read_task(
    job: Job, task: ReadTask, names: list[str], counts: RowCounts, advance: Advance
) -> Iterator[Rows]:
    """The named columns. What is read, filtered and rejected is added to `counts`."""
    windows = job.plan.windows
    if not (path := _kept_path(job, task)):
        wanted = [*names, *windows.columns] if windows else names
        batches = _decode_again(job, task, wanted, counts, advance)
    elif os.path.exists(path):
        batches = _read_kept(job, task, path, counts, advance)
    else:
        batches = _decode_and_keep(job, task, path, counts, advance)
    for rows in batches:
        advance(rows=len(rows))
        if windows:
            rows = windows.apart(rows, job.once("stretches"), counts.filtered)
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
        join=partial(with_joins, job, task, plan.joining),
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


def _can_keep(job: Job) -> bool:
    """Whether there is a later pass, which can read what the first leaves on this machine."""
    return job.exchange.keeps_rows and bool(job.plan.phases or job.plan.preprocessor)


def _kept_path(job: Job, task: ReadTask) -> str | None:
    """Where the first pass leaves its rows, if that spares the others time."""
    is_costly = job.plan.source.format.is_costly or job.plan.joins
    if _can_keep(job) and is_costly:
        return job.scratch.path(f"kept-{task.number}.rows")
    return None


def _decode_again(
    job: Job, task: ReadTask, names: list[str], counts: RowCounts, advance: Advance
) -> Iterator[Rows]:
    """Rows that are not kept. If their split is a hash of whole rows, it alone is kept."""
    program = job.plan.program
    if not (_can_keep(job) and program.splitter and program.splitter.hashes_content):
        yield from decode(job, task, names, counts, advance)
        return

    def select(rows: Rows, dropped: Counter[str]) -> Rows:
        return _downsample(program, split(filter_rows(program, rows, dropped)), dropped)

    path = job.scratch.path(f"kept-{task.number}.splits")
    with keeping_splits(path, partial(program.split, cuts=job.cut_points)) as split:
        yield from decode(job, task, names, counts, advance, select)


def _decode_and_keep(
    job: Job, task: ReadTask, path: str, counts: RowCounts, advance: Advance
) -> Iterator[Rows]:
    own = RowCounts()
    with files.create(path) as stream:
        batches = decode(job, task, job.plan.columns, own, advance)
        yield from keep_batches(batches, job.plan.program.token_columns, stream)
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


def read_chunks(
    source: Source,
    pieces: Iterable[Piece],
    names: Iterable[str],
    *,
    strict: bool = False,
    reject: Reject = fail,
    advance: Advance = unwatched,
    is_preview: bool = False,
) -> Iterator[Chunks]:
    """The chunks of each batch. Small files share one, since a batch costs time for each column.

    A preview reads only the first batches, so it does not wait for the checksums of streams.
    """
    names, size = list(names), 0
    group: Chunks = []
    for piece in pieces:
        done = 0
        chunks = source.read(piece, names, strict=strict, reject=reject)
        for chunk in chunks if is_preview else _verified(source, piece, chunks, reject):
            if (now := min(chunk.progress, piece.size)) > done:
                advance(now - done)
                done = now
            group.append((piece.input, chunk))
            size += chunk.records.nbytes + sum(column.nbytes for column in chunk.columns.values())
            if size >= min(max(_BATCH_BYTES, len(names) * _COLUMN_BYTES), _WIDE_BATCH_BYTES):
                yield group
                group, size = [], 0
        advance(piece.size - done)
    if group:
        yield group


def _verified(
    source: Source, piece: Piece, chunks: Iterator[Chunk], reject: Reject
) -> Iterator[Chunk]:
    """The chunks, unless they come from a compressed stream that is damaged."""
    if reject is fail:  # The run will stop at the checksum, if a garbled row does not stop it.
        try:
            yield from chunks
        except DataError:
            if damage := stream_damage(source.format, piece.input):
                fail(damage)
            raise
    elif damage := stream_damage(source.format, piece.input):
        reject(replace(damage, count=_records_in(source, piece)))
    else:
        yield from chunks


def _records_in(source: Source, piece: Piece) -> int:
    """How many records a damaged stream shows before it ends."""
    count = 0
    with suppress(DataError):
        for chunk in source.read(piece, [], reject=ignore):
            count += len(chunk.records)
    return max(count, 1)


def to_rows(group: Chunks) -> Rows:
    """A batch, whose rows are in the splits that their inputs came in."""
    inputs, chunks = zip(*group, strict=True)
    columns = {
        name: Column.concatenate([chunk.columns[name] for chunk in chunks])
        for name in chunks[0].columns
    }
    given = [listed.split or TRAIN for listed in inputs]
    names = tuple(dict.fromkeys(given))
    splits = np.repeat(list(map(names.index, given)), [len(chunk.records) for chunk in chunks])
    return Rows(columns, np.concatenate([row_ids(*pair) for pair in group]), splits, names)


def read_pieces(
    plan: Plan,
    pieces: Iterable[Piece],
    names: list[str],
    counts: RowCounts,
    *,
    join: Callable[[Iterator[Rows]], Iterator[Rows]],
    select: Select,
    reject: Reject = fail,
    advance: Advance = unwatched,
    is_preview: bool = False,
) -> Iterator[Rows]:
    """The named columns of the rows that `select` keeps, once `join` has added its own."""
    program, group = plan.program, Chunks()

    def batches() -> Iterator[Rows]:
        wanted, strict = plan.source_columns(names), program.uses_whole_rows
        read = partial(read_chunks, strict=strict, reject=reject, is_preview=is_preview)
        for chunks in read(plan.source, pieces, wanted, advance=advance):
            group[:] = chunks  # For naming a bad row. The joins read no batch ahead.
            yield to_rows(chunks) if program.splitter else to_rows(chunks).among(plan.split_names)

    for rows in (part for batch in join(batches()) for part in in_slices(program, batch)):
        while True:
            try:
                kept = select(rows, dropped := Counter[str]())
                break
            except RowError as error:
                reject_rows(plan.source, group, error, reject)
                rows = rows.keep(~np.isin(rows.ids, error.rows))
        counts.read += len(rows)
        counts.filtered.update(dropped)
        add_extents(counts.extents, extents_of(kept, program.where_columns))
        yield kept.select(names)


def with_joins(
    job: Job, task: ReadTask, joining: Joining, batches: Iterator[Rows]
) -> Iterator[Rows]:
    """A task's rows with the columns of some joins."""
    for join in joining.joins:
        if join.table.is_loaded:
            table = job.once(f"loaded-{join.key}")
            batches = join_in_memory(join, table, partial(name_joined_record, job, join), batches)
    for lane, joins in joining.lanes.items():
        batches = sorted_join.add_results(joins, with_findings(job, lane, task.number, batches))
    return batches


def name_record(job: Job, table: SteppedTable, row_id: int) -> tuple[str, int]:
    return record_of(table.source, job.inputs(table.result), row_id)


def name_joined_record(job: Job, join: Join, row_id: int) -> tuple[str, int]:
    return name_record(job, join.table.made, row_id)


def in_slices(program: Program, rows: Rows) -> Iterator[Rows]:
    """A batch in parts that stay small, however much the expressions widen a row."""
    for_row, for_item = program.growth
    values = np.broadcast_to(for_row, len(rows))
    if for_item and rows.columns:
        values = values + for_item * np.max(
            [_items(column) for column in rows.columns.values()], axis=0
        )
    if values.sum() <= _GROWN_VALUES:
        yield rows
        return
    starts = np.flatnonzero(np.diff(np.cumsum(values) // _GROWN_VALUES, prepend=-1))
    for start, stop in pairwise([*starts.tolist(), len(rows)]):
        yield rows.part(start, stop)


def filter_rows(program: Program, rows: Rows, dropped: Counter[str]) -> Rows:
    """The rows that pass the filters without statistics."""
    dropped.update(marks_before_filters(program, rows))
    return program.filter(rows, program.filters, {}, dropped)


def split_rows(
    program: Program, rows: Rows, dropped: Counter[str], cuts: CutPoints | None = None
) -> Rows:
    """The rows with their splits, without those that `downsample` drops."""
    return _downsample(program, program.split(rows, cuts), dropped)


def _downsample(program: Program, rows: Rows, dropped: Counter[str]) -> Rows:
    dropped.update(marks_after_filters(program, rows))
    return program.filter(rows, program.split_filters, {}, dropped)


def select_rows(
    program: Program, cuts: CutPoints | None, rows: Rows, dropped: Counter[str]
) -> Rows:
    return split_rows(program, filter_rows(program, rows, dropped), dropped, cuts)


def _items(column: Column) -> Ints:
    """For each row, an estimate of the length of a list that is made from it."""
    if column.offsets is not None:
        return np.diff(column.offsets)
    if column.dtype == "bytes" and not column.item_shape:
        return np.diff(column.values.buffers()[0]) // 4 + 1  # An estimate of its words.
    return np.ones(len(column), np.int64)
