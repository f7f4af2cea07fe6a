"""The last pass, which computes each row's features once and packs them for the writers."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

from shardmill.core.errors import DataError
from shardmill.core.rows import TRAIN, RowError, Rows
from shardmill.etl.counts import RowCounts
from shardmill.etl.exchange.exchange import Exchange, KeyRange, Sent
from shardmill.etl.fit.duplicates import with_repeats
from shardmill.etl.fit.leaks import (
    check_label_statistics,
    check_rows_are_new,
    note_for_guards,
    record_rows,
    unmet_keys,
)
from shardmill.etl.job import Job
from shardmill.etl.profiling import InputTally
from shardmill.etl.progress import Advance
from shardmill.etl.read.bad_rows import check_share, count_losses
from shardmill.etl.read.batches import (
    naming_rows_of,
    read_task,
    release_task,
)
from shardmill.etl.steps.data import DataFormat
from shardmill.etl.tasks import ReadTask
from shardmill.etl.write.census import Census, rows_with_nan
from shardmill.etl.write.checks import check_results, require_passed
from shardmill.etl.write.shards import Totals, WriterPlan, settle_writers
from shardmill.io.formats.tfrecord.features import feature_of
from shardmill.spec.output import OutputSpec
from shardmill.transforms.checks import add_failures, check_rows
from shardmill.transforms.expressions.graph import Tables
from shardmill.transforms.listed_values import check_listed_values
from shardmill.transforms.matching.rules import MATCHED
from shardmill.transforms.program import Program
from shardmill.transforms.window_overlaps import OVERLAP_RULE


def apply_and_pack(job: Job, task: ReadTask, advance: Advance) -> Iterator[tuple[int, Sent]]:
    counts = RowCounts()
    with naming_rows_of(job, task):
        batches = (_preprocess(job, rows) for rows in _features(job, task, counts, advance))
        try:
            sent = pack_rows(
                batches, counts, job.plan.spec.output, job.exchange, has_unique_ids=True
            )
        except RowError as error:
            listing = [join.name for join in job.plan.joins if join.spec.rows and join.columns]
            if error.cause == "record too large" and listing:
                error.detail += f"; set a smaller `rows` for the join {' or '.join(listing)}"
            raise
    release_task(job, task)
    yield task.number, sent


def train_batches(job: Job, task: ReadTask, advance: Advance) -> Iterator[Any]:
    """The train rows of a task, as the batches that a `preprocessing_fn` is fitted on."""
    assert job.plan.preprocessor
    with naming_rows_of(job, task):
        for rows in _features(job, task, RowCounts(), advance):
            yield from job.plan.preprocessor.batches(rows.keep(rows.in_split(TRAIN)))


def writer_ranges(job: Job, totals: Totals) -> list[KeyRange[WriterPlan]]:
    """Refuse a run that went wrong, or else plan its shards."""
    plan, program, counts, census = job.plan, job.plan.program, totals.counts, totals.census
    count_losses(counts, job.inputs())
    # A row that a step has made is held against such rows, and a record against the records.
    in_share = counts if plan.table.is_renumbered else job.with_steps(plan.table, counts)
    check_share(in_share, plan.spec.max_bad_share)
    if program.checks:
        inputs = job.inputs(plan.table.result)
        require_passed(plan, check_results(plan, job.statistics.all(), counts, inputs))
    if not plan.earlier_fit and census.rows:
        check_listed_values(
            program, plan.spec, counts.filtered, bool(job.destination.intent.append)
        )
    unmet = unmet_keys(plan, job.destination.intent, counts.filtered)
    # The manifest lists every rule, split and feature, in the spec's order.
    rules = [rule.name for rule in (*program.filters, *program.split_filters)]
    rules += [OVERLAP_RULE] if counts.filtered[OVERLAP_RULE] else []
    rules += [rule.name for rule in program.fitted_filters]
    counts.filtered = Counter({rule: counts.filtered[rule] for rule in rules})
    counts = job.with_steps(plan.table, counts)
    counts.absent_keys = unmet
    census.splits = {name: census.split(name) for name in plan.split_names}
    if TRAIN in census.splits and not census.splits[TRAIN].rows and plan.needs_train:
        fates = [f"{count} dropped by `{rule}`" for rule, count in counts.filtered.items()]
        fates += [f"{split.rows} in {name}" for name, split in census.splits.items() if split.rows]
        reader = plan.table.files.format
        globs = next(iter(plan.spec.source.globs.values())).values()
        places = reader.names if isinstance(reader, DataFormat) else chain(*globs)
        raise DataError(
            f"the train split is empty: {', '.join([f'{counts.read} rows read', *fates])} "
            f"(from {', '.join(places)})"
        )
    train_rows = census.splits[TRAIN].rows if TRAIN in census.splits else 0
    check_label_statistics(plan, job.destination.intent, job.statistics.all, train_rows, counts)
    check_rows_are_new(plan, job.destination.intent, counts.samples)
    record_rows(job, train_rows, counts.samples)
    if not census.features:
        empty, _ = program.apply(program.no_rows(), job.statistics.all())
        columns = _preprocess(job, empty).columns
        census.features = {name: feature_of(column.type) for name, column in columns.items()}
    return settle_writers(Totals(counts, census), plan.spec.output, job.destination, job.exchange)


def _features(job: Job, task: ReadTask, counts: RowCounts, advance: Advance) -> Iterator[Rows]:
    program = job.plan.program
    batches = read_task(job, task, job.plan.apply_columns, counts, advance)
    for rows, tables in with_repeats(job, task, batches, job.statistics.all()):
        rows = program.filter(rows, program.fitted_filters, tables, counts.filtered)
        note_for_guards(job.plan, rows, counts)
        yield apply_features(program, rows, tables, counts)


def _preprocess(job: Job, rows: Rows) -> Rows:
    plan = job.plan
    if not plan.preprocessor:
        return rows
    weight = {
        name: column for name, column in rows.columns.items() if name not in plan.program.inputs
    }
    outputs = plan.preprocessor.apply(rows, plan.earlier_fit or job.fitted_folder)
    return replace(rows, columns=outputs | weight)


def apply_features(program: Program, rows: Rows, tables: Tables, counts: RowCounts) -> Rows:
    """The features of rows that have passed all filters."""
    for name in (name for name in rows.columns if name.startswith(MATCHED)):
        for split, count in rows.count_by_split(rows.columns[name].values).items():
            counts.matched[split, name.removeprefix(MATCHED)] += count
    inputs = rows.select(
        name for name in program.apply_columns if not name.startswith("shardmill:")
    )
    note_inputs(inputs, counts)
    counts.inputs += InputTally.of(inputs)
    add_failures(counts.failed_checks, check_rows(program, rows, tables))
    features, unseen = program.apply(rows, tables)
    for expression, flags in unseen.items():
        for split, count in rows.count_by_split(flags).items():
            counts.unseen[split, expression] += count
    return features


def note_inputs(rows: Rows, counts: RowCounts) -> None:
    """Record which columns are ever missing or NaN, which serving must be ready for."""
    for name, column in rows.columns.items():
        if column.valid is not None and not column.valid.all():
            counts.missing_inputs.add(name)
        if not column.type.shape and (flags := rows_with_nan(column)) is not None and flags.any():
            counts.nan_inputs.add(name)


def pack_rows(
    batches: Iterable[Rows],
    counts: RowCounts,
    output: OutputSpec,
    exchange: Exchange,
    *,
    has_unique_ids: bool = False,
) -> Sent:
    """Turn rows into the bytes that will be written, and send them into the exchange."""
    census = Census()
    spills = exchange.send(census.pack(batches, output.seed, has_unique_ids=has_unique_ids))
    return Sent(spills, Totals(counts, census))
