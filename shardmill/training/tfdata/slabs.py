"""One epoch of a reader's rows, a slab at a time.

Shuffling has three levels, so that no iterator has to step over single records: files are read in
a random order and several at once, their blocks pass through a buffer, and the rows of each
slab of blocks are permuted together.
"""

import math
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from shardmill.training.epochs.spans import MIXED_BYTES, OPEN_FILES, Span
from shardmill.training.tfdata.elements import TensorColumns, mask_rows, require_verdict, row_count
from shardmill.training.tfdata.reader import BlockReader, Locator, Permutation, SpanTable

_BLOCK_BYTES = 128 << 10
_BLOCK_ROWS = 512
_SLAB_BYTES = 1 << 20  # Small enough to be decoded and permuted inside the CPU's cache.
_SLAB_BLOCKS = 16  # At least.


class SlabDatasets:
    """A worker's share of the rows, as slabs in stored or in shuffled order."""

    def __init__(
        self,
        reader: BlockReader,
        share: list[Span],
        *,
        batch_size: int,
        cache: bool,
        stamped: bool = False,
        where: Callable[[TensorColumns], tf.Tensor] | None,
        finish: Callable[[Any], Any],
    ) -> None:
        self._reader, self._where, self._finish = reader, where, finish
        room = max(_BLOCK_BYTES // reader.row_bytes, 1)
        block_rows = min(2 ** int(math.log2(room)), _BLOCK_ROWS)
        slab_rows = max(
            _SLAB_BYTES // reader.row_bytes, min(4 * batch_size, sum(span.rows for span in share))
        )
        self._slab_blocks = max(math.ceil(slab_rows / block_rows), _SLAB_BLOCKS)
        files, starts, rows = np.array(share, np.int64).reshape(-1, 3).T
        ranges = [(reader.file_marks[span.file], span.start, span.rows) for span in share]
        self.spans = SpanTable(files, starts, rows, block_rows, zlib.crc32(repr(ranges).encode()))
        locators, span_blocks = reader.locators(self.spans), -(-rows // block_rows)
        self._locators = tf.data.Dataset.from_tensor_slices(locators)
        self._block_count = int(span_blocks.sum())
        self._cached = self._whole(locators, span_blocks, stamped).cache() if cache else None

    def in_order(self) -> tf.data.Dataset:
        blocks = self._read(self._locators, 1) if self._cached is None else self._cached
        return self._prepare(self._join(blocks))

    def shuffled(self, seed: tf.Tensor) -> tf.data.Dataset:
        block_rows = self.spans.block_rows
        if self._cached is None:
            locators = _shuffle(self._locators, len(self.spans.files) + 1, (seed, 1))
            buffer = MIXED_BYTES // (block_rows * self._reader.row_bytes)
            blocks, buffer = self._read(locators, OPEN_FILES), max(buffer, 2 * self._slab_blocks)
        else:
            blocks, buffer = self._cached, self._block_count + 1
        # RandomState's stream is frozen, so a seed's order outlasts an upgrade of NumPy.
        drawn = np.random.RandomState(0).permutation(self._slab_blocks * block_rows)
        slabs = self._join(_shuffle(blocks, buffer, (seed, 2)))
        return self._prepare(tf.data.Dataset.zip(slabs, _random((seed, 3))), drawn.astype(np.int32))

    def _whole(self, locators: Locator, span_blocks: np.ndarray, stamped: bool) -> tf.data.Dataset:
        """All blocks, in a pass that never ends if it has lost one.

        Prefetching reads on past an error, and would otherwise complete a cache that lacks rows.
        """
        if stamped:
            return _counted(self._read(self._locators, 1), self._block_count)

        # Stored checkpoints of this chain have no count in it. So each span counts for itself, by
        # a number before its path, and one that such a checkpoint holds open is read as it was.
        def read(locator: Locator, spans: SpanTable) -> tf.data.Dataset:
            path = next(part for part in tf.nest.flatten(locator) if part.dtype == tf.string)
            has_count = tf.strings.substr(path, 0, 1) == "#"

            def counted() -> tf.data.Dataset:
                count = tf.strings.to_number(tf.strings.split(path, "#")[1], tf.int64)
                plain = _map_paths(lambda it: tf.strings.regex_replace(it, r"^#\d+#", ""), locator)
                once = tf.data.Dataset.from_tensors(plain)  # So that opening is counted too.
                return _counted(once.flat_map(lambda it: self._reader.read(it, spans)), count)

            # Made inside a branch, this chain would keep the idle maps that TensorFlow removes.
            held = _map_paths(lambda it: tf.where(has_count, "", it), locator)
            uncounted = self._reader.read(held, spans)
            return tf.cond(has_count, counted, lambda: uncounted)

        counts = tf.constant([f"#{count}#" for count in span_blocks], tf.string)
        marked = _map_paths(lambda paths: counts + paths, locators)
        return self._read(tf.data.Dataset.from_tensor_slices(marked), 1, read)

    def _read(
        self, locators: tf.data.Dataset, open_files: int, read: Callable[..., Any] | None = None
    ) -> tf.data.Dataset:
        return locators.interleave(
            lambda locator: (read or self._reader.read)(locator, self.spans),
            cycle_length=open_files,
            num_parallel_calls=tf.data.AUTOTUNE if self._reader.reads_in_parallel else None,
        )

    def _join(self, blocks: tf.data.Dataset) -> tf.data.Dataset:
        return self._reader.join(blocks, self._slab_blocks, self.spans.block_rows)

    def _prepare(self, slabs: tf.data.Dataset, drawn: np.ndarray | None = None) -> tf.data.Dataset:
        def prepare(slab: Any, turn: tf.Tensor | None = None) -> Any:
            permutation = None if drawn is None else Permutation(drawn, turn)
            if permutation and not self._where:
                return self._finish(self._reader.decode_permuted(slab, permutation))
            rows = self._reader.decode(slab)
            if self._where:
                kept = tf.convert_to_tensor(self._where(self._reader.parse(rows)))
                require_verdict(kept, ranks=[1])
                rows = mask_rows(rows, kept)
            return self._finish(permutation.apply(rows) if permutation else rows)

        slabs = slabs.map(prepare, tf.data.AUTOTUNE)
        return slabs.filter(lambda *rows: row_count(rows) > 0) if self._where else slabs


def _counted(blocks: tf.data.Dataset, count: Any) -> tf.data.Dataset:
    return blocks.apply(tf.data.experimental.assert_cardinality(count))


def _map_paths(function: Callable[[tf.Tensor], tf.Tensor], locator: Locator) -> Locator:
    return tf.nest.map_structure(
        lambda part: function(part) if tf.as_dtype(part.dtype) == tf.string else part, locator
    )


# Dataset.shuffle and Dataset.random fail on a tensor for a seed after tf.random.set_seed(0).


def _shuffle(dataset: tf.data.Dataset, buffer: int, seeds: tuple[Any, Any]) -> tf.data.Dataset:
    return _seeded(
        tf.raw_ops.ShuffleDataset,
        dataset.element_spec,
        seeds,
        input_dataset=tf.data.experimental.to_variant(dataset),
        buffer_size=buffer,
        reshuffle_each_iteration=False,
    )


def _random(seeds: tuple[Any, Any]) -> tf.data.Dataset:
    return _seeded(tf.raw_ops.RandomDataset, tf.TensorSpec((), tf.int64), seeds)


def _seeded(op: Any, spec: Any, seeds: tuple[Any, Any], **arguments: Any) -> tf.data.Dataset:
    parts = tf.nest.flatten(spec)
    variant = op(
        seed=seeds[0],
        seed2=seeds[1],
        output_types=[part.dtype for part in parts],
        output_shapes=[part.shape for part in parts],
        **arguments,
    )
    return tf.data.experimental.from_variant(variant, spec)
