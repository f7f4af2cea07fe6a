import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest

import shardmill
from shardmill import DataError, ShardmillError, cli, runners
from shardmill.etl import passes, spec_file
from shardmill.etl.progress import Monitor
from shardmill.runners import run_watched
from shardmill.runners.local import processes
from shardmill.runners.local import runner as local
from shardmill.runners.local import tuning as startup
from shardmill.runners.local.processes import WorkerProcess
from tests.jobs import read_split


@pytest.fixture
def handed_over(monkeypatch, small_pieces):
    """Even a small job starts processes. Gives the steps that they were handed."""
    steps, call = [], WorkerProcess.call

    def noting(worker, run, task):
        steps.append(task.func.__name__)
        return call(worker, run, task)

    monkeypatch.setattr(local, "_PROCESS_BYTES", 1)
    monkeypatch.setattr(WorkerProcess, "call", noting)
    return steps


def workers_of(pid):
    children = psutil.Process(pid).children()
    return [one for one in children if "runners.local.worker" in str(one.as_dict(["cmdline"]))]


def test_processes_give_the_same_records_and_report_progress(flights, tmp_path, handed_over):
    seen = []
    outcome = run_watched(flights.copy_to(tmp_path), Monitor(seen.append), workers=3)
    flights.assert_written(tmp_path)
    assert set(handed_over) == {"cut", "summarise", "_visit", "write_spilled"}
    written = sum(outcome.manifest.rows.written.values())
    last = {progress.stage: progress for progress in seen}
    for stage in ("fit 1", "apply", "write"):
        assert (last[stage].rows, last[stage].done) == (written, last[stage].total)
    assert workers_of(os.getpid()) == []


def test_processes_read_and_write_gcs(flights, gcs, handed_over):
    shardmill.run(flights.copy_to(gcs.root), workers=2)
    flights.assert_written(gcs.root)
    assert "write_spilled" in handed_over


def test_large_statistics_are_not_copied_to_each_process(
    flights, tmp_path, handed_over, monkeypatch
):
    monkeypatch.setattr(passes, "_COPIED_STATISTICS_BYTES", 100)
    shardmill.run(flights.copy_to(tmp_path), workers=2)
    flights.assert_written(tmp_path)
    assert set(handed_over) == {"cut", "summarise"}


def test_bad_data_in_a_process_is_named(tmp_path, handed_over):
    np.save(tmp_path / "a.npy", [1.0, np.nan])
    spec = {
        "source": {"files": f"{tmp_path}/a.npy"},
        "split": {"by": "x", "fractions": {"train": 0.5, "val": 0.5}},
        "output": {"path": tmp_path / "out"},
    }
    with pytest.raises(DataError, match=r"a\.npy.*record 1.*missing split key") as raised:
        shardmill.run(spec, workers=2)
    assert "In a worker process" in raised.value.__notes__[0]
    assert not (tmp_path / "out").exists()


def test_a_killed_process_fails_the_run_and_leaves_nothing(flights, tmp_path, handed_over):
    def kill_in_apply(progress):
        for worker in workers_of(os.getpid()) if progress.stage == "apply" else ():
            worker.kill()

    spec = flights.copy_to(tmp_path)
    with pytest.raises(ShardmillError, match=r"killed by signal 9.*--workers"):
        run_watched(spec, Monitor(kill_in_apply), workers=2)
    assert not (tmp_path / "out/flights").exists()
    shardmill.run(spec, workers=1)
    flights.assert_written(tmp_path)


@pytest.mark.parametrize("features, stage", [({"y": "z_score(x)"}, "fit 1"), ({"y": "x"}, "apply")])
def test_the_first_pass_runs_once_and_without_waiting_for_beam(
    tmp_path, handed_over, monkeypatch, features, stage
):
    x = np.arange(40_000, dtype=np.float32)
    np.save(tmp_path / "a.npy", x)
    seen, has_finished = [], threading.Event()

    def note(progress):
        seen.append(progress)
        if progress.stage == stage and 0 < progress.total == progress.done:
            has_finished.set()

    def slow_import(needs_beam):
        assert has_finished.wait(120)

    monkeypatch.setattr(startup, "finish", slow_import)
    source, output = {"files": f"{tmp_path}/a.npy"}, {"path": tmp_path / "out"}
    run_watched(
        {"source": source, "features": features, "output": output}, Monitor(note), workers=2
    )
    rows = [progress.rows for progress in seen if progress.stage == stage]
    assert rows == sorted(rows) and rows[-1] == len(x)
    expected = (x - x.mean()) / x.std() if stage == "fit 1" else x
    assert sorted(read_split(tmp_path / "out", "train").y) == pytest.approx(expected, abs=1e-5)


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs `shardmill run` on a small job. Gives the exit code, and the worker processes that
    there were when the runner was chosen, when the spec was read, and when Beam was needed."""
    np.save(tmp_path / "a.npy", [1.0, 2.0])
    spec, alive = tmp_path / "spec.yaml", []

    def noting(function):
        def call(*arguments, **options):
            alive.append([worker.pid for worker in workers_of(os.getpid())])
            return function(*arguments, **options)

        return call

    def run(*flags, text="source: {files: a.npy}\noutput: {path: out}"):
        spec.write_text(text)
        monkeypatch.setattr(sys, "argv", ["shardmill", "run", str(spec), *flags])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        assert workers_of(os.getpid()) == []
        return ended.value.code, alive

    monkeypatch.setattr(processes, "cores", lambda: 2)
    monkeypatch.setattr(startup, "own_process", nullcontext)
    for module, name in ((runners, "_choose"), (spec_file, "open_spec"), (startup, "finish")):
        monkeypatch.setattr(module, name, noting(getattr(module, name)))
    return run


def test_a_large_job_uses_the_spare_process(command, handed_over):
    code, (early, *later) = command("--workers=2")
    assert (code, len(early), later) == (0, 1, [early, early])
    assert "cut" in handed_over


@pytest.mark.parametrize(
    "flags, code, counts",
    [
        (["--workers=8"], 0, [1, 1, 0]),
        (["--workers=1"], 0, [1, 0, 0]),
        (["--workers=0"], 2, []),
        (["--runner=FnApiRunner"], 0, [1, 0]),
    ],
)
def test_the_spare_process_is_stopped_once_it_is_not_needed(command, flags, code, counts):
    ended, alive = command(*flags)
    assert (ended, list(map(len, alive))) == (code, counts)


def test_a_bad_spec_stops_the_spare_process(command):
    code, alive = command("--workers=2", text="sauce: 1")
    assert (code, list(map(len, alive))) == (2, [1, 1])


def test_a_process_loads_neither_beam_nor_tensorflow():
    worker = WorkerProcess()
    try:
        assert worker.call("run", os.getpid) != os.getpid()
        loaded = worker.call("run", partial(eval, "set(__import__('sys').modules)"))
    finally:
        worker.kill()
    assert "shardmill.etl.steps.fitting" in loaded and not loaded & {"apache_beam", "tensorflow"}


# It has no `if __name__ == "__main__"`, and its worker is in the middle of a long task.
SCRIPT = """
import functools, time
from shardmill.runners.local.processes import WorkerProcess
worker = WorkerProcess()
worker.call("run", time.time)
print("started", flush=True)
worker.call("run", functools.partial(time.sleep, 600))
"""


def test_a_process_dies_with_its_launcher(tmp_path):
    Path(tmp_path, "script.py").write_text(SCRIPT)
    with subprocess.Popen([sys.executable, tmp_path / "script.py"], stdout=subprocess.PIPE) as run:
        assert run.stdout.readline() == b"started\n"
        assert len(workers_of(run.pid)) == 1
        time.sleep(0.1)
        run.send_signal(signal.SIGKILL)
        assert run.communicate(timeout=60)[0] == b""  # The worker holds the pipe while it lives.
