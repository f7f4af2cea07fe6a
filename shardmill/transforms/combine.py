"""Analyzers as a Beam transform. This is the one module of `transforms` that imports Beam."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import apache_beam as beam

from shardmill.transforms.analyzers.base import Accumulator, Analyzer, by_bucket
from shardmill.transforms.table import Table

Summary = tuple[tuple[int, int], tuple[Analyzer, Table]]  # Keyed by analyzer and bucket.


def keyed_summaries(
    analyzers: Mapping[int, Analyzer], batches: Iterable[Mapping[int, Table]]
) -> Iterator[Summary]:
    """Merge the summaries of some batches, and key them for `CombinePerKey(MergeSummaries())`."""
    accumulators = {number: Accumulator(analyzer) for number, analyzer in analyzers.items()}
    for summaries in batches:
        for number, summary in summaries.items():
            accumulators[number].add(summary)
    for number, accumulator in accumulators.items():
        for bucket, part in by_bucket(accumulator.total()) if accumulator.summaries else ():
            yield (number, bucket), (accumulator.analyzer, part)


class MergeSummaries(beam.CombineFn):
    """Drives any analyzer. Its output is the statistics of one bucket of keys."""

    def create_accumulator(self) -> Accumulator | None:
        return None

    def add_input(
        self, accumulator: Accumulator | None, element: tuple[Analyzer, Table]
    ) -> Accumulator:
        analyzer, summary = element
        accumulator = accumulator or Accumulator(analyzer)
        accumulator.add(summary)
        return accumulator

    def merge_accumulators(self, accumulators: Iterable[Accumulator | None]) -> Accumulator | None:
        merged = None
        for accumulator in filter(None, accumulators):
            for summary in accumulator.summaries:
                merged = self.add_input(merged, (accumulator.analyzer, summary))
        return merged

    def compact(self, accumulator: Accumulator | None) -> Accumulator | None:
        if accumulator:
            accumulator.total()
        return accumulator

    def extract_output(self, accumulator: Accumulator) -> Table:
        return accumulator.analyzer.conclude(accumulator.total())


def finish(analyzers: Mapping[int, Analyzer], buckets: Iterable[Any]) -> dict[int, Table]:
    """Each analyzer's table, from the output of `CombinePerKey(MergeSummaries())`."""
    parts: dict[int, list[Table]] = {}
    for (number, _), table in buckets:
        parts.setdefault(number, []).append(table)
    return {n: analyzers[n].arrange(Table.concatenate(parts.pop(n))) for n in sorted(parts)}
