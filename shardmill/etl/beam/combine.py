"""The `CombineFn` that merges summaries in a pipeline that has no scratch to send them to."""

from collections.abc import Iterable

import apache_beam as beam

from shardmill.transforms.expressions.analyzer import Accumulator, Analyzer
from shardmill.transforms.expressions.table import Table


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
