"""shardmill beside Polars on a daily total with its gaps filled, at two sizes."""

import argparse
import json
import os
import shutil
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

import shardmill
from benchmarks.etl import announce
from benchmarks.etl_report import Figures
from benchmarks.joins import EVENTS, beside_polars, polars_labels, prepare_sizes
from benchmarks.joins_workload import FILE_ROWS, times_in_a_year, write_table
from benchmarks.measure import (
    WORK,
    clear_output,
    compile_code,
    median,
    run_job,
    run_python,
)
from benchmarks.tables import print_table

SHOPS, EVENTS_A_SERIES = 50, 1_000
WHAT_RUNS = f"""
A series is a shop and an item, and there is one for every {EVENTS_A_SERIES:,} events of a year.
Times are of whole processes, and memory is the sum of their peaks. Polars scans the same Parquet
files, runs `group_by`, joins the result to each series' days, shuffles it in memory, and writes
uncompressed Parquet, having no TFRecord writer. shardmill shuffles on disk, and writes
TFRecords."""


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.grouping", description=__doc__)
    parser.add_argument("--events", type=int, default=EVENTS, help="and a tenth as many")
    parser.add_argument("--cores", type=int, default=2, help="for both; default: two")
    parser.add_argument("--repeats", type=int, default=1, help="of each; the median counts")
    options = parser.parse_args()

    compile_code()
    figures: Figures = {"polars": version("polars"), **vars(options)}
    for size, folder in prepare(options.events).items():
        figures[size] = measure(folder, options.cores, options.repeats)
        for output in ("out", "polars"):
            shutil.rmtree(folder / output)
    (saved := WORK / "grouping.json").write_text(json.dumps(figures, indent=1) + "\n")
    columns = polars_labels(figures), beside_polars(figures["small"], figures["large"])
    rows = list(zip(*columns, strict=True))
    print_table(f"Grouping, on {options.cores} cores", ["", "Daily total"], rows)
    print(f"{WHAT_RUNS}\n\nSaved in {os.path.relpath(saved)}")


def prepare(events: int = EVENTS) -> dict[str, Path]:
    return prepare_sizes("grouping", write_inputs, events)


def write_inputs(folder: Path, events: int) -> None:
    """A year of sales in time order. Some series sell far more than others, as in a real shop."""
    if (done := folder / "written").exists():
        return
    rng = np.random.default_rng(0)
    rates = rng.lognormal(0, 1.5, max(events // EVENTS_A_SERIES, 1))
    shops = np.array([f"shop-{number}" for number in range(SHOPS)])
    for number, first in enumerate(range(0, events, FILE_ROWS)):
        count = min(FILE_ROWS, events - first)
        series = rng.choice(len(rates), count, p=rates / rates.sum())
        write_table(
            folder,
            f"events-{number:03}",
            time=times_in_a_year(rng, first, count, events),
            shop=shops[series % SHOPS],
            item=series // SHOPS,
            amount=rng.gamma(2, 20, count).round(2),
        )
    done.touch()


def spec(folder: Path) -> dict[str, Any]:
    columns = {"sales": "row_sum(amount)", "events": "length(amount)"}
    group = {"by": ["shop", "item"], "time": "time", "every": "1d", "columns": columns}
    return {
        "source": {"files": f"{folder}/raw/events-*.parquet", "steps": [{"group": group}]},
        "features": {
            "shop": "shop",
            "item": "item",
            "day": 'time // duration("1d")',
            "sales": 'cast(sales, "float32")',
            "events": "events",
        },
        "output": {"path": str(folder / "out")},
    }


def measure(folder: Path, cores: int, repeats: int) -> Figures:
    """Both contenders in turns."""
    own, polars = [], []
    for _ in range(repeats):
        cost = run_job(spec(folder), workers=cores, cores=cores)
        own.append(announce(f"{folder.name}: shardmill", cost))
        clear_output(folder / "polars")
        peer = "-m", "benchmarks.peers.polars_grouping", folder / "raw", folder / "polars"
        polars.append(announce(f"{folder.name}: Polars", run_python(*peer, cores=cores)[0]))
    announce(f"{folder.name}: outputs", check_outputs(folder))
    return {"shardmill": asdict(median(own)), "polars": asdict(median(polars))}


def check_outputs(folder: Path) -> str:
    """Compare every row, and raise if one differs."""
    types = {"shop": "binary", "item": "int64", "day": "int32", "events": "int64"}
    order = [(name, "ascending") for name in ("shop", "item", "day")]
    tables = shardmill.read(folder / "out", "train"), pq.read_table(folder / "polars")
    own, polars = (table.sort_by(order) for table in tables)
    for name, kind in types.items():
        if not own[name].cast(kind).equals(polars[name].cast(kind)):
            raise AssertionError(f"the outputs differ in {name}")
    np.testing.assert_allclose(own["sales"], polars["sales"], rtol=1e-6)
    empty_share = np.mean(own["events"].to_numpy() == 0)
    return f"equal in all {len(own):,} rows, {empty_share:.0%} of them empty days"


if __name__ == "__main__":
    main()
