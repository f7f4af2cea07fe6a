"""The two benchmark workloads: their seeded inputs and their specs.

A workload lives in one folder, with its input shards in `raw/` and shardmill's dataset in `out/`.
"""

import gzip
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

NAMES = ("dense", "keyed")
SHARDS = 8
FRACTIONS = {"train": 0.8, "val": 0.1, "test": 0.1}
DENSE_WIDTH = 64
KEYS = 10_000
CATEGORIES = 100_000
FLOATS = [f"f{index}" for index in range(8)]
PER_KEY, Z_SCORED, MIN_MAXED = FLOATS[:2], FLOATS[2:5], FLOATS[5:]

Folder = str | os.PathLike[str]
# Makes the rows that have the given ids.
MakeColumns = Callable[[np.random.Generator, np.ndarray], dict[str, Any]]


def write_inputs(name: str, folder: Folder, rows: int) -> None:
    """Write a workload's input shards to `folder/raw`, unless they are there already."""
    write = {"dense": _write_dense, "keyed": _write_keyed}[name]
    raw = Path(folder, "raw")
    finished = raw / f".{name}-{rows}"
    if not finished.exists():
        shutil.rmtree(raw, ignore_errors=True)
        write(raw, rows)
        finished.touch()


def spec(name: str, folder: Folder) -> dict[str, Any]:
    """The job that turns `folder/raw` into `folder/out`."""
    root = Path(folder).resolve()
    jobs = {
        "dense": {
            "source": {"files": str(root / "raw" / "*.npy")},
            "split": {"fractions": dict(FRACTIONS)},
            "features": {"x": "min_max(x, elementwise=True)"},
        },
        "keyed": {
            "source": {"files": str(root / "raw" / "*.tfrecord")},
            "filter": ["label != -1"],
            "split": {"by": "id", "fractions": dict(FRACTIONS)},
            "features": {
                **{column: f"z_score({column}, per=key)" for column in PER_KEY},
                **{column: f"z_score({column})" for column in Z_SCORED},
                **{column: f"min_max({column})" for column in MIN_MAXED},
                "cat": "vocabulary(cat)",
                "id": "id",
                "label": "label",
            },
        },
    }
    return jobs[name] | {"output": {"path": str(root / "out")}}


def keyed_columns(
    rng: np.random.Generator, ids: np.ndarray, keys: np.ndarray | None = None
) -> dict[str, Any]:
    """Rows of the keyed workload. Their keys follow Zipf's law, unless given."""
    if keys is None:
        keys = rng.zipf(1.3, len(ids)) % KEYS
    floats = rng.standard_normal((len(FLOATS), len(ids)), dtype=np.float32)
    # Each key has a mean and a spread of its own, so scaling by the wrong key shows.
    floats[: len(PER_KEY)] = floats[: len(PER_KEY)] * (1 + keys % 3) + (keys % 7 - 3)
    return {
        "id": ids,
        "key": words("k", keys),
        "cat": words("c", rng.integers(CATEGORIES, size=len(ids))),
        "label": rng.integers(-1, 10, len(ids)),
        **dict(zip(FLOATS, floats, strict=True)),
    }


def words(prefix: str, numbers: np.ndarray) -> pa.Array:
    """`k7` for 7, as bytes."""
    digits = pa.array(numbers).cast(pa.string())
    return pc.binary_join_element_wise(prefix, digits, "").cast(pa.large_binary())


def write_tfrecords(
    raw: Path,
    rows: int,
    make_columns: MakeColumns,
    *,
    shards: int = SHARDS,
    batch_rows: int = 50_000,
    compressed: bool = False,
) -> None:
    """Write seeded shards of tf.Examples, one batch at a time."""
    # Imported here so that the peers, which share this module's constants, do not pay for numba.
    from shardmill.io.formats.tfrecord.encoder import encode_records

    suffix = ".tfrecord.gz" if compressed else ".tfrecord"
    for path, rng, span in _shards(raw, rows, shards, suffix):
        with gzip.open(path, "wb", compresslevel=1) if compressed else path.open("wb") as file:
            for start in span[::batch_rows]:
                ids = np.arange(start, min(start + batch_rows, span.stop))
                file.write(encode_records(pa.record_batch(make_columns(rng, ids))))


def _write_keyed(raw: Path, rows: int) -> None:
    write_tfrecords(raw, rows, keyed_columns)


def _write_dense(raw: Path, rows: int) -> None:
    columns = np.arange(DENSE_WIDTH)
    for path, rng, span in _shards(raw, rows, SHARDS, ".npy"):
        values = rng.standard_normal((len(span), DENSE_WIDTH))
        values *= 1 + columns
        values += 10 * columns
        np.save(path, values)


def _shards(
    raw: Path, rows: int, shards: int, suffix: str
) -> Iterator[tuple[Path, np.random.Generator, range]]:
    raw.mkdir(parents=True, exist_ok=True)
    for shard in range(shards):
        span = range(rows * shard // shards, rows * (shard + 1) // shards)
        yield raw / f"part-{shard:05}{suffix}", np.random.default_rng(shard), span
