"""What the workers of a run share, and the staging files by which one phase informs the next."""

import pickle
import zlib
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from shardmill.core import locations
from shardmill.etl.plan import Plan
from shardmill.etl.steps.writing import Sink
from shardmill.io.dataset.fitted import Fitted
from shardmill.io.formats.format import Piece
from shardmill.io.storage import files
from shardmill.transforms.expressions.table import Table

_FILE_COST = 64 << 10  # What opening a file is worth, in bytes read.


@dataclass(frozen=True)
class Task:
    """Pieces that one worker reads together, so that small files do not mean small work."""

    number: int
    pieces: list[Piece]

    @property
    def size(self) -> int:
        return sum(piece.size for piece in self.pieces)


@dataclass(frozen=True, eq=False)
class Job:
    plan: Plan
    sink: Sink
    piece_bytes: int
    input_bytes: int
    workers: int | None = None  # If they are on one machine.

    def __reduce__(self) -> tuple[Any, ...]:
        # Beam pickles and unpickles each step's copy several times, which a wide spec makes slow.
        return _unpickle, (self._pickled,)

    @cached_property
    def _pickled(self) -> bytes:
        parts = self.plan, self.sink, self.piece_bytes, self.input_bytes, self.workers
        return zlib.compress(pickle.dumps(parts))

    @property
    def run(self) -> str:
        return self.sink.destination.run

    @property
    def fitted_folder(self) -> str:
        return locations.join(self.sink.destination.staging, self.sink.destination.fitted)

    def group(self, pieces: list[Piece]) -> list[Task]:
        """At least one task, even if there are no pieces."""
        tasks, size = [Task(0, [])], 0
        left = sum(piece.size for piece in pieces)
        for piece in sorted(pieces, key=lambda piece: (piece.input.ordinal, piece.start)):
            if size and size + piece.size // 2 > self.task_bytes(left + size):
                tasks.append(Task(len(tasks), []))
                size = 0
            tasks[-1].pieces.append(piece)
            size, left = size + piece.size + _FILE_COST, left - piece.size
        return tasks

    def task_bytes(self, left: int) -> int:
        """On one machine, larger tasks leave less to merge, as long as each worker gets several.

        They shrink with the bytes that are `left`, so that the workers finish together.
        """
        if not self.workers:
            return self.piece_bytes
        share = min(self.input_bytes // 8, left * 2 // 3) // self.workers
        return min(max(share, self.piece_bytes), 4 * self.piece_bytes)

    def save_tasks(self, tasks: list[Task]) -> None:
        content = pickle.dumps(tasks)
        files.write_bytes(locations.join(self.sink.destination.staging, "_tasks"), content)

    def load_tasks(self) -> list[Task]:
        content = files.read_bytes(locations.join(self.sink.destination.staging, "_tasks"))
        return pickle.loads(content)

    def save_phase(self, phase: int, tables: dict[int, Table]) -> None:
        """Statistics reach workers as files: Dask would refit a side input for each task."""
        Fitted(self.plan.program, tables).save(self._phase_folder(phase))

    def tables(self, phases: int) -> dict[int, Table]:
        """All statistics known after so many phases."""
        tables = self.earlier().tables_for(self.plan.program) if self.plan.earlier_fit else {}
        for phase in range(phases):
            tables |= _load(self._phase_folder(phase), self.run).tables
        return tables

    def earlier(self) -> Fitted:
        return _load(self.plan.earlier_fit, self.run)

    def _phase_folder(self, phase: int) -> str:
        return locations.join(self.sink.destination.staging, f"_phase-{phase}")


@lru_cache(maxsize=4)
def _unpickle(pickled: bytes) -> Job:
    job = Job(*pickle.loads(zlib.decompress(pickled)))
    vars(job)["_pickled"] = pickled
    return job


@lru_cache(maxsize=16)
def _load(folder: str, run: str) -> Fitted:
    return Fitted.load(folder)


def forget_statistics() -> None:
    _load.cache_clear()
