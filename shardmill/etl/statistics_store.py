"""The finished tables of a run, and what is derived from them, as files that workers share.

They pass through scratch, because Beam's Dask runner would fit a side input again for each task.
"""

import hashlib
import threading
import uuid
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from shardmill.core import locations
from shardmill.core.allocators import make_room
from shardmill.dataset.fitted import Fitted, save_statistic
from shardmill.etl.plan import Plan
from shardmill.io.storage import mapped
from shardmill.io.storage.scratch import Scratch
from shardmill.transforms.expressions.table import INDEX, Table
from shardmill.transforms.refit import Refit

_SHARED_BYTES = 2 << 20  # Each process indexes a smaller table about as fast as it would load one.


class _Derivations:
    """What is derived from large tables. On a local disk, all processes map one copy of each."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self._loaded: dict[str, Any] = {}

    def attach(self, position: int, table: Table) -> Table:
        """The table, whose `derive` is served from here if it is large."""
        if table.nbytes <= _SHARED_BYTES:
            return table
        return replace(table, share=partial(self._share, position, table))

    def _share(
        self, position: int, table: Table, name: Hashable, compute: Callable[[], Any]
    ) -> Any:
        # Tables with equal keys, such as two statistics with the same `per=`, have one index.
        identity = table.keys_digest() if name == INDEX else (position, name)
        file = f"derived-{hashlib.sha256(repr(identity).encode()).hexdigest()}"
        if file not in self._loaded:
            make_room(table.nbytes)
            self._loaded[file] = self._scratch.share(file, compute)
        mapped.release(table.values.values())  # Batches read only what is derived.
        return self._loaded[file]


class Statistics:
    """The tables of an earlier fit and of each finished phase. A machine holds each once."""

    def __init__(self, plan: Plan, scratch: Scratch, fitted_folder: str) -> None:
        self._plan, self._scratch, self._fitted_folder = plan, scratch, fitted_folder
        self._loaded: list[dict[int, Table]] = []  # The earlier fit's, then those of each phase.
        self._loading = threading.Lock()
        self._derivations = _Derivations(scratch)

    @cached_property
    def earlier(self) -> Fitted | None:
        return Fitted.load(self._plan.earlier_fit) if self._plan.earlier_fit else None

    @cached_property
    def refit(self) -> Refit | None:
        def make() -> Refit | None:
            return self._plan.refit(self.earlier) if self.earlier else None

        return self._scratch.share("refit", make) if self._plan.earlier_fit else None

    @cached_property
    def added_to_fit(self) -> frozenset[int]:
        """The analyzers whose tables `save` also puts into the run's fitted state."""
        program = self._plan.program.without_checks
        stored = {at for at in program.analyzers if program.graph[at].analyzer.is_stored}
        return frozenset(at for phase in self._plan.phases for at in phase if at in stored)

    def save(self, tables: Mapping[int, Table]) -> str:
        """Store some tables of a phase, each joined with its earlier one, under a new name."""
        tables = self.refit.merge(tables) if self.refit else tables
        for position in tables.keys() & self.added_to_fit:
            save_statistic(self._fitted_folder, position, tables[position])
        self._scratch.save(name := f"{uuid.uuid4().hex}.tables", tables)
        return name

    def index(self, name: str) -> None:
        """Index the large tables of a `save` now, or all tasks of the next pass would wait."""
        if locations.is_local(self._scratch.folder):  # Otherwise each process has its own index.
            for position, table in self._scratch.load(name).items():
                if table.keys and table.nbytes > _SHARED_BYTES:
                    _ = _Derivations(self._scratch).attach(position, table).index

    def end_phase(self, phase: int, names: Iterable[str]) -> None:
        """Make the tables that were saved under these names those of a phase."""
        self._scratch.save(f"phase-{phase}", list(names))

    def before(self, phase: int) -> dict[int, Table]:
        """The tables that are known when a phase begins."""
        with self._loading:
            for number in range(len(self._loaded) - 1, phase):
                tables = self._of_phase(number) if number >= 0 else self._kept()
                attach = self._derivations.attach
                self._loaded.append({at: attach(at, tables[at]) for at in sorted(tables)})
        return {at: table for tables in self._loaded[: phase + 1] for at, table in tables.items()}

    def all(self) -> dict[int, Table]:
        return self.before(len(self._plan.phases))

    def _of_phase(self, phase: int) -> dict[int, Table]:
        groups = map(self._scratch.load, self._scratch.load(f"phase-{phase}"))
        return {at: table for tables in groups for at, table in tables.items()}

    def _kept(self) -> dict[int, Table]:
        return self.refit.kept if self.refit else {}
