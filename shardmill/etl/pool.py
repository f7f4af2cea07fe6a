"""A queue of tasks, of which the next goes to whichever worker on this machine is free."""

from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any

from shardmill.etl.monitor import Monitor

Call = Callable[[], Any]  # It and its result can be pickled, and are small beside its rows.
Process = Callable[[Call], Any]


class Pool:
    """Beam would divide a stage's tasks among its threads in advance, however long each takes.

    The workers are the processes and, from `join_in` on, threads of the launcher.
    """

    def __init__(self, workers: int, processes: Sequence[Process], monitor: Monitor) -> None:
        self.uses_processes = True  # If not, each is replaced by a thread.
        self._monitor, self._threads = monitor, workers - len(processes)
        self._executor = ThreadPoolExecutor(workers, "worker")
        self._futures: dict[Hashable, Future[Any]] = {}
        self._idle = SimpleQueue[Process | None]()
        for process in processes:
            self._idle.put(process)

    def join_in(self) -> None:
        for _ in range(self._threads):
            self._idle.put(None)

    def submit(self, key: Hashable, task: Call) -> Future[Any]:
        """Queue a task, unless that was done already."""
        if key not in self._futures:
            self._futures[key] = self._executor.submit(self._run, task)
        return self._futures[key]

    def take(self, key: Hashable, task: Call) -> Any:
        """Wait for a task's result, and forget it."""
        future = self.submit(key, task)
        del self._futures[key]
        return future.result()

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)

    def _run(self, task: Call) -> Any:
        process = self._idle.get()
        try:
            with self._monitor.working():
                return process(task) if process and self.uses_processes else task()
        finally:
            self._idle.put(process)
