"""A spec's job as a Beam graph, which is the same on every runner.

Only tasks, summaries and counts are elements, until the exchange routes the packed rows. The graph
depends on the number of phases, and never on the columns, the files or the size of a table.
"""

from collections.abc import Callable, Iterable
from typing import Any

import apache_beam as beam

from shardmill.dataset.commit import Destination
from shardmill.etl.beam.dofns import (
    FilterSplitApplyAndPack,
    ReadTrainRows,
    RunTasks,
    WriteShards,
)
from shardmill.etl.beam.stages import AddUp, ExchangeRows, Gather, Receive, Spread, Workers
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
    return (
        ready
        | Tasks(job, workers, "apply")
        | beam.ParDo(FilterSplitApplyAndPack(job, workers))
        | ExchangeRows(job.exchange, "rows", job.bind(features.writer_ranges))
        | beam.ParDo(WriteShards(job.exchange, workers))
        | Commit(job, workers)
    )


class _Stage(beam.PTransform):
    """A part of the graph that takes one element, and gives one when its work is done."""

    def __init__(self, job: StagedJob, workers: Workers, label: str | None = None) -> None:
        super().__init__(label)
        self._job, self._workers = job, workers


class MakeTasks(_Stage):
    """Cuts the inputs into pieces, and groups those into the tasks of every pass."""

    def expand(self, start: beam.PCollection) -> beam.PCollection:
        job, workers = self._job, self._workers
        return (
            start
            | "Inputs" >> beam.Map(job.bind(_cut_tasks, workers))
            | Spread()
            | "Cut" >> beam.ParDo(RunTasks(job.bind(cutting.cut), workers))
            | "Save" >> Gather(job.bind(cutting.save_tasks))
        )


class Tasks(_Stage):
    """Starts a pass, once the stage before it has ended."""

    def __init__(
        self,
        job: StagedJob,
        workers: Workers,
        stage: str,
        list_tasks: _ListTasks = cutting.read_tasks,
    ) -> None:
        super().__init__(job, workers)
        self._stage, self._list_tasks = stage, list_tasks

    def expand(self, ready: beam.PCollection) -> beam.PCollection:
        tasks = self._job.bind(_begin, self._workers, self._stage, self._list_tasks)
        return ready | "List" >> beam.Map(tasks) | Spread()


class RunPass(_Stage):
    """One pass: its tasks, each round of the exchange, and its end."""

    def __init__(self, job: StagedJob, workers: Workers, rows_pass: Pass) -> None:
        super().__init__(job, workers, rows_pass.title)
        self._pass = rows_pass

    def expand(self, ready: beam.PCollection) -> beam.PCollection:
        job, workers, rows_pass = self._job, self._workers, self._pass
        results = (
            ready
            | Tasks(job, workers, rows_pass.name, rows_pass.tasks)
            | rows_pass.label >> beam.ParDo(RunTasks(job.bind(rows_pass.work), workers))
        )
        if rows_pass.conclude:
            results = results | beam.CombinePerKey(AddUp()) | beam.MapTuple(rows_pass.conclude)
        for turn in rows_pass.rounds:
            results = (
                results
                | ExchangeRows(job.exchange, turn.name, job.bind(turn.ranges))
                | turn.label >> beam.ParDo(Receive(job.bind(turn.receive), job.exchange, workers))
            )
        if closing := rows_pass.closing:
            results = (
                results
                | "List the last tasks" >> Gather(job.bind(_shared, workers, closing.tasks))
                | "Spread the last tasks" >> Spread()
                | closing.label >> beam.ParDo(RunTasks(job.bind(closing.work), workers))
            )
        return results | Gather(job.bind(rows_pass.finish))


class FitPreprocessor(_Stage):
    """Fits a `preprocessing_fn` on the train rows, in the graph that it brings."""

    def expand(self, ready: beam.PCollection) -> beam.PCollection:
        job, workers, loaded = self._job, self._workers, self._job.load()
        assert loaded.plan.preprocessor
        train = (
            ready
            | "List" >> beam.Map(job.bind(_begin, workers, "analyze", cutting.read_tasks))
            | "Singly" >> beam.Map(lambda shares: [task for share in shares for task in share])
            | Spread()
            | beam.ParDo(ReadTrainRows(job, workers))
        )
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


def _nothing(_: Any) -> None:
    return None


def _begin(job: Job, workers: Workers, stage: str, list_tasks: _ListTasks, _: Any) -> list[Any]:
    tasks = list_tasks(job)
    workers.begin(stage, sum(task.size for task in tasks))
    return workers.share(tasks)
