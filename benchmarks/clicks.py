"""shardmill beside Polars on click logs, from Parquet and TSV, on one core and on two."""

import argparse
import json
import os
import shutil
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

from benchmarks import clicks_workload
from benchmarks.clicks_workload import FORMATS
from benchmarks.etl import REPEATS, announce
from benchmarks.etl_report import Figures
from benchmarks.measure import (
    WORK,
    clear_output,
    compile_code,
    median,
    run_job,
    run_python,
)
from benchmarks.tables import at_least, print_table

ROWS, CORES = 10_000_000, (1, 2)
# Polars's time and memory, divided by shardmill's. The targets hold from `ROWS` on.
SPEED_TARGET, MEMORY_TARGET = 1.25, 5


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.clicks", description=__doc__)
    parser.add_argument("--format", choices=FORMATS, help="only this one")
    parser.add_argument("--rows", type=int, default=ROWS, help="default: ten million")
    parser.add_argument("--repeats", type=int, default=REPEATS, help="of each; the median counts")
    options = parser.parse_args()

    compile_code()
    runs = []
    for suffix in [options.format] if options.format else FORMATS:
        folder = prepare(suffix, options.rows)
        runs += [measure(suffix, folder, cores, options.repeats) for cores in CORES]
        _, verdict = run_python("-m", "benchmarks.clicks_oracle", folder)
        announce(f"clicks, {FORMATS[suffix]}: outputs", verdict.strip())
        for output in ("out", "polars"):
            shutil.rmtree(folder / output)
    figures = {"rows": options.rows, "polars": version("polars"), "runs": runs}
    saved = WORK / "-".join(filter(None, ["clicks", str(options.rows), options.format]))
    saved.with_suffix(".json").write_text(json.dumps(figures, indent=1) + "\n")
    print_report(figures)
    print(f"\nSaved in {os.path.relpath(saved)}.json")


def prepare(suffix: str, rows: int) -> Path:
    clicks_workload.write_inputs(suffix, folder := WORK / f"clicks-{suffix}-{rows}", rows)
    return folder


def prepare_all(rows: int = ROWS) -> None:
    for suffix in FORMATS:
        prepare(suffix, rows)


def measure(suffix: str, folder: Path, cores: int, repeats: int) -> Figures:
    """Both contenders, in turns, so that a slow minute of the machine hits them alike."""
    label, own, polars = f"clicks, {_heading(suffix, cores)}", [], []
    for _ in range(repeats):
        cost = run_job(clicks_workload.spec(folder), workers=cores, cores=cores)
        own.append(announce(f"{label}: shardmill", cost))
        clear_output(folder / "polars")
        peer = "-m", "benchmarks.peers.polars_clicks", folder / "raw", folder / "polars"
        polars.append(announce(f"{label}: Polars", run_python(*peer, cores=cores)[0]))
    costs = {"shardmill": asdict(median(own)), "polars": asdict(median(polars))}
    for contender, output in {"shardmill": "out", "polars": "polars"}.items():
        written = sum(path.stat().st_size for path in (folder / output).rglob("*"))
        costs[contender]["output_mb"] = written / 1e6
    return {"format": suffix, "cores": cores, **costs}


def print_report(figures: Figures) -> None:
    labels = ["shardmill", f"Polars {figures['polars']}", "speed-up", "times less memory"]
    targets = (SPEED_TARGET, MEMORY_TARGET) if figures["rows"] >= ROWS else (None, None)
    columns = [[*labels, "the outputs' sizes", "shardmill's stages"]]
    for run in figures["runs"]:
        own, polars = run["shardmill"], run["polars"]
        columns.append(
            [
                *(f"{cost['seconds']:.1f} s, {cost['peak_mb']:,.0f} MB" for cost in (own, polars)),
                at_least(polars["seconds"] / own["seconds"], targets[0]),
                at_least(polars["peak_mb"] / own["peak_mb"], targets[1]),
                f"{own['output_mb']:,.0f} and {polars['output_mb']:,.0f} MB",
                ", ".join(f"{seconds:.1f}" for seconds in own["stages"].values()) + " s",
            ]
        )
    header = ["", *(_heading(run["format"], run["cores"]) for run in figures["runs"])]
    print_table(f"Clicks, {figures['rows']:,} rows", header, list(zip(*columns, strict=True)))


def _heading(suffix: str, cores: int) -> str:
    return f"{FORMATS[suffix]}, {cores} {'core' if cores == 1 else 'cores'}"


if __name__ == "__main__":
    main()
