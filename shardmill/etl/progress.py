"""The launcher's view of a run whose workers are its own threads and processes."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from shardmill.core.errors import ShardmillError

if TYPE_CHECKING:
    from shardmill.runners.local.pool import Pool


@dataclass(frozen=True)
class Progress:
    """For display only: a retried bundle is counted twice."""

    stage: str  # plan, fit 1, fit 2, ..., apply, write or commit.
    done: int = 0  # Bytes of input; rows while writing.
    total: int = 0
    rows: int = 0


class Monitor:
    def __init__(self, on_progress: Callable[[Progress], None] | None = None) -> None:
        self.seconds: dict[str, float] = {}  # By stage.
        self.failure: BaseException | None = None  # The first that a worker raised.
        self.pool: Pool | None = None
        self._on_progress = on_progress or (lambda _: None)
        self._progress, self._since = Progress("plan"), time.perf_counter()
        self._changed = threading.Condition()
        self._working, self._stopped = 0, False

    def begin(self, stage: str, total: int = 0) -> None:
        with self._changed:
            if stage == self._progress.stage:  # It was started ahead of Beam's graph.
                return
            self._clock()
            self._progress = Progress(stage, total=total)
            self._on_progress(self._progress)

    def advance(self, done: int = 0, rows: int = 0) -> None:
        with self._changed:
            if self._stopped or self.failure:
                raise ShardmillError("the run was stopped")
            now = self._progress
            self._progress = replace(now, done=now.done + done, rows=now.rows + rows)
            self._on_progress(self._progress)

    @contextmanager
    def working(self) -> Iterator[None]:
        with self._changed:
            self.advance()
            self._working += 1
        try:
            yield
        except Exception as error:
            if not self._stopped:
                self.failure = self.failure or error
            raise
        finally:
            with self._changed:
                self._working -= 1
                self._changed.notify_all()

    def stop(self) -> None:
        """Workers fail at their next batch, and that is not the run's failure."""
        self._stopped = True

    @contextmanager
    def watching(self, run: str) -> Iterator[None]:
        """On leaving, no worker writes any more, so the run's files can be removed."""
        _monitors[run] = self
        try:
            yield
        finally:
            self.stop()
            with self._changed:
                self._changed.wait_for(lambda: not self._working, timeout=60)
                self._clock()

    def _clock(self) -> None:
        stage, now = self._progress.stage, time.perf_counter()
        self.seconds[stage] = self.seconds.get(stage, 0) + now - self._since
        self._since = now


_monitors: dict[str, Monitor] = {}


def monitor_of(run: str) -> Monitor:
    """On another machine, a monitor that nobody watches."""
    return _monitors.get(run) or Monitor()
