"""Inputs that grow in one way each. A case writes its input in a folder and returns its spec."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import workloads
from benchmarks.workloads import keyed_columns, words, write_tfrecords

Spec = dict[str, Any]

WIDE_ROWS = 10_000
ROWS_PER_SMALL_FILE = 20


class Case(NamedTuple):
    prepare: Callable[[Path, int], Spec]
    size: int  # The larger of the two.
    unit: str
    memory_growth_limit: float | None = None
    peak_mb_limit: float | None = None


def workload(name: str, folder: Path, rows: int) -> Spec:
    workloads.write_inputs(name, folder, rows)
    return workloads.spec(name, folder)


def many_columns(folder: Path, columns: int) -> Spec:
    names = [f"f{index}" for index in range(columns)]

    def make(rng: np.random.Generator, ids: np.ndarray) -> dict[str, Any]:
        return {"id": ids} | {name: rng.standard_normal(len(ids), np.float32) for name in names}

    write_tfrecords(folder / "raw", WIDE_ROWS, make)
    return _spec_by_id(folder, {name: f"z_score({name})" for name in names})


def distinct_keys(folder: Path, keys: int) -> Spec:
    """The keyed job with a new key in every row."""
    write_tfrecords(folder / "raw", keys, lambda rng, ids: keyed_columns(rng, ids, keys=ids))
    return workloads.spec("keyed", folder)


def distinct_tokens(folder: Path, tokens: int) -> Spec:
    """Lists of tokens that all differ, of which a fiftieth is kept."""
    rows = tokens // 50 // 10
    for part in range(10):
        ids = np.arange(rows) + part * rows
        numbers = np.arange(50 * ids[0], 50 * ids[-1] + 50) * 2_654_435_761 % 2**32
        lists = pa.LargeListArray.from_arrays(np.arange(rows + 1) * 50, words("w", numbers))
        pq.write_table(pa.table({"id": ids, "tokens": lists}), _raw(folder) / f"{part}.parquet")
    features = {"tokens": f'vocabulary(tokens, top_k={tokens // 50}, fit="all")'}
    return _spec_by_id(folder, features) | {"source": {"files": str(_raw(folder))}}


def hot_key(folder: Path, rows: int) -> Spec:
    """The keyed job with 90% of the rows under one key."""

    def make(rng: np.random.Generator, ids: np.ndarray) -> dict[str, Any]:
        others = rng.integers(1, workloads.KEYS, len(ids))
        return keyed_columns(rng, ids, keys=np.where(rng.random(len(ids)) < 0.9, 0, others))

    write_tfrecords(folder / "raw", rows, make)
    return workloads.spec("keyed", folder)


def one_file(folder: Path, rows: int) -> Spec:
    write_tfrecords(folder / "raw", rows, keyed_columns, shards=1)
    return workloads.spec("keyed", folder)


def small_files(folder: Path, files: int) -> Spec:
    write_tfrecords(folder / "raw", files * ROWS_PER_SMALL_FILE, keyed_columns, shards=files)
    return workloads.spec("keyed", folder)


def large_records(folder: Path, rows: int) -> Spec:
    """Each record carries a megabyte, as an encoded image would."""

    def make(rng: np.random.Generator, ids: np.ndarray) -> dict[str, Any]:
        images = pa.array([rng.bytes(1_000_000) for _ in ids], pa.large_binary())
        return {"id": ids, "image": images, "f": rng.standard_normal(len(ids), np.float32)}

    write_tfrecords(folder / "raw", rows, make, batch_rows=16)
    return _spec_by_id(folder, {"image": "image", "f": "z_score(f)"})


def token_lists(folder: Path, rows: int) -> Spec:
    """Lists of 32 tokens on average, most short and a few long."""

    def make(rng: np.random.Generator, ids: np.ndarray) -> dict[str, Any]:
        offsets = np.append(0, rng.geometric(1 / 32, len(ids)).cumsum())
        tokens = words("w", rng.zipf(1.3, offsets[-1]) % 50_000)
        return {"id": ids, "tokens": pa.LargeListArray.from_arrays(offsets, tokens)}

    write_tfrecords(folder / "raw", rows, make)
    spec = _spec_by_id(folder, {"tokens": "vocabulary(tokens)"})
    spec["source"]["schema"] = {"id": "int64", "tokens": "bytes[?]"}
    return spec


def gzip_in_and_out(folder: Path, rows: int) -> Spec:
    write_tfrecords(folder / "raw", rows, keyed_columns, compressed=True)
    spec = workloads.spec("keyed", folder)
    spec["source"]["files"] += ".gz"
    spec["output"]["compression"] = "gzip"
    return spec


def small_text_files(suffix: str, folder: Path, files: int) -> Spec:
    """The keyed job, from CSV or JSON Lines."""
    for number in range(files):
        ids = np.arange(ROWS_PER_SMALL_FILE) + number * ROWS_PER_SMALL_FILE
        table = pa.table(keyed_columns(np.random.default_rng(number), ids)).to_pandas()
        table = table.assign(key=table.key.str.decode("ascii"), cat=table.cat.str.decode("ascii"))
        path = _raw(folder) / f"part-{number:05}.{suffix}"
        if suffix == "csv":
            table.to_csv(path, index=False)
        else:
            table.to_json(path, orient="records", lines=True)
    return workloads.spec("keyed", folder) | {"source": {"files": str(_raw(folder))}}


def json_map(folder: Path, rows: int) -> Spec:
    """Each line has an object that the job does not use, with one of 2,000 keys."""
    lines = (json.dumps({"id": row, "seen": {f"k{row % 2_000}": 1}}) for row in range(rows))
    (_raw(folder) / "part.jsonl").write_text("\n".join(lines))
    return _spec_by_id(folder, {}) | {"source": {"files": str(_raw(folder))}}


def dictionary_parquet(folder: Path, rows: int) -> Spec:
    """A small file that unfolds: each row holds one of ten strings of 20 kB."""
    ids, texts = np.arange(rows), [str(digit) * 20_000 for digit in range(10)]
    table = pa.table({"id": ids, "text": pa.DictionaryArray.from_arrays(ids % 10, texts)})
    pq.write_table(table, _raw(folder) / "part.parquet", store_schema=False)
    return _spec_by_id(folder, {"text": "text"}) | {"source": {"files": str(_raw(folder))}}


def wide_one_hot(folder: Path, rows: int) -> Spec:
    """A narrow input whose rows each become 10,000 values."""
    write_tfrecords(folder / "raw", rows, lambda _, ids: {"id": ids, "x": ids % 10_000}, shards=1)
    return _spec_by_id(folder, {"x": "one_hot(x, 10000)"})


def _raw(folder: Path) -> Path:
    (folder / "raw").mkdir(parents=True, exist_ok=True)
    return folder.resolve() / "raw"


def _spec_by_id(folder: Path, features: dict[str, str]) -> Spec:
    spec = workloads.spec("keyed", folder) | {"features": {"id": "id"} | features}
    del spec["filter"]
    return spec


CASES = {
    "dense": Case(partial(workload, "dense"), 10_000_000, "rows", 1.3, 1_000),
    "keyed": Case(partial(workload, "keyed"), 10_000_000, "rows", 1.3, 1_000),
    "one-file": Case(one_file, 10_000_000, "rows", 1.3, 1_000),
    "columns": Case(many_columns, 2_000, "columns"),
    "keys": Case(distinct_keys, 5_000_000, "keys", peak_mb_limit=1_000),
    "tokens": Case(distinct_tokens, 50_000_000, "tokens", peak_mb_limit=1_500),
    # Only 73% of the rows are kept and in train, so this many give a fit over a million keys.
    "million-keys": Case(distinct_keys, 1_400_000, "keys", peak_mb_limit=2_000),
    "hot-key": Case(hot_key, 2_000_000, "rows"),
    "small-files": Case(small_files, 10_000, "files"),
    "large-records": Case(large_records, 1_000, "records"),
    "token-lists": Case(token_lists, 1_000_000, "rows"),
    "gzip": Case(gzip_in_and_out, 1_000_000, "rows"),
    "small-jsonl": Case(partial(small_text_files, "jsonl"), 2_000, "files"),
    "small-csv": Case(partial(small_text_files, "csv"), 2_000, "files"),
    "json-map": Case(json_map, 100_000, "rows", peak_mb_limit=600),
    "dictionary-parquet": Case(dictionary_parquet, 50_000, "rows", peak_mb_limit=600),
    "one-hot": Case(wide_one_hot, 20_000, "rows", peak_mb_limit=600),
}
