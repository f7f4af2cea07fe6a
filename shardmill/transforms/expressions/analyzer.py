"""The interface of analyzers, and the accumulator that merges their summaries."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import numpy as np

from shardmill.core.columns import Column
from shardmill.transforms.expressions.table import ReadParts, Table

_SMALL = 1 << 12  # Fewer rows than this are not worth merging yet.


class Analyzer(ABC):
    """Reduces rows to a table of statistics: summarise each batch, merge, conclude, arrange.

    However the rows are cut into batches, and in whatever order the summaries are merged, the
    result is the same up to rounding.
    """

    is_stored = True  # False if the result describes the run's own rows, and cannot be reused.

    @abstractmethod
    def summarise(self, inputs: list[Column]) -> Table:
        """Reduce one batch, which may be empty."""

    @abstractmethod
    def merge(self, summaries: Table) -> Table:
        """Reduce concatenated summaries."""

    def conclude(self, summary: Table) -> Table:
        """Turn the complete summary of some of the keys into their statistics."""
        return summary

    def trim(self, parts: list[Table]) -> list[Table]:
        """Drop early the rows that `arrange` is sure to drop. The parts have different keys."""
        return parts

    def arrange_parts(self, read_parts: ReadParts) -> Table:
        """Finish the statistics of all keys, which come in no set order."""
        return Table.sorted_from(read_parts)

    def arrange(self, *parts: Table) -> Table:
        return self.arrange_parts(lambda: parts)

    def extend(self, known: Table, fitted: Table) -> Table:
        """For `refit: new`: the known statistics, and this run's for the keys that had none."""
        counts = known.values["count"]
        known = known.take(np.flatnonzero(counts.any(axis=tuple(range(1, counts.ndim)))))
        new = fitted.take(np.flatnonzero(fitted.find_in(known) < 0))
        return Table.concatenate([known, new]).sorted()

    def renew(self, known: Table, fitted: Table) -> Table:
        """For `refit: all`: this run's statistics in place of the known ones."""
        return fitted

    def per(self, inputs: tuple[int, ...]) -> tuple[int, ...]:
        """The `per=` keys among the inputs of the analyzer's node."""
        return inputs[1:]

    def readable(self, statistics: Table) -> dict[str, np.ndarray]:
        """The columns that users see beside the keys."""
        return statistics.values

    def fit(self, inputs: list[Column]) -> Table:
        return self.arrange(self.conclude(self.summarise(inputs)))


@dataclass
class Accumulator:
    """A running total of an analyzer's summaries.

    Summaries wait until they have outgrown the merged part, so that a row is merged few times.
    """

    analyzer: Analyzer
    summaries: list[Table] = field(default_factory=list)
    _backlog: int = 0

    def add(self, summary: Table) -> None:
        if len(self.summaries) == 1 and not len(self.summaries[0]):  # Nothing to merge it with.
            self.summaries = []
        self.summaries.append(summary)
        self._backlog += max(len(summary), _SMALL // 16)
        if self._backlog > 2 * max(len(self.summaries[0]), _SMALL):
            self.total()

    def total(self) -> Table:
        if len(self.summaries) > 1:
            self.summaries = [Table.concatenate(self.summaries)]
            self.summaries = [self.analyzer.merge(self.summaries[0])]
        self._backlog = 0
        return self.summaries[0]
