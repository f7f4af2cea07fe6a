"""Checks the outputs of the clicks job against the same job in pandas.

    python -m benchmarks.clicks_oracle FOLDER [--no-polars]

TensorFlow reads `FOLDER/out`, checksums included. The two contenders split by different hashes, so
each is checked with its own splits: shardmill's follow its documented rule.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf
from xxhash import xxh64_intdigest

from benchmarks.agreement import Columns, Disagreement, compare, read_examples
from benchmarks.clicks_workload import CATEGORIES, COUNTS
from benchmarks.peers import polars_clicks
from benchmarks.peers.split import masks_of

FEATURES = {
    "label": tf.io.FixedLenFeature([], tf.int64),
    "dense": tf.io.FixedLenFeature([len(COUNTS)], tf.float32),
    "ids": tf.io.FixedLenFeature([len(CATEGORIES)], tf.int64),
}
Masks = dict[str, np.ndarray]


def check(folder: Path, *, with_polars: bool = True) -> int:
    """Raise `Disagreement` at the first difference, or return the number of rows compared."""
    read = polars_clicks.read(folder / "raw")
    tenths, rows = read["tenth"].to_numpy(), read.drop("tenth").to_arrow()
    content_masks, label = _content_masks(rows), rows["label"].to_numpy()
    logs = np.log1p(rows.select(COUNTS).to_pandas().fillna(0).clip(lower=0))
    codes = [_sorted_codes(rows[name]) for name in CATEGORIES]
    del read, rows

    for split, expected in _expected(label, logs, codes, content_masks):
        written = read_examples(folder / "out" / split, FEATURES)
        compare(_with_id(written), _with_id(expected), f"clicks {split}, shardmill against pandas")
    if not with_polars:
        return len(label)
    masks = {split: np.isin(tenths, own) for split, own in polars_clicks.TENTHS.items()}
    for split, expected in _expected(label, logs, codes, masks):
        table = pd.read_parquet(folder / "polars" / f"{split}.parquet")
        by_polars = {"label": table.label, "dense": table[COUNTS], "ids": table[CATEGORIES]}
        by_polars = {name: np.ascontiguousarray(values) for name, values in by_polars.items()}
        compare(_with_id(by_polars), _with_id(expected), f"clicks {split}, Polars against pandas")
    return len(label)


def _sorted_codes(tokens: pa.ChunkedArray) -> np.ndarray:
    """Each token's position among the distinct ones, in their order."""
    texts = pd.arrays.ArrowExtensionArray(tokens.cast(pa.large_string()).fill_null(""))
    return pd.factorize(texts, sort=True)[0].astype(np.int32)


def _expected(
    label: np.ndarray, logs: pd.DataFrame, codes: list[np.ndarray], masks: Masks
) -> Iterator[tuple[str, Columns]]:
    train = masks["train"]
    fitted = logs[train]
    dense = np.ascontiguousarray((logs - fitted.mean()) / fitted.std(ddof=0))
    columns = []
    for column in codes:
        counts = np.bincount(column[train], minlength=column.max() + 1)
        ranks = np.argsort(np.argsort(counts, kind="stable")[::-1])
        ids = np.where(counts >= 2, ranks, np.count_nonzero(counts >= 2))
        columns.append(ids.astype(np.int32)[column])
    ids = np.ascontiguousarray(np.stack(columns).T)
    del fitted, columns
    for split, mask in masks.items():
        yield split, {"label": label[mask], "dense": dense[mask], "ids": ids[mask]}


def _content_masks(rows: pa.Table) -> Masks:
    def as_bytes(words: np.ndarray) -> pa.Array:
        return pa.array(words.view("V8"), pa.binary(8)).cast(pa.binary())

    hashes = []
    for batch in rows.select(sorted(rows.column_names)).to_batches(50_000):
        count_of_one, parts = np.uint64(1).tobytes(), []
        for column in batch.columns:
            if pa.types.is_integer(column.type):
                pieces = [as_bytes(np.asarray(column.fill_null(0), "<f8"))]
            else:
                texts = column.cast(pa.binary()).fill_null(b"")
                pieces = [as_bytes(np.asarray(pc.binary_length(texts), "<u8")), texts]
            whole = pc.binary_join_element_wise(count_of_one, *pieces, b"")
            parts.append(pc.if_else(column.is_valid(), whole, b""))
        hashes += map(xxh64_intdigest, pc.binary_join_element_wise(*parts, b"").to_pylist())
    return masks_of(np.array(hashes, np.uint64))


def _with_id(columns: Columns) -> Columns:
    """With each row's rank as its id: by a hash of its integers, and then by its floats."""
    weights = np.random.default_rng(0).integers(1 << 62, size=len(CATEGORIES))
    sums = columns["dense"] @ np.linspace(1, 2, len(COUNTS))
    hashes = np.einsum("ij,j->i", columns["ids"], weights) + columns["label"]
    order = np.argsort(hashes)
    # Few hashes repeat, and only their rows need the slower sort by two keys.
    is_same = np.diff(hashes[order]) == 0
    is_tied = np.append(is_same, False) | np.append(False, is_same)
    tied = order[is_tied]
    order[is_tied] = tied[np.lexsort((sums[tied], hashes[tied]))]
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order))
    return columns | {"id": ranks}


if __name__ == "__main__":
    with_polars = "--no-polars" not in sys.argv
    try:
        count = check(Path(sys.argv[1]), with_polars=with_polars)
    except Disagreement as error:
        sys.exit(f"THE OUTPUTS DISAGREE. {error}")
    print(f"all {count:,} rows{' of both' if with_polars else ''} agree with pandas")
