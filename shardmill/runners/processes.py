"""Worker processes, to which Beam's threads hand their tasks so that they need not share the GIL.

`multiprocessing` would fork a process that has threads, or else run the user's script again.
"""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing import Pipe
from queue import Empty, SimpleQueue
from typing import Any

from shardmill.errors import ShardmillError
from shardmill.etl.monitor import Delegate, Monitor

# Ctrl-C reaches the whole process group, and is the launcher's to handle.
_MAIN = """
import signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
_, descriptor, run, *sys.path = sys.argv
from shardmill.runners.worker import serve
serve(int(descriptor), run)
"""


class _Worker:
    def __init__(self, run: str) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _MAIN, str(theirs.fileno()), run, *sys.path],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            )

    def call(self, task: Callable[[], Any], monitor: Monitor) -> Any:
        self._use(self._connection.send, task)
        while (message := self._use(self._connection.recv))[0] == "advance":
            monitor.advance(*message[1])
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


@contextmanager
def worker_processes(count: int, run: str, monitor: Monitor) -> Iterator[Delegate]:
    """Gives a function that runs a task in an idle process, or else in the calling thread."""
    idle = SimpleQueue[_Worker]()

    def delegate(task: Callable[[], Any]) -> Any:
        try:
            worker = idle.get_nowait()
        except Empty:
            return task()
        result = worker.call(task, monitor)  # After an error the run ends, and so does the worker.
        idle.put(worker)
        return result

    with ExitStack() as stack:
        for _ in range(count):
            idle.put(worker := _Worker(run))
            stack.callback(worker.kill)
        stack.callback(monitor.stop)  # So that killing them does not count as the run's failure.
        yield delegate
