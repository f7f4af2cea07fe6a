"""The memory of the keyed job with a new key in every row. The in-memory script is its oracle."""

import argparse
import shutil
from pathlib import Path

from benchmarks import scale_cases, workloads
from benchmarks.etl import announce
from benchmarks.measure import (
    WORK,
    compile_code,
    median,
    run_job,
    run_peer,
    run_python,
)
from benchmarks.tables import at_most, print_table

CASE = scale_cases.CASES["keys"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.keys", description=__doc__)
    parser.add_argument("--keys", type=int, default=CASE.size, help="default: five million")
    parser.add_argument("--repeats", type=int, default=1, help="the median counts")
    options = parser.parse_args()

    compile_code()
    folder, title = prepare(options.keys), f"{options.keys:,} keys"
    spec = workloads.spec("keyed", folder)
    cost = median([announce(f"{title}: shardmill", run_job(spec)) for _ in range(options.repeats)])
    row = [f"{cost.seconds:.1f} s", at_most(cost.peak_mb, CASE.peak_mb_limit, " MB")]
    print_table(f"{title}, one worker", ["time", "peak memory"], [row])
    print()
    announce(f"{title}: in-memory script", run_peer("in_memory", "keyed", folder))
    _, verdict = run_python("-m", "benchmarks.agreement", "keyed", folder, "in_memory")
    announce(f"{title}: outputs", verdict.strip())
    for output in ("out", "in_memory"):
        shutil.rmtree(folder / output)


def prepare(keys: int = CASE.size) -> Path:
    folder = WORK / f"keys-{keys}"
    if not (done := folder / "written").exists():
        CASE.prepare(folder, keys)
        done.touch()
    return folder


if __name__ == "__main__":
    main()
