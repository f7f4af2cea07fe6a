"""One epoch of a Reader's rows, a window at a time.

Shuffling has three levels, so that no iterator has to step over single records: files are read in
a random order and several at once, their blocks pass through a buffer, and the rows of each
window of blocks are permuted together.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from shardmill.training.elements import Columns, mask_rows, require_verdict, take_rows
from shardmill.training.reader import Reader, Span

_OPEN_FILES = 16
_BLOCK_BYTES = 128 << 10
_BLOCK_ROWS = 512
_WINDOW_BYTES = 1 << 20  # Small enough to be decoded and permuted inside the CPU's cache.
_WINDOW_BLOCKS = 16  # At least.
_BUFFER_BYTES = 16 << 20


class Windows:
    def __init__(
        self,
        reader: Reader,
        spans: np.ndarray,  # Rows of (file, start, rows).
        *,
        batch_size: int,
        cache: bool,
        where: Callable[[Columns], tf.Tensor] | None,
        finish: Callable[[Any], Any],
    ) -> None:
        self._reader, self._spans, self._where, self._finish = reader, spans, where, finish
        fitting_rows = max(_BLOCK_BYTES // reader.row_bytes, 1)
        self._block_rows = min(2 ** int(math.log2(fitting_rows)), _BLOCK_ROWS)
        window_rows = max(_WINDOW_BYTES // reader.row_bytes, 4 * batch_size)
        self._window_blocks = max(math.ceil(window_rows / self._block_rows), _WINDOW_BLOCKS)
        self._cached = self._read(spans, 1).cache() if cache else None

    def in_order(self) -> tf.data.Dataset:
        blocks = self._read(self._spans, 1) if self._cached is None else self._cached
        return self._join(blocks, lambda rows, _: rows)

    def shuffled(self, seed: tf.Tensor) -> tf.data.Dataset:
        if self._cached is None:
            spans = tf.random.experimental.stateless_shuffle(self._spans, seed - 1)
            blocks = self._read(spans, _OPEN_FILES)
            block_bytes = self._block_rows * self._reader.row_bytes
            buffer = max(_BUFFER_BYTES // block_bytes, 2 * self._window_blocks)
        else:
            blocks = self._cached
            buffer = int(np.ceil(self._spans[:, 2] / self._block_rows).sum()) + 1
        # Drawing a permutation costs as much as applying it. So the epoch draws one, and each
        # window rotates its values by a random amount.
        most_rows = self._window_blocks * self._block_rows
        drawn = tf.random.experimental.stateless_shuffle(tf.range(most_rows), seed - 2)

        def permute(rows: Any, index: tf.Tensor) -> Any:
            turn = tf.random.stateless_uniform((), seed + index, 0, most_rows, tf.int32)
            order = (drawn + turn) % most_rows
            return take_rows(rows, mask_rows(order, order < _row_count(rows)))

        return self._join(_shuffle(blocks, buffer, seed), permute)

    def _read(self, spans: Any, open_files: int) -> tf.data.Dataset:
        whole_files = int(self._spans[:, 2].sum()) == sum(self._reader.file_rows)

        def read(span: tf.Tensor) -> tf.data.Dataset:
            # Not tf.unstack: TensorFlow's optimizer crashes on a `skip` by an op's second output.
            return self._reader.read(Span(span[0], span[1], span[2], self._block_rows, whole_files))

        return tf.data.Dataset.from_tensor_slices(spans).interleave(
            read,
            cycle_length=open_files,
            num_parallel_calls=tf.data.AUTOTUNE if self._reader.reads_in_parallel else None,
        )

    def _join(
        self, blocks: tf.data.Dataset, arrange: Callable[[Any, tf.Tensor], Any]
    ) -> tf.data.Dataset:
        def prepare(index: tf.Tensor, window: Any) -> Any:
            rows = self._reader.unpack(window)
            if self._where:
                kept = tf.convert_to_tensor(self._where(self._reader.parse(rows)))
                require_verdict(kept, ranks=[1])
                rows = mask_rows(rows, kept)
            return self._finish(arrange(rows, index))

        windows = self._reader.join(blocks, self._window_blocks, self._block_rows)
        windows = windows.enumerate().map(prepare, tf.data.AUTOTUNE)
        return windows.filter(lambda *rows: _row_count(rows) > 0) if self._where else windows


def _row_count(rows: Any) -> tf.Tensor:
    return tf.shape(tf.nest.flatten(rows)[0])[0]


def _shuffle(blocks: tf.data.Dataset, buffer: int, seed: tf.Tensor) -> tf.data.Dataset:
    """`Dataset.shuffle`, which cannot take a tensor for its seed after `tf.random.set_seed(0)`."""
    specs = tf.nest.flatten(blocks.element_spec)
    shuffled = tf.raw_ops.ShuffleDataset(
        input_dataset=tf.data.experimental.to_variant(blocks),
        buffer_size=buffer,
        seed=seed[0],
        seed2=seed[1],
        output_types=[spec.dtype for spec in specs],
        output_shapes=[spec.shape for spec in specs],
        reshuffle_each_iteration=False,
    )
    return tf.data.experimental.from_variant(shuffled, blocks.element_spec)
