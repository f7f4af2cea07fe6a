"""From a Reader to the elements that a model takes: share, batch, pair, repeat and prefetch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias, TypedDict

import numpy as np
import tensorflow as tf

from shardmill.core.errors import SpecError
from shardmill.training.elements import Columns, fresh_seeds, require_count, without_autograph
from shardmill.training.epochs.roles import Roles
from shardmill.training.readers.reader import Reader
from shardmill.training.readers.slabs import Slabs

AUTOTUNE = tf.data.AUTOTUNE
_RECORDS_AT_ONCE = 512

Worker: TypeAlias = tuple[int, int] | tf.distribute.InputContext


class FeedOptions(TypedDict, total=False):
    """The keyword arguments that make a `Feed`."""

    batch_size: int | None
    shuffle: bool
    seed: int
    epochs: int | None
    drop_remainder: bool
    where: Callable[[Columns], tf.Tensor] | None
    cache: bool
    prefetch: bool | Literal["device"]
    worker: Worker | None


@dataclass(frozen=True, kw_only=True)
class Feed:
    """How rows reach a model: their batches, order and epochs. `load` documents each option."""

    batch_size: int | None = None
    shuffle: bool = False
    seed: int = 0
    epochs: int | None = 1
    drop_remainder: bool = False
    where: Callable[[Columns], tf.Tensor] | None = None
    cache: bool = False
    prefetch: bool | Literal["device"] = True
    worker: Worker | None = None

    def __post_init__(self) -> None:
        require_count("seed", self.seed, least=0)
        for name in ("batch_size", "epochs"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name))
        if self.prefetch not in (True, False, "device"):
            raise SpecError(f"prefetch must be True, False or 'device', not {self.prefetch!r}")
        if self.cache not in (True, False):
            raise SpecError(f"cache must be True, for memory, or False, not {self.cache!r}")

    @without_autograph
    def dataset(self, reader: Reader, roles: Roles) -> tf.data.Dataset:
        share = _share_of(reader.file_rows, *self._place())
        # Where it can, one function does all for a slab, and a batch is then only a view of it.
        finish = (lambda rows: rows) if reader.must_parse else roles.assign
        slabs = Slabs(
            reader,
            share,
            batch_size=self.batch_size or 1,
            cache=self.cache,
            where=self.where,
            finish=finish,
        )

        def batched(rows: tf.data.Dataset) -> tf.data.Dataset:
            batches = rows.rebatch(self.batch_size or _RECORDS_AT_ONCE, self._drops_remainder)
            if reader.must_parse:
                batches = batches.map(lambda batch: roles.assign(reader.parse(batch)), AUTOTUNE)
            if self.batch_size:
                return batches
            # Unbatching leaves a list's spec ragged, which padded_batch refuses; a map clears it.
            return batches.unbatch().map(lambda *parts: parts if parts[1:] else parts[0])

        if self.shuffle:
            # A checkpoint forgets the steps that have run dry, and their count of epochs with them.
            # So all chance comes from one outermost step, which lasts as long as the epoch.
            seeds = fresh_seeds(self.seed).take(1)
            elements = seeds.flat_map(lambda seed: batched(slabs.shuffled(seed)))
        else:
            elements = batched(slabs.in_order())
        if self.where is None:
            whole, rest = divmod(int(share[:, 2].sum()), self.batch_size or 1)
            count = whole + (rest > 0 and not self._drops_remainder)
            elements = elements.apply(tf.data.experimental.assert_cardinality(count))
        if self.epochs != 1:
            elements = elements.repeat(self.epochs)
        return self._prefetched(elements.with_options(self._options()))

    @property
    def _drops_remainder(self) -> bool:
        return self.drop_remainder and self.batch_size is not None

    def _place(self) -> tuple[int, int]:
        if isinstance(self.worker, tf.distribute.InputContext):
            return self.worker.input_pipeline_id, self.worker.num_input_pipelines
        match (0, 1) if self.worker is None else self.worker:
            case (index, count) if 0 <= index < count:
                return index, count
        raise SpecError(f"worker must be (index, count), counted from 0, not {self.worker!r}")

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


def _share_of(file_rows: Sequence[int], index: int, count: int) -> np.ndarray:
    """One worker's even share of all rows, as rows of (file, start, rows)."""
    sizes = np.array(file_rows, np.int64)
    total, file_starts = int(sizes.sum()), sizes.cumsum() - sizes
    starts, ends = (np.clip(total * i // count - file_starts, 0, sizes) for i in (index, index + 1))
    return np.stack([np.arange(len(sizes)), starts, ends - starts], axis=1)[ends > starts]
