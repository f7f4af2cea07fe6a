"""A queue of tasks, of which the next goes to whichever worker on this machine is free."""

from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from queue import PriorityQueue
from typing import Any

from shardmill.etl.progress import Monitor

Call = Callable[[], Any]  # It and its result can be pickled, and are small beside its rows.


class Pool:
    """Beam would divide a stage's tasks among its threads in advance, however long each takes.

    The workers are the processes and, from `join_in` on, threads of the launcher.
    """

    def __init__(
        self, workers: int, processes: Sequence[Callable[[Call], Any]], monitor: Monitor
    ) -> None:
        self.uses_processes = True  # If not, each is replaced by a thread.
        self._workers, self._processes, self._monitor = workers, processes, monitor
        self._executor = ThreadPoolExecutor(workers, "worker")
        self._futures: dict[Hashable, Future[Any]] = {}
        self._idle = PriorityQueue[int]()  # Workers by number, so that processes go first.
        for worker in range(len(processes)):
            self._idle.put(worker)

    def join_in(self) -> None:
        for worker in range(len(self._processes), self._workers):
            self._idle.put(worker)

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
        worker = self._idle.get()
        try:
            with self._monitor.working():
                is_process = self.uses_processes and worker < len(self._processes)
                return self._processes[worker](task) if is_process else task()
        finally:
            self._idle.put(worker)
