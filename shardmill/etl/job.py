"""What the workers of a run share, and the staging files by which one phase informs the next."""

import pickle
import zlib
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from shardmill.etl.plan import Plan
from shardmill.etl.writing import Sink
from shardmill.io import files
from shardmill.io.sources.format import Piece
from shardmill.transforms.fitted import Fitted
from shardmill.transforms.table import Table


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

    def __reduce__(self) -> tuple[Any, ...]:
        # Beam pickles and unpickles each step's copy several times, which a wide spec makes slow.
        return _unpickle, (self._pickled,)

    @cached_property
    def _pickled(self) -> bytes:
        parts = self.plan, self.sink, self.piece_bytes, self.input_bytes
        return zlib.compress(pickle.dumps(parts))

    @property
    def run(self) -> str:
        return self.sink.destination.run

    @property
    def fitted_folder(self) -> str:
        return files.join(self.sink.destination.staging, self.sink.destination.fitted)

    def save_tasks(self, tasks: list[Task]) -> None:
        content = pickle.dumps(tasks)
        files.write_bytes(files.join(self.sink.destination.staging, "_tasks"), content)

    def load_tasks(self) -> list[Task]:
        content = files.read_bytes(files.join(self.sink.destination.staging, "_tasks"))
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
        return files.join(self.sink.destination.staging, f"_phase-{phase}")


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
