"""From a reader to the elements that a model takes: share, batch, pair, repeat and prefetch."""

import zlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Literal, TypedDict

import numpy as np
import tensorflow as tf

from shardmill.training.epochs.options import EpochOptions, Worker
from shardmill.training.epochs.pace import Pace
from shardmill.training.epochs.roles import Roles
from shardmill.training.epochs.spans import Span, spans_of
from shardmill.training.tfdata.checkpoints import CheckpointGuard, LastBatch
from shardmill.training.tfdata.elements import (
    TensorColumns,
    common_seeds,
    fresh_seeds,
    without_autograph,
)
from shardmill.training.tfdata.reader import BlockReader
from shardmill.training.tfdata.slabs import SlabDatasets
from shardmill.training.tfdata.tensorflow_private import GuardedDataset

AUTOTUNE = tf.data.AUTOTUNE
_RECORDS_AT_ONCE = 512


class FeedOptions(TypedDict, total=False):
    """The keyword arguments that make a `Feed`."""

    batch_size: int | None
    shuffle: bool
    seed: int
    epochs: int | None
    drop_remainder: bool
    where: Callable[[TensorColumns], tf.Tensor] | None
    cache: bool
    prefetch: bool | Literal["device"]
    worker: Worker | None
    even: bool


class Feed(EpochOptions):
    """Makes the `tf.data` input that the options describe."""

    @without_autograph
    def dataset(
        self,
        reader: BlockReader,
        roles: Roles,
        *,
        stamped: bool = False,
        lists_with_id_zero: Callable[[], list[str]] = list,
    ) -> tf.data.Dataset:
        """With `stamped`, the chain itself records the rows, for any dataset that includes it."""
        total = sum(reader.file_rows)
        share = spans_of(reader.file_rows, self.share(total, partial(self._keeps_a_batch, reader)))
        # Where it can, one function does all for a slab, and a batch is then only a view of it.
        finish = (lambda rows: rows) if reader.must_parse else roles.assign
        slabs = SlabDatasets(
            reader,
            share,
            batch_size=self.batch_size or 1,
            cache=self.cache,
            stamped=stamped,
            where=self.where,
            finish=finish,
        )

        def batched(rows: tf.data.Dataset) -> tf.data.Dataset:
            batches = self._cut(rows, total)
            if reader.must_parse:
                batches = batches.map(lambda batch: roles.assign(reader.parse(batch)), AUTOTUNE)
            if self.batch_size:
                return batches
            # Unbatching leaves a list's spec ragged, which padded_batch refuses; a map clears it.
            return batches.unbatch().map(lambda *parts: parts if len(parts) > 1 else parts[0])

        def epoch(seed: tf.Tensor | None = None, stamp: tf.Tensor | None = None) -> tf.data.Dataset:
            if stamp is not None:
                slabs.spans.unstamp(stamp)
            return batched(slabs.in_order() if seed is None else slabs.shuffled(seed))

        stamps = tf.data.Dataset.from_tensors(slabs.spans.stamp)
        if self.shuffle:
            # A checkpoint forgets the datasets that have run dry, and their count of epochs.
            # So all chance comes from one outermost dataset, which lasts as long as the epoch.
            # Workers that each keep a part of all batches need one order, whatever their seeds.
            must_agree = self.worker is None and _is_in_cluster()
            seeds = (common_seeds if must_agree else fresh_seeds)(self.seed).take(1)
            elements = (tf.data.Dataset.zip(seeds, stamps) if stamped else seeds).flat_map(epoch)
        else:
            elements = stamps.flat_map(lambda stamp: epoch(None, stamp)) if stamped else epoch()
        if self.where is None:
            rows = sum(span.rows for span in share)
            count = self._steps(total) if self.epochs else self._alone.count_batches(rows, 0)
            elements = elements.apply(tf.data.experimental.assert_cardinality(count))
        if self.epochs != 1:
            elements = elements.repeat(self.epochs)
        elements = self._prefetched(elements.with_options(self._options()))
        guard = self._guard(reader, share, slabs.spans.digest)
        return GuardedDataset(elements, guard, lists_with_id_zero)

    def _guard(self, reader: BlockReader, share: list[Span], digest: int) -> CheckpointGuard:
        if samples := reader.file_samples:
            digest = zlib.crc32(repr([samples[span.file] for span in share]).encode(), digest)
        total, paths = sum(reader.file_rows), [reader.file_paths[span.file] for span in share]
        return CheckpointGuard(digest, paths, self._last_batch(total), self._steps(total))

    @property
    def _alone(self) -> Pace:
        return replace(self.pace, workers=1)

    def _steps(self, total: int) -> int:
        return self.pace.count_batches(total, self.place[0])

    def _last_batch(self, total: int) -> LastBatch:
        """Only an epoch that ends needs as many batches as the other workers have."""
        plain_steps = self._alone.count_batches(len(self.pace.share(total, self.place[0])), 0)
        if self.epochs is None or self._steps(total) == plain_steps:
            return "kept"
        return "dropped" if self.drops_remainder else "halved"

    def _cut(self, rows: tf.data.Dataset, total: int) -> tf.data.Dataset:
        """One epoch's batches."""
        size, last_batch = self.batch_size or _RECORDS_AT_ONCE, self._last_batch(total)
        if last_batch == "kept":
            return rows.rebatch(size, self.drops_remainder)
        if last_batch == "dropped":
            return rows.rebatch(size, True).take(self._steps(total))
        return rows.rebatch(np.fromiter(self.pace.batch_sizes(total, self.place[0]), np.int64))

    def _keeps_a_batch(self, reader: BlockReader, rows: range) -> bool:
        if not tf.executing_eagerly():  # Nothing can be read while a function is traced.
            return True
        size = self.pace.batch_size if self.drops_remainder else 1
        spans = spans_of(reader.file_rows, rows)
        kept = SlabDatasets(
            reader, spans, batch_size=size, cache=False, where=self.where, finish=lambda rows: rows
        )
        return any(True for _ in kept.in_order().rebatch(size, True).take(1))

    def _options(self) -> tf.data.Options:
        # Left alone, tf.distribute would deal out files, and leave workers idle when they are few.
        policies = tf.data.experimental.AutoShardPolicy
        options = tf.data.Options()
        options.experimental_distribute.auto_shard_policy = (
            policies.DATA if self.worker is None else policies.OFF
        )
        return options

    def _prefetched(self, elements: tf.data.Dataset) -> tf.data.Dataset:
        if self.prefetch == "device" and (devices := tf.config.list_logical_devices("GPU")):
            return elements.apply(tf.data.experimental.prefetch_to_device(devices[0].name))
        return elements.prefetch(AUTOTUNE) if self.prefetch else elements


def _is_in_cluster() -> bool:
    names = (device.name for device in tf.config.list_logical_devices())
    return any(tf.DeviceSpec.from_string(name).job not in (None, "localhost") for name in names)
