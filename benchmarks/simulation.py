"""What a cluster's job asks of its workers, for a made-up listing of 1M files and 10 TB.

The planning steps are the real ones, and each runs in a process of its own. One task really runs,
on rows of a benchmark workload, and what it sends stands for every task's.
"""

import argparse
import pickle
import resource
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from pathlib import Path
from typing import Any

import apache_beam as beam

from benchmarks import workloads
from benchmarks.tables import print_table
from shardmill.dataset.commit.destination import Destination, new_run
from shardmill.etl.beam.pipeline import build
from shardmill.etl.beam.stages import SENDERS_AT_ONCE, Workers
from shardmill.etl.exchange.exchange import Sent
from shardmill.etl.exchange.shuffle import ShuffleExchange, WorkerDisk
from shardmill.etl.fit import statistics
from shardmill.etl.job import Job, StagedJob
from shardmill.etl.plan import make_plan
from shardmill.etl.progress import unwatched
from shardmill.etl.read import cutting
from shardmill.etl.spec_files import open_spec
from shardmill.etl.tasks import TaskSizes
from shardmill.etl.write import features
from shardmill.io.formats.format import Input, Piece
from shardmill.io.storage.scratch import Scratch
from shardmill.runners.remote import RemoteRunner

ROW_BYTES = {"dense": 512, "keyed": 204}
DISK = WorkerDisk(25, cores=4)
DISK_RATES = {"pd-ssd": 240e6, "pd-standard": 3e6}  # Bytes a second, as Google rates that size.


@dataclass(frozen=True)
class Scenario:
    workload: str
    folder: Path
    files: int
    size: int
    task_bytes: int = RemoteRunner.piece_bytes

    def stage(self, is_made_up: bool) -> StagedJob:
        with open_spec(workloads.spec(self.workload, self.folder)) as spec:
            plan, inputs = make_plan(spec)
        if is_made_up:
            like = replace(inputs[0].files[0], size=self.size // self.files)
            paths = (f"gs://a-bucket/raw/part-{number:07}" for number in range(self.files))
            inputs = [Input(at, (replace(like, path=path),)) for at, path in enumerate(paths)]
        destination = Destination(spec.output.path, new_run())
        exchange = ShuffleExchange(Scratch(destination.scratch), DISK)
        size = sum(listed.size for listed in inputs)
        task_bytes = self.task_bytes if is_made_up else 2 * size
        sizes = TaskSizes(task_bytes, task_bytes)
        return Job(plan, destination, "", exchange, sizes, size).stage(inputs)


def write_sample(scenario: Scenario) -> None:
    rows = scenario.task_bytes // ROW_BYTES[scenario.workload]
    workloads.write_inputs(scenario.workload, scenario.folder, rows)


def launch(scenario: Scenario) -> tuple[StagedJob, int]:
    """The job, and the bytes of its graph."""
    staged, pipeline = scenario.stage(is_made_up=True), beam.Pipeline()
    build(pipeline | beam.Impulse(), staged, Workers())
    return staged, pipeline.to_runner_api().ByteSize()


def make_tasks(staged: StagedJob) -> tuple[int, int]:
    """How many tasks there are, and the largest element. A made-up file is one piece."""
    job, cuts = staged.load(), []
    for task in cutting.cut_tasks(job):
        table, inputs = task.work.load()
        pieces = [Piece(listed, 0, listed.size, 0, listed.size) for listed, _ in inputs]
        cuts += [(table, some) for some in cutting.few_at_a_time(pieces)]
    cutting.save_tasks(job, cuts)
    return len(cutting.read_tasks(job)), max(map(size_of, cuts))


def run_one_task(scenario: Scenario) -> tuple[tuple[Sent, int], int]:
    """What a real task sends, its bytes of input, and its largest element."""
    job = scenario.stage(is_made_up=False).load()
    cuts = [cut for task in cutting.cut_tasks(job) for cut in cutting.cut(job, task, unwatched)]
    cutting.save_tasks(job, cuts)
    (task,) = cutting.read_tasks(job)
    subtotals = list(statistics.summarise(job, task, unwatched, phase=0))
    tables = {
        at: subtotal.held.analyzer.conclude(subtotal.held.total()) for at, subtotal in subtotals
    }
    arranged = {at: subtotal.held.analyzer.arrange(tables[at]) for at, subtotal in subtotals}
    job.statistics.end_phase(0, [job.statistics.save(arranged)])
    ((_, sent),) = features.apply_and_pack(job, task, unwatched)
    return (sent, task.size), max(map(size_of, [*subtotals, sent]))


def plan_shards(staged: StagedJob, sent: Sent, tasks: int) -> tuple[dict[str, Any], int]:
    """Plan the exchange of so many tasks' rows."""
    job, group = staged.load(), reduce(add, (copy_of(sent) for _ in range(SENDERS_AT_ONCE)))
    whole, rest = divmod(tasks, SENDERS_AT_ONCE)
    total = reduce(add, map(copy_of, [group] * whole + [sent] * rest))
    ranges = features.writer_ranges(job, total.facts)
    items = job.exchange.dispatch(total.spills, ranges)
    splits = total.facts.census.splits
    row_bytes = {name: split.spill_bytes / split.rows for name, split in splits.items()}
    figures = {
        "items": items[: len(sent.spills)],
        "rows": total.facts.census.rows,
        "shards": sum(len(writer.purpose.shards) for writer in ranges),
        "writers": len(ranges),
        "disk": max(writer.purpose.given_rows * row_bytes[writer.lane] for writer in ranges),
        "spilled": sum(split.spill_bytes for split in splits.values()),
    }
    return figures, max(map(size_of, [group, *items]))


def route(staged: StagedJob, items: list[Any]) -> tuple[int, int]:
    """The bytes that one task's spills put into the shuffle."""
    sizes = [size_of(element) for item in items for element in staged.exchange.route(item)]
    return sum(sizes), max(sizes)


def simulate(scenario: Scenario, run: Callable[..., tuple[Any, int]]) -> dict[str, float]:
    """`run` calls a step, which returns its result and the bytes of its largest element."""
    write_sample(scenario)
    staged, graph = run(launch, scenario)
    tasks, cut = run(make_tasks, staged)
    (sent, sample_bytes), summary = run(run_one_task, scenario)
    samples = round(scenario.size / sample_bytes)
    planned, group = run(plan_shards, staged, sent, samples)
    routed, part = run(route, staged, planned["items"])
    return {
        "graph, kB": graph / 1e3,
        "tasks": tasks,
        "rows written, millions": planned["rows"] / 1e6,
        "shards": planned["shards"],
        "writers": planned["writers"],
        "largest element, kB": max(cut, summary, group, part) / 1e3,
        "most on disk for one writer, MB": planned["disk"] / 1e6,
        "spills in scratch, GB": planned["spilled"] / 1e9,
        "shuffled, GB": routed * samples / 1e9,
        # A writer writes all that it is given to its disk, and reads it back.
        **{
            f"machine-hours of {kind}": 2 * routed * samples / rate / 3600
            for kind, rate in DISK_RATES.items()
        },
    }


def size_of(element: Any) -> int:
    return len(pickle.dumps(element, 5))


def copy_of(sent: Sent) -> Sent:
    """As another worker would have sent it, sharing no memory."""
    return pickle.loads(pickle.dumps(sent, 5))


def with_peak_mb(step: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    result, peak = step(*arguments), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return result, peak / (1e6 if sys.platform == "darwin" else 1e3)


def measure(scenario: Scenario) -> dict[str, float]:
    peaks = {}

    def run(step: Callable[..., Any], *arguments: Any) -> Any:
        with ProcessPoolExecutor(1, max_tasks_per_child=1) as process:
            result, peak = process.submit(with_peak_mb, step, *arguments).result()
        peaks[f"memory to {step.__name__.replace('_', ' ')}, MB"] = peak
        return result

    return simulate(scenario, run) | peaks


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.simulation", description=__doc__)
    parser.add_argument("--files", type=int, default=1_000_000)
    parser.add_argument("--terabytes", type=float, default=10)
    options, results = parser.parse_args(), []
    for workload in ROW_BYTES:
        with tempfile.TemporaryDirectory() as folder:
            size = round(options.terabytes * 1e12)
            results.append(measure(Scenario(workload, Path(folder), options.files, size)))
    rows = [[name, *(f"{result[name]:,.0f}" for result in results)] for name in results[0]]
    print_table(f"{options.files:,} files, {options.terabytes:g} TB", ["", *ROW_BYTES], rows)


if __name__ == "__main__":
    main()
