"""load(): one call from a finished dataset to tf.data."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

import tensorflow as tf

from shardmill.core import locations
from shardmill.core.errors import DataError
from shardmill.io.dataset.manifest import Manifest, Shard, SplitFiles
from shardmill.io.storage import files
from shardmill.training.elements import Columns, require_columns
from shardmill.training.epochs.roles import Names, Roles
from shardmill.training.readers.example_reader import ExampleReader
from shardmill.training.readers.feed import Feed, Worker
from shardmill.training.readers.layout_reader import LayoutReader, SingleLayoutReader
from shardmill.training.readers.reachable import check_reachable


def load(
    path: str | os.PathLike[str],
    split: str,
    *,
    batch_size: int | None = None,
    columns: Names | None = None,
    label: Names | None = None,
    weight: str | None = None,
    autoencode: bool = False,
    fill: Mapping[str, Any] | None = None,
    partitions: str | Iterable[str] | None = None,
    where: Callable[[Columns], tf.Tensor] | None = None,
    shuffle: bool | None = None,
    seed: int = 0,
    epochs: int | None = 1,
    drop_remainder: bool = False,
    cache: bool = False,
    prefetch: bool | Literal["device"] = True,
    worker: Worker | None = None,
    verify_checksums: bool = False,
) -> tf.data.Dataset:
    """Read one split of a dataset, with the dtypes and shapes that its manifest records.

    Args:
        batch_size: Rows in a batch, where lists are ragged. None gives single records.
        columns: The features, by default all but label and weight. A list of names gives a
            dict, and one name the bare tensor.
        label: Gives `(features, label)`. One name, or a list of names for a dict.
        weight: Gives `(features, label, weight)`.
        autoencode: Gives `(features, features)`.
        fill: What stands in for a missing value, by column.
        partitions: The partitions to read, by default all.
        where: Takes a batch of columns, and returns which rows to keep. Batches stay full.
        shuffle: Whether each pass has a new order; by default only `train` has. Without it,
            records come in stored order.
        seed: Decides the order of every epoch.
        epochs: Passes over the split. None repeats for ever.
        drop_remainder: Drop each epoch's last, partial batch, and make the batch size static.
        cache: Keep the records in memory after the first pass. Shuffling goes on.
        prefetch: Prepare batches ahead. "device" also copies them to the GPU, if there is one.
        worker: `(index, count)` or a `tf.distribute.InputContext`: read only that share.
        verify_checksums: Check every record's checksum, even where the fast path could be used.
    """
    roles = Roles(columns, label, weight, autoencode)
    feed = Feed(
        batch_size=batch_size,
        shuffle=split == "train" if shuffle is None else shuffle,
        seed=seed,
        epochs=epochs,
        drop_remainder=drop_remainder,
        where=where,
        cache=cache,
        prefetch=prefetch,
        worker=worker,
    )
    folder = locations.resolve(os.fspath(path), ".")
    manifest = Manifest.read(folder)
    parts = manifest.select(split, [partitions] if isinstance(partitions, str) else partitions)
    fill = fill or {}
    require_columns(fill, manifest.features)
    names = roles.used(manifest.features)
    unreadable = _unfilled(manifest, parts, fill)
    if refused := [name for name in names if name in unreadable]:
        counts = ", ".join(f"{name!r} in {unreadable[name]:,} rows" for name in refused)
        raise DataError(
            f"split {split!r} of {folder} has missing values: {counts}; "
            f"pass fill={{{refused[0]!r}: ...}}, or choose other columns"
        )
    if where:
        names = [name for name in manifest.features if name not in unreadable]
    features = {name: manifest.features[name] for name in names}
    shards = [
        shard.model_copy(update={"path": locations.join(folder, shard.path)})
        for part in parts
        for shard in part.shards
    ]
    with ThreadPoolExecutor(1 if locations.is_local(folder) else 32) as pool:
        list(pool.map(_check_size, shards))
    layouts = [part.layout for part in parts for _ in part.shards if part.layout]
    if verify_checksums or manifest.compression or not shards or len(layouts) < len(shards):
        return feed.dataset(ExampleReader(shards, features, fill, manifest.compression), roles)
    fast = SingleLayoutReader if all(each == layouts[0] for each in layouts) else LayoutReader
    return feed.dataset(fast(shards, layouts, features), roles)


def _unfilled(
    manifest: Manifest, parts: list[SplitFiles], fill: Mapping[str, Any]
) -> dict[str, int]:
    """Counts of the missing values that nothing stands in for, by column."""
    missing = sum((Counter(part.missing) for part in parts), Counter[str]())
    return {
        name: count
        for name, count in missing.items()
        if name not in fill and not manifest.features[name].type.is_list
    }


def _check_size(shard: Shard) -> None:
    try:
        file = files.system(shard.path).stat(shard.path)
    except FileNotFoundError:
        raise DataError(f"{shard.path} is in the manifest, but the file is gone") from None
    check_reachable(file)
    if (size := file.size) != shard.bytes:
        raise DataError(
            f"{shard.path} is damaged: it has {size:,} bytes, and the manifest says {shard.bytes:,}"
        )
