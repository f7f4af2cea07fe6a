"""What a job's tasks allow on more cores than this machine has, worked out from a trace.

The figures are an upper bound: they leave out start-up, and take memory and the disk to keep up.
"""

import argparse
import heapq
import json
import shutil
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from benchmarks import clicks, clicks_workload
from benchmarks.etl import announce
from benchmarks.measure import clear_output, compile_code, run_python, save_spec
from benchmarks.tables import at_least, print_table

CORES = (1, 16, 64)
TARGETS = {16: 10}  # Speed-ups, by cores.


@dataclass
class Round:
    """Tasks that are handed out together. All must end before the next round begins."""

    stage: str
    workers: int  # How many processes the job is granted, the launcher included.
    tasks: list[float]  # Seconds.
    launcher: list[float]  # The launcher's seconds after it gets each task's results, in order.

    @property
    def work(self) -> float:
        return sum(self.tasks) + sum(self.launcher)

    def replay(self) -> tuple[float, float]:
        """The round's seconds, and those of them in which only one worker is busy.

        Each task goes to the worker that is free first, as in the pool.
        """
        if self.workers == 1:
            return self.work, self.work
        free, clock, busy = [0.0] * self.workers, 0.0, []
        for task, launcher in zip(self.tasks, self.launcher, strict=True):
            start = heapq.heapreplace(free, free[0] + task)
            taken = max(clock, start + task)
            clock = taken + launcher
            busy += [(start, start + task), (taken, clock)]
        moments = sorted({moment for span in busy for moment in span})
        alone = sum(
            stop - start
            for start, stop in pairwise(moments)
            if sum(first <= start < last for first, last in busy) == 1
        )
        return clock, alone


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.many_cores", description=__doc__)
    parser.add_argument("--format", choices=clicks_workload.FORMATS, default="parquet")
    parser.add_argument("--rows", type=int, default=clicks.ROWS, help="default: ten million")
    parser.add_argument("--repeats", type=int, default=1, help="of each; the median counts")
    options = parser.parse_args()

    compile_code()
    folder = clicks.prepare(options.format, options.rows)
    traces = {}
    for cores in CORES:
        runs = sorted((record(folder, cores) for _ in range(options.repeats)), key=_replayed)
        traces[cores] = runs[len(runs) // 2]
    _, verdict = run_python("-m", "benchmarks.clicks_oracle", folder, "--no-polars")
    announce(f"the output of {CORES[-1]} workers", verdict.strip())
    shutil.rmtree(folder / "out")
    title = f"Clicks, {options.rows:,} rows of {clicks_workload.FORMATS[options.format]}"
    print_report(f"{title}: what the tasks allow, start-up aside", traces)


def record(folder: Path, cores: int) -> list[Round]:
    """The trace of the clicks job, which is also saved beside its input."""
    clear_output(folder / "out")
    spec_file = save_spec(clicks_workload.spec(folder))
    _, printed = run_python("-m", "benchmarks.tracing", spec_file, cores, cores=1)
    (folder / f"trace-{cores}.json").write_text(printed)
    rounds = [Round(**fields) for fields in json.loads(printed)]
    announce(f"the tasks of {cores} workers", f"{_replayed(rounds):7.2f} s")
    return rounds


def print_report(title: str, traces: dict[int, list[Round]]) -> None:
    """A column for each trace. Speed-ups are over one worker's own tasks, which are fewer."""
    columns = []
    for cores, rounds in traces.items():
        stages = Counter[str]()
        for traced in rounds:
            stages[traced.stage] += traced.replay()[0]
        speed_up = _replayed(traces[1]) / _replayed(rounds)
        cells = {
            "processes granted": str(rounds[0].workers),
            "tasks in each round": ", ".join(str(len(traced.tasks)) for traced in rounds),
            "all work": f"{sum(traced.work for traced in rounds):.1f} s",
            **{stage: f"{seconds:.2f} s" for stage, seconds in stages.items()},
            "time": f"{_replayed(rounds):.2f} s",
            "only one worker can be busy": f"{sum(traced.replay()[1] for traced in rounds):.2f} s",
            "speed-up": at_least(speed_up, TARGETS.get(cores)),
        }
        columns.append(cells)
    rows = [[label, *(cells[label] for cells in columns)] for label in columns[0]]
    print_table(title, ["cores", *map(str, traces)], rows)


def _replayed(rounds: list[Round]) -> float:
    return sum(traced.replay()[0] for traced in rounds)


if __name__ == "__main__":
    main()
