"""What the workers of a job do in each stage. Nothing here knows of Beam's graph."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

from shardmill.core import locations
from shardmill.core.errors import DataError
from shardmill.core.rows import TRAIN, Rows
from shardmill.etl.job import Job, Task
from shardmill.etl.progress import monitor_of
from shardmill.etl.steps.committing import describe
from shardmill.etl.steps.quarantine import check_share
from shardmill.etl.steps.reading import naming_rows, read_task, release_task
from shardmill.etl.steps.writing import Blocks
from shardmill.io.dataset.census import Tally
from shardmill.io.dataset.fitted import STATE, Fitted
from shardmill.io.dataset.manifest import Shard
from shardmill.io.formats.format import Input, Piece
from shardmill.io.formats.tfrecord.packing import feature_of
from shardmill.io.storage import files
from shardmill.io.storage.files import File
from shardmill.transforms.analyzers.summaries import Summary, finish, keyed_summaries


def cut(job: Job, inputs: list[tuple[Input, int]]) -> list[list[Piece]]:
    """As one element, so that an input without pieces still reaches `save_tasks`."""
    return [[piece for one, size in inputs for piece in job.plan.source.cut(one, size)]]


def save_tasks(job: Job, cuts: Iterable[list[Piece]]) -> None:
    with monitor_of(job.run).working():
        job.save_tasks(job.group([piece for some in cuts for piece in some]))


def summarise(job: Job, phase: int, task: Task) -> list[Summary]:
    program, positions, tables = job.plan.program, job.plan.phases[phase], job.tables(phase)

    def summaries() -> Iterator[Any]:
        if task.number == 0:  # Every analyzer gets a table, even if no row reaches it.
            yield program.summarise(program.no_rows(), positions, tables)
        for rows in read_task(job, task, program.fit_columns(positions), Tally()):
            yield program.summarise(rows, positions, tables)

    with naming_rows(job.plan, task):
        analyzers = program.analyzers_at(positions)
        return list(keyed_summaries(analyzers, summaries(), whole=job.workers is not None))


def save_statistics(job: Job, phase: int, buckets: Iterable[Any]) -> None:
    analyzers = job.plan.program.analyzers_at(job.plan.phases[phase])
    with monitor_of(job.run).working():
        job.save_phase(phase, finish(analyzers, buckets))


def train_batches(job: Job, task: Task) -> Iterator[Any]:
    assert job.plan.preprocessor
    with monitor_of(job.run).working(), naming_rows(job.plan, task):
        for rows in _features(job, task, Tally()):
            yield from job.plan.preprocessor.batches(rows.keep(rows.in_split(TRAIN)))


def pack(job: Job, task: Task, tally: Tally) -> Blocks:
    with monitor_of(job.run).working(), naming_rows(job.plan, task):
        batches = (_preprocess(job, rows) for rows in _features(job, task, tally))
        yield from tally.pack(batches, job.sink.output.seed)
        release_task(job, task)


def check(job: Job, tally: Tally) -> Tally:
    """Refuse a run that went wrong, and list every rule, split and feature in the spec's order."""
    plan, program = job.plan, job.plan.program
    with monitor_of(job.run).working():
        check_share(tally, plan.spec.max_bad_share)
        rules = [*program.filters, *program.split_filters, *program.fitted_filters]
        tally.filtered = Counter({rule.name: tally.filtered[rule.name] for rule in rules})
        tally.splits = {name: tally.split(name) for name in plan.split_names}
        if TRAIN in tally.splits and not tally.splits[TRAIN].rows and not plan.earlier_fit:
            fates = [f"{count} dropped by `{rule}`" for rule, count in tally.filtered.items()]
            fates += [
                f"{split.rows} in {name}" for name, split in tally.splits.items() if split.rows
            ]
            globs = next(iter(plan.spec.source.globs.values())).values()
            raise DataError(
                f"the train split is empty: {', '.join([f'{tally.read} rows read', *fates])} "
                f"(from {', '.join(chain(*globs))})"
            )
        if not tally.features:
            empty, _ = program.apply(program.no_rows(), job.tables(len(plan.phases)))
            columns = _preprocess(job, empty).columns
            tally.features = {name: feature_of(column.type) for name, column in columns.items()}
        return tally


def commit(
    job: Job, inputs: list[File], fingerprint: str, written: tuple[Tally, list[Shard]]
) -> None:
    plan, destination, monitor = job.plan, job.sink.destination, monitor_of(job.run)
    if destination.is_committed():  # A runner may run this twice, and staging is then gone.
        destination.discard()
        return
    monitor.begin("commit")
    with monitor.working():
        _save_fit(job, written[0].optional)
        manifest = describe(
            job.sink,
            *written,
            spec=plan.spec.model_dump(mode="json", exclude_defaults=True),
            inputs=inputs,
            fingerprint=fingerprint,
            labels=plan.program.labels,
            fitted=destination.fitted,
        )
        destination.commit(manifest)


def _features(job: Job, task: Task, tally: Tally) -> Iterator[Rows]:
    program, tables = job.plan.program, job.tables(len(job.plan.phases))
    for rows in read_task(job, task, program.apply_columns, tally):
        rows = program.filter(rows, program.fitted_filters, tables, tally.filtered)
        for name, column in rows.columns.items():
            if column.valid is not None and not column.valid.all():
                tally.optional.add(name)
        features, unseen = program.apply(rows, tables)
        for expression, flags in unseen.items():
            tally.count(rows, "unseen", expression, flags)
        yield features


def _preprocess(job: Job, rows: Rows) -> Rows:
    plan = job.plan
    if not plan.preprocessor:
        return rows
    weight = {name: one for name, one in rows.columns.items() if name not in plan.source.schema}
    outputs = plan.preprocessor.apply(rows, plan.earlier_fit or job.fitted_folder)
    return replace(rows, columns=outputs | weight)


def _save_fit(job: Job, optional: set[str]) -> None:
    plan, graph = job.plan, job.plan.program.graph
    tables = {
        at: one for at, one in job.tables(len(plan.phases)).items() if graph[at].analyzer.is_stored
    }
    if plan.earlier_fit:
        optional = optional | job.earlier().optional
    if plan.earlier_fit and plan.preprocessor:
        for file in files.glob(locations.resolve_glob("**", plan.earlier_fit)):
            relative = file.path.removeprefix(plan.earlier_fit).lstrip("/")
            if relative != STATE:
                files.write_bytes(
                    locations.join(job.fitted_folder, relative), files.read_bytes(file.path)
                )
    Fitted(plan.program, tables, plan.expressions, frozenset(optional)).save(job.fitted_folder)
