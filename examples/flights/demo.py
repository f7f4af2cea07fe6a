"""From raw shards to a training batch, on every flight that left New York in 2013."""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
from raw_flights import copy_tables, write_raw

import shardmill

HERE = Path(__file__).resolve().parent
SPECS = {
    "flights.yaml": "From the TFRecords",
    "flights-arrays.yaml": "From the .npy arrays",
    "flights-joined.yaml": "Joined to the planes, the weather and their own past",
}


def main(folder: Path, rows: int | None) -> None:
    say(f"1. Writing the flights to {folder / 'raw'}, as TFRecords, .npy arrays and CSV")
    flights = write_raw(folder / "raw", rows)
    copy_tables(folder / "raw" / "tables", rows)
    gaps = flights.isna().any(axis="columns").sum()
    print(f"{len(flights):,} flights, {gaps:,} of them with missing values")

    for step, (name, title) in enumerate(SPECS.items(), start=2):
        spec = folder / name
        if not spec.exists():
            shutil.copy(HERE / name, spec)
        say(f"{step}. {title}: shardmill run {spec} --overwrite")
        job = subprocess.run([sys.executable, "-m", "shardmill", "run", spec, "--overwrite"])
        if job.returncode:
            sys.exit(job.returncode)

    show_batch("5. A batch", folder / "out" / "flights")
    show_batch("6. A joined batch", folder / "out" / "flights-joined")
    say(f"Now edit {folder / 'flights.yaml'}, and run step 2 again.")


def show_batch(title: str, dataset: Path) -> None:
    say(f'{title}: shardmill.load("{dataset}", "train", batch_size=5, label="late")')
    features, late = next(iter(shardmill.load(dataset, "train", batch_size=5, label="late")))
    batch = pd.DataFrame({name: list(values.numpy()) for name, values in features.items()})
    print(batch.assign(late=late.numpy()).to_string(index=False, float_format="{:.3f}".format))


def say(text: str) -> None:
    print(f"\n{text}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, help="use only the first flights")
    parser.add_argument("--folder", type=Path, default=Path(os.path.relpath(HERE)))
    options = parser.parse_args()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # Hides TensorFlow's notes on the hardware.
    main(options.folder, options.rows)
