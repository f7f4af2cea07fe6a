"""A run's statistics, as its workers get them."""

import threading
from collections.abc import Mapping
from functools import cached_property

from shardmill.etl.plan import Plan
from shardmill.io.dataset.fitted import Fitted
from shardmill.io.storage.scratch import Scratch
from shardmill.transforms.expressions.table import Table
from shardmill.transforms.refit import Refit


class Statistics:
    """The tables of an earlier fit and of each finished phase. A process loads each once.

    They pass through files, because Beam's Dask runner would fit a side input again for each task.
    """

    def __init__(self, plan: Plan, scratch: Scratch) -> None:
        self._plan, self._scratch = plan, scratch
        self._phases: list[dict[int, Table]] = []
        self._loading = threading.Lock()

    @cached_property
    def earlier(self) -> Fitted | None:
        return Fitted.load(self._plan.earlier_fit) if self._plan.earlier_fit else None

    @cached_property
    def refit(self) -> Refit | None:
        return self._plan.refit(self.earlier) if self.earlier else None

    def save(self, phase: int, tables: Mapping[int, Table]) -> None:
        self._scratch.save(f"phase-{phase}", self.refit.merge(tables) if self.refit else tables)

    def before(self, phase: int) -> dict[int, Table]:
        """All that are known when a phase begins."""
        with self._loading:
            tables = dict(self.refit.kept) if self.refit else {}
            for number in range(len(self._phases), phase):
                self._phases.append(self._scratch.load(f"phase-{number}"))
        for known in self._phases[:phase]:
            tables |= known
        return tables

    def all(self) -> dict[int, Table]:
        return self.before(len(self._plan.phases))

    def size(self) -> int:
        """The bytes of those that are known by now."""
        phases = range(len(self._plan.phases))
        finished = sum(self._scratch.has(f"phase-{phase}") for phase in phases)
        return sum(table.nbytes for table in self.before(finished).values())
