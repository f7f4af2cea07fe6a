"""Time and peak memory of whole processes."""

import compileall
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

ROOT = Path(__file__).resolve().parent.parent
WORK = ROOT / "build" / "bench"

# Linux counts a parent's peak memory toward its child's, so a tiny process does the launching.
_LAUNCHER = """
import os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawn(sys.argv[2], sys.argv[2:], os.environ), 0)
with open(sys.argv[1], "w") as file:
    print(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss, file=file)
sys.exit(os.waitstatus_to_exitcode(status))
"""
_MAXRSS_BYTES = 1 if sys.platform == "darwin" else 1024


class ProcessFailed(Exception):
    pass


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
    run_python("-c", "from shardmill.core.kernels.compiler import compile_all; compile_all()")


def run_python(*arguments: object) -> tuple[Measurement, str]:
    """Run Python in a new process, and return its cost and what it printed."""
    command = [sys.executable, *map(str, arguments)]
    with tempfile.NamedTemporaryFile("r") as figures:
        launch = [sys.executable, "-S", "-c", _LAUNCHER, figures.name, *command]
        process = subprocess.run(launch, cwd=ROOT, capture_output=True, text=True)
        if process.returncode:
            last_lines = "\n".join(process.stderr.splitlines()[-20:]) or process.stdout
            raise ProcessFailed(f"{' '.join(command)} failed:\n{last_lines}")
        seconds, cpu_seconds, peak = map(float, figures.read().split())
    return Measurement(seconds, cpu_seconds, peak * _MAXRSS_BYTES / 1e6), process.stdout


def run_job(spec: dict[str, Any], *, workers: int = 1) -> Measurement:
    """Time `shardmill run`, from an empty output folder."""
    out = Path(spec["output"]["path"])
    spec_file = out.with_suffix(".yaml")
    spec_file.write_text(yaml.safe_dump(spec, sort_keys=False))
    _prepare(out)
    cost, printed = run_python("-m", "shardmill", "run", spec_file, "--workers", workers, "--json")
    cost.stages = json.loads(printed)["seconds"]
    return cost


def run_peer(peer: str, workload: str, folder: Path) -> Measurement:
    """Time a peer that reads `folder/raw` and writes `folder/<peer>`."""
    _prepare(folder / peer)
    return run_python("-m", f"benchmarks.peers.{peer}", workload, folder / "raw", folder / peer)[0]


def median(runs: list[Measurement]) -> Measurement:
    """The run of median time."""
    middle = statistics.median_high(run.seconds for run in runs)
    return next(run for run in runs if run.seconds == middle)


def _prepare(out: Path) -> None:
    shutil.rmtree(out, ignore_errors=True)
    os.sync()  # Or this run would pay for the writes of the one before.
    for path in out.parent.glob("raw/*"):  # A virtual machine may drop idle pages from its cache.
        with path.open("rb") as file:
            while file.read(1 << 20):
                pass
