"""The `DoFn`s of a spec's job. Each runs all steps of one pass, so no rows cross a process."""

from collections.abc import Callable, Iterator
from typing import Any

import apache_beam as beam

from shardmill.etl.beam import metrics
from shardmill.etl.beam.stages import Receive
from shardmill.etl.beam.workers import Workers
from shardmill.etl.job import StagedJob
from shardmill.etl.steps import applying, cutting, deduplicating, fitting, joining, ranking, writing
from shardmill.io.exchange.exchange import Exchange


class RunStep(beam.DoFn):
    """Runs a step on each of an element's tasks."""

    def __init__(self, step: Callable[..., Any], workers: Workers) -> None:
        self._step, self._workers = step, workers

    def process(self, tasks: Any) -> Iterator[Any]:
        yield from self._workers.map(self._step, tasks)


class CutInputs(RunStep):
    def __init__(self, job: StagedJob, workers: Workers) -> None:
        super().__init__(job.bind(cutting.cut), workers)


class LoadOrSendTables(RunStep):
    def __init__(self, job: StagedJob, workers: Workers) -> None:
        super().__init__(job.bind(joining.load_or_send), workers)


class FilterAndHashKeys(RunStep):
    def __init__(self, job: StagedJob, workers: Workers) -> None:
        super().__init__(job.bind(ranking.send_keys), workers)


class FilterSplitAndDigest(RunStep):
    def __init__(self, job: StagedJob, workers: Workers) -> None:
        super().__init__(job.bind(deduplicating.send_digests), workers)


class FilterSplitAndSummarise(RunStep):
    def __init__(self, job: StagedJob, phase: int, workers: Workers) -> None:
        super().__init__(job.bind(fitting.summarise, phase), workers)


class FilterSplitApplyAndPack(RunStep):
    def __init__(self, job: StagedJob, workers: Workers) -> None:
        super().__init__(job.bind(applying.apply_and_pack), workers)

    def process(self, tasks: Any) -> Iterator[Any]:
        for number, sent in super().process(tasks):
            counts = sent.facts.counts
            metrics.ROWS_READ.inc(counts.read)
            metrics.ROWS_DROPPED.inc(counts.filtered.total() + counts.rejected.total())
            yield number, sent


class ReadTrainRows(RunStep):
    """Gives rows to a `preprocessing_fn`'s own graph, which is the only time that Beam sees any."""

    def __init__(self, job: StagedJob, workers: Workers) -> None:
        super().__init__(job.bind(applying.train_batches), workers)

    def process(self, task: Any) -> Iterator[Any]:
        yield from self._workers.stream(self._step, task)


class WriteShards(Receive):
    """Gives at least one list of shards, so that a run without rows still commits."""

    def __init__(self, exchange: Exchange, workers: Workers) -> None:
        super().__init__(writing.write, exchange, workers)

    def process(self, group: Any) -> Iterator[Any]:
        writers = self._exchange.collect(*group)
        self._workers.begin("write", sum(writer.size for writer in writers))
        shards = [shard for some in self._workers.map(self._step, writers) for shard in some]
        metrics.ROWS_WRITTEN.inc(sum(shard.records for shard in shards))
        yield shards
