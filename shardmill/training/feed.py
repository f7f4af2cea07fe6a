"""From a Reader to the elements that a model takes: share, shuffle, batch, pair and prefetch.

Shuffling has three levels, so that no iterator ever steps over single records: files are read in
a random order and several at once, their blocks pass through a buffer, and the rows of each
window of blocks are permuted together.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import tensorflow as tf

from shardmill.errors import SpecError
from shardmill.training.elements import (
    Columns,
    fresh_seeds,
    mask_rows,
    require_count,
    require_verdict,
    take_rows,
    without_autograph,
)
from shardmill.training.reader import Reader, Span
from shardmill.training.roles import Roles

AUTOTUNE = tf.data.AUTOTUNE
_OPEN_FILES = 16
_BLOCK_BYTES = 128 << 10  # With 32 blocks to a window, decoding stays in the CPU's cache.
_BLOCK_ROWS = 512
_WINDOW_BLOCKS = 32
_BUFFER_BYTES = 32 << 20

Worker = tuple[int, int] | tf.distribute.InputContext


@dataclass(frozen=True, kw_only=True)
class Feed:
    """The options that `load` documents."""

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
        spans = _share(reader.file_rows, *self._place())
        rows = self._rows(reader, spans)
        batches = rows.rebatch(self.batch_size or _BLOCK_ROWS, self._drops_remainder)
        # Where parsing and pairing add no op, tf.data runs no function for them.
        parallel = AUTOTUNE if type(reader).parse is not Reader.parse else None
        elements = batches.map(lambda batch: roles.assign(reader.parse(batch)), parallel)
        if self.batch_size is None:
            # Unbatching leaves a list's spec ragged, which padded_batch refuses; a map clears it.
            elements = elements.unbatch().map(lambda *parts: parts if parts[1:] else parts[0])
        if self.where is None:
            whole, rest = divmod(int(spans[:, 2].sum()), self.batch_size or 1)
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

    def _rows(self, reader: Reader, spans: np.ndarray) -> tf.data.Dataset:
        """The worker's rows, a window at a time."""
        fitting_rows = max(_BLOCK_BYTES // reader.row_bytes, 1)
        block_rows = min(2 ** int(math.log2(fitting_rows)), _BLOCK_ROWS)
        window_blocks = max(_WINDOW_BLOCKS, math.ceil(2 * (self.batch_size or 1) / block_rows))
        blocks = self._blocks(reader, spans, block_rows)
        if self.cache:
            blocks = blocks.cache()
        if self.shuffle:
            buffer = max(_BUFFER_BYTES // (block_rows * reader.row_bytes), 2 * window_blocks)
            all_blocks = int(np.ceil(spans[:, 2] / block_rows).sum())
            blocks = blocks.shuffle(max(all_blocks, 1) if self.cache else buffer, self.seed + 1)
        permute = _permuter(window_blocks * block_rows, self.seed)

        def arrange(window: Any, seed: tf.Tensor) -> Any:
            rows = reader.unpack(window)
            if self.where:
                kept = tf.convert_to_tensor(self.where(reader.parse(rows)))
                require_verdict(kept, ranks=[1])
                rows = mask_rows(rows, kept)
            return permute(rows, seed) if self.shuffle else rows

        windows = reader.join(blocks, window_blocks, block_rows)
        rows = tf.data.Dataset.zip(windows, fresh_seeds(self.seed + 2)).map(arrange, AUTOTUNE)
        return rows.filter(lambda window: _row_count(window) > 0) if self.where else rows

    def _blocks(self, reader: Reader, spans: np.ndarray, block_rows: int) -> tf.data.Dataset:
        def read(span: tf.Tensor) -> tf.data.Dataset:
            return reader.read(Span(span[0], span[1], span[2], block_rows, self.worker is None))

        files = tf.data.Dataset.from_tensor_slices(spans)
        if self.shuffle:
            files = files.shuffle(max(len(spans), 1), self.seed)
        return files.interleave(
            read,
            cycle_length=_OPEN_FILES if self.shuffle else 1,
            num_parallel_calls=AUTOTUNE if reader.reads_in_parallel else None,
        )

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


def _share(file_rows: Sequence[int], index: int, count: int) -> np.ndarray:
    """One worker's even share of all rows, as rows of (file, start, rows)."""
    sizes = np.array(file_rows, np.int64)
    total, file_starts = int(sizes.sum()), sizes.cumsum() - sizes
    starts, ends = (np.clip(total * i // count - file_starts, 0, sizes) for i in (index, index + 1))
    return np.stack([np.arange(len(sizes)), starts, ends - starts], axis=1)[ends > starts]


def _row_count(rows: Any) -> tf.Tensor:
    return tf.shape(tf.nest.flatten(rows)[0])[0]


def _permuter(most_rows: int, seed: int) -> Callable[[Any, tf.Tensor], Any]:
    # Drawing a permutation costs as much as applying it, so one is drawn, and each window
    # rotates its values by a random amount. RandomState's stream is frozen across NumPy releases.
    drawn = np.random.RandomState(seed % 2**32).permutation(most_rows).astype(np.int32)

    def permute(rows: Any, window_seed: tf.Tensor) -> Any:
        order = drawn - tf.cast(window_seed[0] % most_rows, tf.int32)
        order = tf.where(order < 0, order + most_rows, order)
        return take_rows(rows, tf.boolean_mask(order, order < _row_count(rows)))

    return permute
