import threading
from contextlib import closing
from types import SimpleNamespace

import pytest

from shardmill.etl.progress import ProgressTracker
from shardmill.etl.tasks import TaskSizes, group_pieces
from shardmill.io.formats.format import Input, Piece
from shardmill.io.storage.files import File
from shardmill.runners.local.pool import Pool

MB = 1 << 20


def pool_of(workers, processes=()):
    return closing(Pool(workers, processes, ProgressTracker()))


def test_a_long_task_holds_up_no_other_and_results_keep_their_order():
    last_has_run = threading.Event()

    def step(task, advance):
        if task == 9:
            last_has_run.set()
        return [task if task or last_has_run.wait(60) else "held up"]

    with pool_of(2) as pool:
        assert list(pool.map(step, range(10))) == list(range(10))


def test_an_idle_process_goes_before_a_thread():
    process = SimpleNamespace(run=lambda *_: ["process"], kill=lambda: None)
    with pool_of(4, [process]) as pool:
        found = {worker for _ in range(9) for worker in pool.map(lambda *_: ["thread"], [0])}
    assert found == {"process"}


def test_a_failure_stops_all_tasks_and_is_the_one_reported():
    started = []

    def step(task, advance):
        started.append(task)
        while task == 0:
            advance()
        return [1 / 0]

    with pool_of(2) as pool, pytest.raises(ZeroDivisionError):
        list(pool.map(step, range(9)))
    assert sorted(started) in ([0, 1], [1])


def test_after_closing_no_task_runs():
    before, is_running = set(threading.enumerate()), threading.Event()

    def step(task, advance):
        while task:
            is_running.set()
            advance()
        return ["first"]

    with pool_of(2) as pool:
        assert next(pool.map(step, range(9))) == "first" and is_running.wait(60)
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize(
    "largest, workers, first",
    [(32, 1, 32), (128, 1, 128), (128, 2, 128), (128, 8, 64), (128, 64, 32)],
)
def test_tasks_hold_each_piece_once_and_shrink_towards_the_end(largest, workers, first):
    source = Input(0, (File("a", 4096 * MB, ""),))
    pieces = [Piece(source, at, at + 1, at, 32 * MB) for at in range(128)]
    tasks = group_pieces(pieces[::-1], TaskSizes(32 * MB, largest * MB, workers), 4096 * MB)
    assert [piece for task in tasks for piece in task] == pieces
    sizes = [32 * len(task) for task in tasks]
    assert (sizes[0], sizes[-1]) == (first, 32 if workers > 1 else largest)
    assert sizes == sorted(sizes, reverse=True)
