"""Before and after `CombinePerKey`: keying a task's summaries, and joining the merged ones."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from shardmill.transforms.expressions.analyzer import Accumulator, Analyzer, by_bucket
from shardmill.transforms.expressions.table import Table

Summary = tuple[tuple[int, int], tuple[Analyzer, Table]]  # Keyed by analyzer and bucket.


def keyed_summaries(
    analyzers: Mapping[int, Analyzer],
    batches: Iterable[Mapping[int, Table]],
    *,
    whole: bool = False,
) -> Iterator[Summary]:
    """Merge the summaries of some batches, and key them for `CombinePerKey(MergeSummaries())`.

    They stay `whole` where one thread will merge them all. Every task of a run must agree on that.
    """
    accumulators = {number: Accumulator(analyzer) for number, analyzer in analyzers.items()}
    for summaries in batches:
        for number, summary in summaries.items():
            accumulators[number].add(summary)
    for number, accumulator in accumulators.items():
        if accumulator.summaries:
            total = accumulator.total()
            for bucket, part in [(0, total)] if whole else by_bucket(total):
                yield (number, bucket), (accumulator.analyzer, part)


def finish(analyzers: Mapping[int, Analyzer], buckets: Iterable[Any]) -> dict[int, Table]:
    """Each analyzer's table, from the output of `CombinePerKey(MergeSummaries())`."""
    parts: dict[int, list[Table]] = {}
    for (number, _), table in buckets:
        parts.setdefault(number, []).append(table)
    return {n: analyzers[n].arrange(Table.concatenate(parts.pop(n))) for n in sorted(parts)}
