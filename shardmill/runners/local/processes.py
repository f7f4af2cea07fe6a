"""Worker processes, so that a job's tasks need not share the GIL.

`multiprocessing` would fork a process that has threads, or else run the user's script again.
"""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing import Pipe
from typing import Any

from shardmill.core.errors import ShardmillError
from shardmill.etl.progress import monitor_of

# Ctrl-C or a scheduler's SIGTERM reaches the whole process group, and is the launcher's to handle.
_MAIN = """
import signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
signal.signal(signal.SIGTERM, signal.SIG_IGN)
_, descriptor, *sys.path = sys.argv
from shardmill.runners.local.worker import serve
serve(int(descriptor))
"""


class WorkerProcess:
    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _MAIN, str(theirs.fileno()), *sys.path],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )

    def call(self, run: str, task: Callable[[], Any]) -> Any:
        self._use(self._connection.send, (run, task))
        while (message := self._use(self._connection.recv))[0] == "advance":
            monitor_of(run).advance(*message[1])
        kind, outcome = message
        if kind == "error":
            raise outcome
        return outcome

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def _use(self, transfer: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return transfer(*arguments)
        except (EOFError, OSError):
            code = self._process.wait()
            how = f"was killed by signal {-code}" if code < 0 else f"ended with status {code}"
            raise ShardmillError(
                f"a worker process {how}; if memory ran out, run it again with fewer --workers"
            ) from None


_spare: list[WorkerProcess] = []


@contextmanager
def keeping_spare() -> Iterator[None]:
    """Start a process before it is known to be needed, to import while the launcher does."""
    try:
        if cores() > 1:
            _spare.append(WorkerProcess())
        yield
    finally:
        stop_spare()


def take_process() -> WorkerProcess:
    return _spare.pop() if _spare else WorkerProcess()


def stop_spare() -> None:
    while _spare:
        _spare.pop().kill()


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
