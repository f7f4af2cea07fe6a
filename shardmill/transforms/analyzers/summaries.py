"""The work around `CombinePerKey`: keying a task's summaries, and joining the merged parts."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from shardmill.core.columns import offsets_of
from shardmill.core.kernels.compiler import Words
from shardmill.core.kernels.xxh64 import scramble
from shardmill.transforms.expressions.analyzer import Accumulator, Analyzer
from shardmill.transforms.expressions.canonical import tag_keys
from shardmill.transforms.expressions.table import Table

BUCKETS = 32

KeyedSummary = tuple[tuple[int, int], tuple[Analyzer, Table]]  # Keyed by analyzer and bucket.


def keyed_summaries(
    analyzers: Mapping[int, Analyzer], batches: Iterable[Mapping[int, Table]]
) -> Iterator[KeyedSummary]:
    """Merge the summaries of some batches, and key them for `CombinePerKey(MergeSummaries())`."""
    accumulators = {number: Accumulator(analyzer) for number, analyzer in analyzers.items()}
    for summaries in batches:
        for number, summary in summaries.items():
            accumulators[number].add(summary)
    for number, accumulator in accumulators.items():
        if accumulator.summaries:
            for bucket, part in by_bucket(accumulator.total(), BUCKETS):
                yield (number, bucket), (accumulator.analyzer, part)


def finish(analyzers: Mapping[int, Analyzer], buckets: Iterable[Any]) -> dict[int, Table]:
    """Each analyzer's table, from the output of `CombinePerKey(MergeSummaries())`."""
    parts: dict[int, list[Table]] = {}
    for (number, _), table in buckets:
        parts.setdefault(number, []).append(table)
    return {number: analyzers[number].arrange(*parts.pop(number)) for number in sorted(parts)}


def hash_keys(summary: Table) -> Words:
    if not summary.keys:
        return np.zeros(len(summary), np.uint64)
    return scramble(tag_keys(summary.keys).tags, seed=1)


def by_bucket(summary: Table, count: int) -> Iterator[tuple[int, Table]]:
    """Divide a summary by the hash of its keys, so that many keys spread over many workers."""
    if not summary.keys or not len(summary):
        yield 0, summary
        return
    buckets = (hash_keys(summary) % count).astype(np.uint8)
    order = np.argsort(buckets, kind="stable")
    bounds = offsets_of(np.bincount(buckets))
    for bucket in np.flatnonzero(np.diff(bounds)).tolist():
        yield bucket, summary.take(order[bounds[bucket] : bounds[bucket + 1]])
