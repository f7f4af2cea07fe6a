"""A spec's job as a Beam graph, which is the same on every runner.

Only tasks, summaries and counts are elements, until the exchange routes the packed rows. The graph
depends on the number of phases, and never on the columns, the files or the size of a table.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import apache_beam as beam

from shardmill.dataset.commit import Destination
from shardmill.etl.beam.dofns import WriteShards, apply_and_pack
from shardmill.etl.beam.stages import (
    AddUp,
    ExchangeRows,
    Gather,
    GatherAndSpread,
    Receive,
    Spread,
    Workers,
)
from shardmill.etl.job import Job, StagedJob
from shardmill.etl.passes import Pass, passes
from shardmill.etl.read import cutting
from shardmill.etl.write import committing, features

_ListTasks = Callable[[Job], list[Any]]


def build(start: beam.PCollection, job: StagedJob, workers: Workers) -> beam.PCollection:
    """Add a job to a pipeline. `start` holds one element, and so does each stage's result.

    The last one is the dataset's path, once it is committed.
    """
    plan = job.load().plan
    ready = start | MakeTasks(job, workers)
    for rows_pass in passes(plan):  # Join, rank keys, deduplicate, and fit in phases.
        ready |= RunPass(job, workers, rows_pass)
    if plan.preprocessor and not plan.earlier_fit:
        ready |= FitPreprocessor(job, workers)
    tasks = job.bind(_begin, workers, "apply", cutting.read_tasks)
    return (
        ready
        | Spread(tasks, partial(apply_and_pack, job, workers), "Filter, split, apply and pack")
        | ExchangeRows(job.exchange, "rows", job.bind(features.writer_ranges))
        | beam.ParDo(WriteShards(job.exchange, workers))
        | Commit(job, workers)
    )


class _Stage(beam.PTransform):
    """A part of the graph that takes one element, and gives one when its work is done."""

    def __init__(self, job: StagedJob, workers: Workers, label: str | None = None) -> None:
        super().__init__(label)
        self._job, self._workers = job, workers

    def _on_each_task(self, work: Callable[..., Any]) -> Callable[..., Any]:
        """A function that does some work for each task of an element."""
        return partial(self._workers.map, self._job.bind(work))


class MakeTasks(_Stage):
    """Cuts the inputs into pieces, and groups those into the tasks of every pass."""

    def expand(self, start: beam.PCollection) -> beam.PCollection:
        job, workers = self._job, self._workers
        return (
            start
            | Spread(job.bind(_cut_tasks, workers), self._on_each_task(cutting.cut), "Cut")
            | "Save" >> Gather(job.bind(cutting.save_tasks))
        )


class RunPass(_Stage):
    """One pass: its tasks, each round of the exchange, and its end."""

    def __init__(self, job: StagedJob, workers: Workers, rows_pass: Pass) -> None:
        super().__init__(job, workers, rows_pass.title)
        self._pass = rows_pass

    def expand(self, ready: beam.PCollection) -> beam.PCollection:
        job, workers, rows_pass = self._job, self._workers, self._pass
        tasks = job.bind(_begin, workers, rows_pass.name, rows_pass.tasks)
        results = ready | Spread(tasks, self._on_each_task(rows_pass.work), rows_pass.label)
        if rows_pass.conclude:
            results = results | beam.CombinePerKey(AddUp()) | beam.MapTuple(rows_pass.conclude)
        for turn in rows_pass.rounds:
            results = (
                results
                | ExchangeRows(job.exchange, turn.name, job.bind(turn.ranges))
                | turn.label >> beam.ParDo(Receive(job.bind(turn.receive), job.exchange, workers))
            )
        if closing := rows_pass.closing:
            tasks = job.bind(_shared, workers, closing.tasks)
            results |= GatherAndSpread(tasks, self._on_each_task(closing.work), closing.label)
        return results | Gather(job.bind(rows_pass.finish))


class FitPreprocessor(_Stage):
    """Fits a `preprocessing_fn` on the train rows, in the graph that it brings."""

    def expand(self, ready: beam.PCollection) -> beam.PCollection:
        job, workers, loaded = self._job, self._workers, self._job.load()
        assert loaded.plan.preprocessor
        # This is the only time that Beam sees any rows.
        read = partial(workers.stream, job.bind(features.train_batches))
        train = ready | Spread(job.bind(_single_tasks, workers), read, "Read train rows")
        saved = loaded.plan.preprocessor.fit(
            train, loaded.fitted_folder, loaded.scratch.path("tft")
        )
        done = saved | "Saved" >> beam.Map(_nothing)
        return (done, ready) | beam.Flatten() | Gather(_nothing)


class Commit(_Stage):
    """Makes the written shards the dataset, once all of them are there."""

    def expand(self, written: beam.PCollection) -> beam.PCollection:
        job, workers = self._job, self._workers

        def commit(shards: Iterable[Any]) -> str:
            destination = Destination(job.dataset, job.run)
            if destination.is_committed():  # A runner may repeat this, and staging is then gone.
                destination.discard()
            else:
                workers.begin("commit")
                committing.commit_job(job.load(), shards)
            return job.dataset

        return written | Gather(commit)


def _cut_tasks(job: Job, workers: Workers, _: Any) -> list[Any]:
    return workers.share(cutting.cut_tasks(job))


def _shared(job: Job, workers: Workers, list_tasks: Callable[..., Any], results: Any) -> list[Any]:
    return workers.share(list_tasks(job, results))


def _single_tasks(job: Job, workers: Workers, ready: Any) -> list[Any]:
    shares = _begin(job, workers, "analyze", cutting.read_tasks, ready)
    return [task for share in shares for task in share]


def _nothing(_: Any) -> None:
    return None


def _begin(job: Job, workers: Workers, stage: str, list_tasks: _ListTasks, _: Any) -> list[Any]:
    tasks = list_tasks(job)
    workers.begin(stage, sum(task.size for task in tasks))
    return workers.share(tasks)
