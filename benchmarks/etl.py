"""shardmill beside TensorFlow Transform (TFT) and an in-memory script, as whole processes."""

import argparse
import json
import os
import platform
import shutil
import time
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from benchmarks import workloads
from benchmarks.etl_report import PEERS, Figures, print_report
from benchmarks.measure import (
    WORK,
    Measurement,
    compile_code,
    median,
    run_job,
    run_peer,
    run_python,
)

ROWS = {"dense": 4_000_000, "keyed": 1_000_000}
REPEATS = 3  # Of what is quick. Each peer runs once.
LARGER = 3  # The second size, in multiples of the first.
PASSES = 2  # One to fit and one to apply.
PACKAGES = ("shardmill", "apache-beam", "tensorflow", "tensorflow-transform", "pandas", "numba")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.etl", description=__doc__)
    parser.add_argument("--workload", choices=workloads.NAMES, help="only this one")
    parser.add_argument("--rows", type=int, help="default: 4M dense, and 1M keyed")
    parser.add_argument("--repeats", type=int, default=REPEATS, help="of shardmill's runs")
    parser.add_argument("--no-peers", action="store_true", help="shardmill alone, for tuning")
    parser.add_argument(
        "--in-depth", action="store_true", help="also the script, start-up and a larger size"
    )
    options = parser.parse_args()
    names = [options.workload] if options.workload else list(workloads.NAMES)
    peers = [] if options.no_peers else list(PEERS) if options.in_depth else ["tft"]

    compile_code()
    figures: Figures = {"machine": describe_machine(), "workloads": {}}
    if peers:
        run_python("-c", "import tensorflow_transform.beam, pandas")  # Into the page cache.
    if options.in_depth:
        figures["start_up"] = measure_start_up(names)

    for name in names:
        rows = options.rows or ROWS[name]
        sizes = [measure_size(name, rows, peers, options.repeats)]
        if options.in_depth:
            tft = [peer for peer in peers if peer == "tft"]
            sizes.append(measure_size(name, rows * LARGER, tft, options.repeats))
        figures["workloads"][name] = sizes
        if peers:  # A run for tuning must not replace figures that took minutes.
            own = figures | {"workloads": {name: sizes}}
            (WORK / f"etl-{name}.json").write_text(json.dumps(own, indent=1) + "\n")
    print_report(figures)


def prepare(name: str, rows: int) -> tuple[Path, dict[str, Any]]:
    folder = WORK / f"{name}-{rows}"
    workloads.write_inputs(name, folder, rows)
    return folder, workloads.spec(name, folder)


def measure_size(name: str, rows: int, peers: list[str], repeats: int) -> Figures:
    """Run every contender, measure the floor, and compare the outputs."""
    folder, spec = prepare(name, rows)
    label = f"{name}, {rows:,} rows"
    own = median([announce(f"{label}: shardmill", run_job(spec)) for _ in range(repeats)])
    figures: Figures = {"rows": rows, "shardmill": asdict(own)}
    figures["floor_seconds"] = sorted(time_floor(folder) for _ in range(repeats))[repeats // 2]
    announce(f"{label}: floor", f"{figures['floor_seconds']:7.2f} s")
    for peer in peers:
        figures[peer] = asdict(announce(f"{label}: {PEERS[peer]}", run_peer(peer, name, folder)))
    if peers:
        _, verdict = run_python("-m", "benchmarks.agreement", name, folder, *peers)
        announce(f"{label}: outputs", verdict.strip())
    for output in ("out", *peers):
        shutil.rmtree(folder / output)
    return figures


def time_floor(folder: Path) -> float:
    """Seconds to read the input once per pass, and to write as many bytes as the output has."""
    output_bytes = sum(path.stat().st_size for path in folder.glob("out/*/*.tfrecord"))
    block = memoryview(bytearray(4 << 20))
    start = time.perf_counter()
    for path in list(folder.glob("raw/part-*")) * PASSES:
        with path.open("rb", buffering=0) as file:
            while file.readinto(block):
                pass
    with (folder / "floor").open("wb") as file:
        for written in range(0, output_bytes, len(block)):
            file.write(block[: output_bytes - written])
    seconds = time.perf_counter() - start
    (folder / "floor").unlink()
    return seconds


def measure_start_up(names: list[str]) -> Figures:
    def python(*arguments: str) -> Measurement:
        return median([run_python(*arguments)[0] for _ in range(REPEATS)])

    def seconds(label: str, cost: Measurement) -> float:
        return announce(label, cost).seconds

    figures: Figures = {
        "import_beam": seconds("import apache_beam", python("-c", "import apache_beam")),
        "help": seconds("shardmill --help", python("-m", "shardmill", "--help")),
        "ten_rows": {},
    }
    for name in names:
        _, spec = prepare(name, 10)
        cost = median([run_job(spec) for _ in range(REPEATS)])
        figures["ten_rows"][name] = seconds(f"{name}, 10 rows: shardmill", cost)
    return figures


def describe_machine() -> Figures:
    return {
        "platform": f"{platform.system()} {platform.machine()}",
        "cores": os.cpu_count(),
        "versions": {"python": platform.python_version()}
        | {package: version(package) for package in PACKAGES},
    }


def announce(label: str, result: Any) -> Any:
    print(f"{label:<42}{result}", flush=True)
    return result


if __name__ == "__main__":
    main()
