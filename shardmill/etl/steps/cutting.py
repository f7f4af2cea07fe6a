"""From the list of inputs to the tasks that every pass reads."""

from collections.abc import Iterable, Iterator
from itertools import accumulate

from shardmill.etl.job import Job
from shardmill.etl.progress import Advance
from shardmill.etl.tasks import ReadTask, Task, group_pieces
from shardmill.io.formats.format import Input, Piece

CutTask = Task[list[tuple[Input, int]]]  # Inputs, each with the size that its pieces should have.

_CUT_TASKS = 1024
_PIECES_AT_ONCE = 256


def cut_tasks(job: Job) -> list[CutTask]:
    """The inputs in groups. Cutting may have to read an input, so workers share it."""
    inputs, total = job.inputs(), job.input_bytes
    ends = accumulate(one.size for one in inputs)
    sized = [(one, job.task_sizes.at(total, total - next(ends))) for one in inputs]
    groups = (sized[first::_CUT_TASKS] for first in range(min(len(sized), _CUT_TASKS)))
    return [Task(number, 0, work) for number, work in enumerate(job.scratch.shelve(groups))]


def cut(job: Job, task: CutTask, advance: Advance) -> Iterator[list[Piece]]:
    """The pieces, in at least one list, so that the next stage runs even if there are none."""
    pieces = [piece for one, size in task.work.load() for piece in job.plan.source.cut(one, size)]
    for start in range(0, len(pieces) or 1, _PIECES_AT_ONCE):
        yield pieces[start : start + _PIECES_AT_ONCE]


def save_tasks(job: Job, cuts: Iterable[list[Piece]]) -> None:
    pieces = (piece for some in cuts for piece in some)
    groups = group_pieces(pieces, job.task_sizes, job.input_bytes)
    shelved = zip(groups, job.scratch.shelve(groups), strict=True)
    tasks = [
        Task(number, sum(piece.size for piece in group), work)
        for number, (group, work) in enumerate(shelved)
    ]
    job.scratch.save("tasks", tasks)


def read_tasks(job: Job) -> list[ReadTask]:
    return job.scratch.load("tasks")
