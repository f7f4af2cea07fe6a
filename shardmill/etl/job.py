"""The job: the plan and the statistics that a run's workers share. It lies in scratch."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any, Concatenate, TypeVar

from shardmill.core import locations
from shardmill.dataset.commit import Destination
from shardmill.etl.counts import RowCounts
from shardmill.etl.exchange.exchange import Exchange
from shardmill.etl.plan import Plan
from shardmill.etl.statistics_store import Statistics
from shardmill.etl.steps.table import SOURCE, SteppedTable
from shardmill.etl.tasks import TaskSizes
from shardmill.io.formats.format import Input
from shardmill.io.storage.scratch import Scratch
from shardmill.transforms.splits import CutPoints

_Result = TypeVar("_Result")
_loading = threading.Lock()


@dataclass(frozen=True, eq=False)
class Job:
    """A plan, with all that one run of it has settled."""

    plan: Plan
    destination: Destination
    fingerprint: str  # Empty if `receive` is to settle it.
    exchange: Exchange
    task_sizes: TaskSizes
    input_bytes: int

    @property
    def scratch(self) -> Scratch:
        return self.exchange.scratch

    @property
    def fitted_folder(self) -> str:
        return locations.join(self.destination.staging, self.destination.fitted)

    @cached_property
    def statistics(self) -> Statistics:
        return Statistics(self.plan, self.scratch, self.fitted_folder)

    def stage(self, inputs: list[Input] | None) -> "StagedJob":
        """Leave the job and its inputs where its workers find them. None is for `receive`."""
        for table, listed in {SOURCE: inputs, **self.plan.join_inputs}.items():
            if listed is not None:
                self.scratch.save(f"inputs-{table}", listed)
        self.scratch.save("job", replace(self, plan=replace(self.plan, join_inputs={})))
        return StagedJob(self.destination.dataset, self.destination.run, self.exchange)

    def receive(self, inputs: list[Input], fingerprint: str) -> None:
        """Save what a job on a `PCollection` knows only once it has seen all elements."""
        self.scratch.save(f"inputs-{SOURCE}", inputs)
        self.scratch.save("fingerprint", fingerprint)

    def inputs(self, table: str = SOURCE) -> list[Input]:
        """The files of the table with this `name`, or the staged ones of one with this `result`."""
        return self.scratch.load(f"inputs-{table}")

    def with_steps(self, table: SteppedTable, counts: RowCounts) -> RowCounts:
        """The counts of a pass over a table, within the accounting that begins at its files."""
        return self.once(f"counts-{table.result}").then(counts) if table.steps else counts

    @property
    def cut_points(self) -> CutPoints | None:
        """The cut points of an exact split, once its keys have been ranked."""
        return self.once("cut-points") if self.plan.ranks_keys else self.plan.cut_points

    def once(self, name: str) -> Any:
        """A value that an earlier stage has saved in scratch. Each process loads it once."""
        with _loading:
            if name not in self._loaded:
                self._loaded[name] = self.scratch.load(name)
            return self._loaded[name]

    @cached_property
    def _loaded(self) -> dict[str, Any]:
        return {}


@dataclass(frozen=True)
class StagedJob:
    """The name of a job, which is all that a `DoFn` holds of it."""

    dataset: str
    run: str
    exchange: Exchange

    def load(self) -> Job:
        return _load(self.exchange.scratch)

    def bind(
        self, work: Callable[Concatenate[Job, ...], _Result], *arguments: Any
    ) -> Callable[..., _Result]:
        """`partial(work, job, *arguments)`, where the job is loaded by whichever worker calls."""
        return partial(_call, self, work, *arguments)


def forget_jobs() -> None:
    """Free this process's copies, with their statistics."""
    _load.cache_clear()


@lru_cache(maxsize=2)
def _load(scratch: Scratch) -> Job:
    return scratch.load("job")


def _call(staged: StagedJob, work: Callable[..., _Result], *arguments: Any) -> _Result:
    return work(staged.load(), *arguments)
