import threading
from concurrent.futures import CancelledError

import pytest

from shardmill import ShardmillError
from shardmill.etl.job import Job
from shardmill.etl.progress import Monitor
from shardmill.io.formats.format import Input, Piece
from shardmill.io.storage.files import File
from shardmill.runners.local.pool import Pool

MB = 1 << 20


def threads(count, monitor=None):
    pool = Pool(count, [], monitor or Monitor())
    pool.join_in()
    return pool


def test_a_long_task_holds_up_no_other():
    pool, release = threads(2), threading.Event()
    slow = pool.submit("slow", lambda: release.wait(60))
    quick = [pool.submit(number, lambda number=number: number) for number in range(9)]
    assert [future.result(60) for future in quick] == list(range(9)) and not slow.done()
    release.set()
    assert slow.result(60)
    pool.close()


def test_an_idle_process_goes_before_a_thread():
    pool = Pool(4, [lambda task: "process"], Monitor())
    pool.join_in()
    assert {pool.take(number, lambda: "thread") for number in range(9)} == {"process"}
    pool.close()


def test_a_queued_task_runs_once_and_a_retried_one_again():
    pool, calls = threads(2), iter(range(9))
    pool.submit("task", calls.__next__)
    pool.submit("task", calls.__next__)
    assert [pool.take("task", calls.__next__) for _ in range(2)] == [0, 1]
    pool.close()


def test_no_task_starts_after_a_failure():
    monitor, calls = Monitor(), []
    pool = threads(1, monitor)
    pool.submit("bad", lambda: 1 / 0)
    with pytest.raises(ShardmillError, match="stopped"):
        pool.take("next", lambda: calls.append(1))
    assert isinstance(monitor.failure, ZeroDivisionError) and not calls
    pool.close()


def test_closing_leaves_nobody_waiting():
    pool, release = threads(1), threading.Event()
    pool.submit("running", lambda: release.wait(60))
    queued = pool.submit("queued", int)
    pool.close()
    release.set()
    with pytest.raises(CancelledError):
        queued.result(60)


@pytest.mark.parametrize(
    "workers, first, last", [(None, 32, 32), (1, 128, 32), (2, 128, 32), (8, 64, 32), (64, 32, 32)]
)
def test_tasks_hold_each_piece_once_and_shrink_towards_the_end(workers, first, last):
    source = Input(0, (File("a", 4096 * MB, ""),))
    pieces = [Piece(source, at, at + 1, at, 32 * MB) for at in range(128)]
    tasks = Job(None, None, 32 * MB, 4096 * MB, workers).group(pieces[::-1])
    assert [piece for task in tasks for piece in task.pieces] == pieces
    sizes = [task.size // MB for task in tasks]
    assert (sizes[0], sizes[-1]) == (first, last) and sizes == sorted(sizes, reverse=True)
