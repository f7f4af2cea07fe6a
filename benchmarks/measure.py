"""Time and peak memory of whole processes."""

import compileall
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
import yaml

ROOT = Path(__file__).resolve().parent.parent
WORK = ROOT / "build" / "bench"

# Linux counts a parent's peak memory toward its child's, so a tiny process does the launching.
_LAUNCHER = """
import os, sys, time
if cores := int(sys.argv[2]):
    os.environ["POLARS_MAX_THREADS"] = str(cores)
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawn(sys.argv[3], sys.argv[3:], os.environ), 0)
with open(sys.argv[1], "w") as file:
    print(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss, file=file)
sys.exit(os.waitstatus_to_exitcode(status))
"""
_MAXRSS_BYTES = 1 if sys.platform == "darwin" else 1024
_WATCH_SECONDS = 0.2


class ProcessFailed(SystemExit):
    """A measured process failed. Unless it is caught, this ends the benchmark with its message."""


@dataclass
class Measurement:
    seconds: float
    cpu_seconds: float
    peak_mb: float  # Resident, in millions of bytes.
    stages: dict[str, float] = field(default_factory=dict)  # Seconds; for shardmill jobs only.

    def __str__(self) -> str:
        return f"{self.seconds:7.2f} s {self.cpu_seconds:7.2f} s CPU {self.peak_mb:6,.0f} MB"


def compile_code() -> None:
    """Compile this checkout's bytecode, as the installer did the peers', and then its kernels."""
    for package in ("shardmill", "benchmarks"):
        compileall.compile_dir(ROOT / package, quiet=1)
    run_python("-m", "shardmill", "compile")


def run_python(
    *arguments: object, cores: int | None = None, python: object = sys.executable
) -> tuple[Measurement, str]:
    """Run Python in a new process, and return its cost and what it printed.

    With `cores`, it may use only so many, and its memory is the sum of all its processes' peaks.
    """
    command = list(map(str, [python, *arguments]))
    with tempfile.NamedTemporaryFile("r") as figures:
        launch = [sys.executable, "-S", "-c", _LAUNCHER, figures.name, str(cores or 0), *command]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with psutil.Popen(launch, cwd=ROOT, text=True, **pipes) as process:
            printed, errors, total = _watch(process) if cores else (*process.communicate(), 0)
        if process.returncode:
            last_lines = "\n".join(errors.splitlines()[-20:]) or printed
            raise ProcessFailed(f"{' '.join(command)} failed:\n{last_lines}")
        seconds, cpu_seconds, peak = map(float, figures.read().split())
    return Measurement(seconds, cpu_seconds, max(peak * _MAXRSS_BYTES, total) / 1e6), printed


def _watch(launcher: psutil.Popen) -> tuple[str, str, int]:
    """A process's two outputs, and the sum of the peak memory of each process in its tree."""
    peaks: dict[int, int] = {}
    while True:
        with suppress(subprocess.TimeoutExpired):
            return *launcher.communicate(timeout=_WATCH_SECONDS), sum(peaks.values())
        with suppress(psutil.NoSuchProcess):
            for child in launcher.children(recursive=True):
                peaks[child.pid] = max(peaks.get(child.pid, 0), child.memory_info().rss)


def save_spec(spec: dict[str, Any]) -> Path:
    """Write a spec's file beside its output."""
    spec_file = Path(spec["output"]["path"]).with_suffix(".yaml")
    spec_file.write_text(yaml.safe_dump(spec, sort_keys=False))
    return spec_file


def run_job(spec: dict[str, Any], *, workers: int = 1, cores: int | None = None) -> Measurement:
    """Time `shardmill run`, from an empty output folder."""
    clear_output(Path(spec["output"]["path"]))
    command = "-m", "shardmill", "run", save_spec(spec), "--workers", workers, "--json"
    cost, printed = run_python(*command, cores=cores)
    cost.stages = json.loads(printed)["seconds"]
    return cost


def run_peer(peer: str, workload: str, folder: Path) -> Measurement:
    """Time a peer that reads `folder/raw` and writes `folder/<peer>`."""
    clear_output(folder / peer)
    return run_python("-m", f"benchmarks.peers.{peer}", workload, folder / "raw", folder / peer)[0]


def median(runs: list[Measurement]) -> Measurement:
    """The run of median time."""
    middle = statistics.median_high(run.seconds for run in runs)
    return next(run for run in runs if run.seconds == middle)


def clear_output(out: Path) -> None:
    """Delete an output, and read the inputs beside it into the page cache."""
    shutil.rmtree(out, ignore_errors=True)
    os.sync()  # Or this run would pay for the writes of the one before.
    for path in out.parent.glob("raw/*"):  # A virtual machine may drop idle pages from its cache.
        with path.open("rb") as file:
            while file.read(1 << 20):
                pass
