"""shardmill beside Polars on a look-up, an as-of join and a 7-day mean, at two sizes."""

import argparse
import json
import os
import shutil
from collections.abc import Callable
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

import shardmill
from benchmarks.etl import announce
from benchmarks.etl_report import Figures
from benchmarks.joins_workload import CASES, ITEMS, spec, write_inputs
from benchmarks.measure import (
    WORK,
    clear_output,
    compile_code,
    median,
    run_job,
    run_python,
)
from benchmarks.tables import at_least, at_most, print_table

COMPARED, WINDOWS = ("lookup", "as_of", "rolling"), ("short", "long")
EVENTS = 10_000_000
SPEED_TARGET, MEMORY_LIMIT, GROWTH_LIMIT = 0.5, 1000, 12
WHAT_RUNS = f"""
The look-up is into {ITEMS:,} rows, and the as-of join into one row for every ten events.
One user has half the events. Times are of whole processes, and memory is the sum of their peaks.
Polars scans the columns that it needs from the same Parquet files; runs `join`, `join_asof` or
`rolling_mean_by` over each user; shuffles the result in memory; and writes uncompressed Parquet,
having no TFRecord writer. It is told that the files are in time order, and does not check that a
look-up's keys are unique. shardmill assumes neither, shuffles on disk, and writes TFRecords."""


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.joins", description=__doc__)
    parser.add_argument("--events", type=int, default=EVENTS, help="and a tenth as many")
    parser.add_argument("--cores", type=int, default=2, help="for both; default: two")
    parser.add_argument("--repeats", type=int, default=1, help="of each; the median counts")
    parser.add_argument("--windows", action="store_true", help="also short and long windows")
    options = parser.parse_args()

    compile_code()
    figures: Figures = {"polars": version("polars"), **vars(options)}
    for size, folder in prepare(options.events).items():
        cases = COMPARED + WINDOWS if options.windows and size == "large" else COMPARED
        figures[size] = {
            case: measure(case, folder, options.cores, options.repeats) for case in cases
        }
        for output in ("out", "polars"):
            shutil.rmtree(folder / output)
    (saved := WORK / "joins.json").write_text(json.dumps(figures, indent=1) + "\n")
    print_report(figures)
    print(f"\nSaved in {os.path.relpath(saved)}")


def prepare(events: int = EVENTS) -> dict[str, Path]:
    return prepare_sizes("joins", write_inputs, events)


def prepare_sizes(name: str, write: Callable[[Path, int], None], events: int) -> dict[str, Path]:
    """The folders of a small and a large input, which are written unless they are there."""
    folders = {}
    for size, count in {"small": events // 10, "large": events}.items():
        folders[size] = WORK / f"{name}-{count}"
        write(folders[size], count)
    return folders


def measure(case: str, folder: Path, cores: int, repeats: int) -> Figures:
    """Both contenders in turns, or for a case that Polars does not run, only shardmill."""
    label, own, polars = f"{folder.name}, {CASES[case][0]}", [], []
    for _ in range(repeats):
        cost = run_job(spec(case, folder), workers=cores, cores=cores)
        own.append(announce(f"{label}: shardmill", cost))
        if case in COMPARED:
            clear_output(folder / "polars")
            peer = "-m", "benchmarks.peers.polars_joins", case, folder / "raw", folder / "polars"
            polars.append(announce(f"{label}: Polars", run_python(*peer, cores=cores)[0]))
    if not polars:
        return {"shardmill": asdict(median(own))}
    announce(f"{label}: outputs", check_outputs(folder))
    return {"shardmill": asdict(median(own)), "polars": asdict(median(polars))}


def check_outputs(folder: Path) -> str:
    """Compare every row, and raise if one differs."""
    own, polars = shardmill.read(folder / "out", "train"), pq.read_table(folder / "polars")
    orders = [table["event"].to_numpy().argsort() for table in (own, polars)]
    for name in polars.column_names:
        pair = (t[name].to_numpy()[order] for t, order in zip((own, polars), orders, strict=True))
        np.testing.assert_allclose(*pair, rtol=1e-5 * (name == "value"), err_msg=name)
    return f"equal in all {len(own):,} rows, {own['value'].null_count:,} of them unmatched"


def print_report(figures: Figures) -> None:
    small, large, events = figures["small"], figures["large"], figures["events"]
    columns = [
        polars_labels(figures),
        *(beside_polars(small[case], large[case]) for case in COMPARED),
    ]
    header = ["", *(CASES[case][0] for case in COMPARED)]
    print_table(f"Joins, on {figures['cores']} cores", header, list(zip(*columns, strict=True)))
    print(WHAT_RUNS)
    if not figures["windows"]:
        return
    short, long = (large[case]["shardmill"] for case in WINDOWS)
    print_table(
        f"length, row_mean and row_std of each user's last rows, {events:,} events",
        [*(CASES[case][0] for case in WINDOWS), "the longer takes"],
        [[_cost(short), _cost(long), at_most(long["seconds"] / short["seconds"], None)]],
    )


def polars_labels(figures: Figures) -> list[str]:
    """The labels of the cells that `beside_polars` gives."""
    names, events = ("shardmill", f"Polars {figures['polars']}"), figures["events"]
    labels = [f"{name}, {count:,} events" for count in (events // 10, events) for name in names]
    return [*labels, "speed-up", "shardmill's memory", "ten times the events take"]


def beside_polars(small: Figures, large: Figures) -> list[str]:
    """One case's costs at both sizes, and how they meet the targets."""
    costs = [size[name] for size in (small, large) for name in ("shardmill", "polars")]
    first, _, own, polars = costs
    return [
        *map(_cost, costs),
        at_least(polars["seconds"] / own["seconds"], SPEED_TARGET),
        at_most(own["peak_mb"], MEMORY_LIMIT, " MB"),
        at_most(own["seconds"] / first["seconds"], GROWTH_LIMIT),
    ]


def _cost(cost: Figures) -> str:
    return f"{cost['seconds']:.1f} s, {cost['peak_mb']:,.0f} MB"


if __name__ == "__main__":
    main()
