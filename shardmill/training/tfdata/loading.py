"""load(): one call from a finished dataset to tf.data."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal

import tensorflow as tf

from shardmill.training.epochs.options import Worker
from shardmill.training.epochs.roles import ColumnNames, Roles
from shardmill.training.epochs.selection import Partitions, Selection, fill_rows
from shardmill.training.tfdata.elements import TensorColumns
from shardmill.training.tfdata.example_reader import ExampleReader
from shardmill.training.tfdata.feed import Feed
from shardmill.training.tfdata.layout_reader import LayoutReader, SingleLayoutReader
from shardmill.training.tfdata.padding import lists_with_id_zero
from shardmill.training.tfdata.remote import RemoteBytes
from shardmill.training.tfdata.verified_layout_reader import VerifiedLayoutReader
from shardmill.training.tfdata.verifying import Verifier


def load(
    path: str | os.PathLike[str],
    split: str,
    *,
    batch_size: int | None = None,
    columns: ColumnNames | None = None,
    label: ColumnNames | None = None,
    weight: str | None = None,
    autoencode: bool = False,
    fill: Mapping[str, Any] | None = None,
    partitions: Partitions = None,
    where: Callable[[TensorColumns], tf.Tensor] | None = None,
    shuffle: bool | None = None,
    seed: int = 0,
    epochs: int | None = 1,
    drop_remainder: bool = False,
    cache: bool = False,
    prefetch: bool | Literal["device"] = True,
    worker: Worker | None = None,
    even: bool = True,
    verify_checksums: bool | None = None,
) -> tf.data.Dataset:
    """Read one split of a dataset, with the dtypes and shapes that its manifest records.

    Args:
        batch_size: Rows in a batch, where lists are ragged. None gives single records.
        columns: The features, by default all columns. With `label` or `autoencode`, the default
            is those that are served: no label and no weight. A list of names gives a dict, and
            one name the bare tensor.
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
        even: All workers give the same number of batches in an epoch, or are refused. False waives
            that, for workers that do not wait for each other.
        verify_checksums: By default every record is verified before it is given out. False skips
            our own checks. True also has TensorFlow's reader verify each record, which is slower.

    >>> train = shardmill.load("out/rides", "train", batch_size=8, label="tip")
    >>> features, label = next(iter(train))
    >>> sorted(features), label.numpy().shape
    (['city', 'km'], (8,))
    """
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
        even=even,
    )
    selection, fill = Selection.open(path, split, partitions), fill or {}
    roles = Roles(columns, label, weight, autoencode, selection.manifest.labels)
    features = selection.features(roles, fill, has_condition=bool(where))
    listed = selection.check_files()
    shards, compression = selection.shards, selection.manifest.compression
    layouts = [layout for layout in selection.layouts if layout]
    # A checkpoint only fits the chain of datasets that saved it, and the releases before 0.3 had no
    # stamp in theirs. They cannot have read a partition that names its writer.
    stamped = any(partition.written_by for partition in selection.partitions)
    verifier = None if verify_checksums is False else Verifier(shards)
    if verify_checksums or compression or not shards or len(layouts) < len(shards):
        general = ExampleReader(shards, features, fill_rows(features, fill), compression, verifier)
        lists = partial(lists_with_id_zero, selection, roles.used(features))
        return feed.dataset(general, roles, stamped=stamped, lists_with_id_zero=lists)
    single = VerifiedLayoutReader if verifier else SingleLayoutReader
    fast = single if selection.layout else LayoutReader
    reader = fast(shards, layouts, features, verifier, RemoteBytes(listed))
    return feed.dataset(reader, roles, stamped=stamped)
