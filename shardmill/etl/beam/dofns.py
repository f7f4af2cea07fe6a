"""The steps of the last pass, which report their rows to the runner's counters."""

from collections.abc import Iterator, Sequence
from typing import Any

from shardmill.etl.beam import metrics
from shardmill.etl.beam.stages import Receive, Workers
from shardmill.etl.exchange.exchange import Exchange
from shardmill.etl.job import StagedJob
from shardmill.etl.write import features, shards


def apply_and_pack(job: StagedJob, workers: Workers, tasks: Sequence[Any]) -> Iterator[Any]:
    for number, sent in workers.map(job.bind(features.apply_and_pack), tasks):
        counts = sent.facts.counts
        metrics.ROWS_READ.inc(counts.read)
        metrics.ROWS_DROPPED.inc(counts.filtered.total() + counts.rejected.total())
        yield number, sent


class WriteShards(Receive):
    """Writes shards. It gives at least one list of them, so that a run without rows commits."""

    def __init__(self, exchange: Exchange, workers: Workers) -> None:
        super().__init__(shards.write, exchange, workers)

    def process(self, group: Any) -> Iterator[Any]:
        writers = self._exchange.collect(*group)
        self._workers.begin("write", sum(writer.size for writer in writers))
        written = [shard for some in self._workers.map(self._work, writers) for shard in some]
        metrics.ROWS_WRITTEN.inc(sum(shard.records for shard in written))
        yield written
