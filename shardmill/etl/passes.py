"""A job's passes over its input, which a local run begins before Beam's graph exists."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

from shardmill.etl.job import Job, Task
from shardmill.etl.progress import monitor_of
from shardmill.etl.steps import fitting as steps
from shardmill.etl.steps.writing import Visit, count_and_spill
from shardmill.io.formats.format import Input
from shardmill.runners.local.pool import Pool

_CUT_GROUPS = 1024
_COPIED_STATISTICS_BYTES = 64 << 20  # Larger ones are worth sharing, which only threads can.


class Pass(NamedTuple):
    name: str
    items: Callable[[Any], list[Any]]  # From the one element that the stage before gives.
    step: Callable[[Any], Iterable[Any]]  # From one item.

    def submit(self, pool: Pool, items: list[Any]) -> list[Future[Any]]:
        return [
            pool.submit((self.name, number), partial(self.step, item))
            for number, item in enumerate(items)
        ]


def cutting(job: Job, inputs: list[Input]) -> Pass:
    """Cutting may read an input, so it is no finer than the tasks at that input's end."""
    ends = accumulate(one.size for one in inputs)
    sizes = [job.task_bytes(job.input_bytes - end) for end in ends]
    pairs = list(zip(inputs, sizes, strict=True))
    groups = [pairs[first::_CUT_GROUPS] for first in range(min(len(pairs), _CUT_GROUPS))]
    return Pass("Cut", lambda _: groups, partial(steps.cut, job))


def fitting(job: Job, phase: int) -> Pass:
    tasks = partial(begin, job, f"fit {phase + 1}", phase)
    return Pass(f"Summarise {phase + 1}", tasks, partial(steps.summarise, job, phase))


def applying(job: Job, name: str, visit: Visit) -> Pass:
    def items(context: Any) -> list[tuple[Task, Any]]:
        return [(task, context) for task in begin(job, "apply", len(job.plan.phases))]

    return Pass(name, items, partial(_visit, job, visit))


def begin(job: Job, stage: str, phases: int, _: Any = None) -> list[Task]:
    tasks, monitor = job.load_tasks(), monitor_of(job.run)
    monitor.begin(stage, sum(task.size for task in tasks))
    if monitor.pool:
        copied = sum(table.nbytes for table in job.tables(phases).values())
        monitor.pool.uses_processes = copied <= _COPIED_STATISTICS_BYTES
    return tasks


def start_early(job: Job, inputs: list[Input], pool: Pool) -> None:
    """Queue what the graph will ask for first, so that processes work while Beam is imported."""
    cut = cutting(job, inputs)
    futures = cut.submit(pool, cut.items(None))
    steps.save_tasks(job, [pieces for future in futures for pieces in future.result()])
    if job.plan.phases:
        first = fitting(job, 0)
    else:
        first = applying(job, "Pack", partial(count_and_spill, job.sink))
    first.submit(pool, first.items(None))


def _visit(job: Job, visit: Visit, item: tuple[Task, Any]) -> Iterable[Any]:
    task, context = item
    return visit(partial(steps.pack, job, task), context)
