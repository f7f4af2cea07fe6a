"""The fast path: constant-length records are cut out of whole blocks, with no proto parsing."""

from typing import Any

import numpy as np
import tensorflow as tf

from shardmill.core import locations
from shardmill.dataset.manifest import Shard
from shardmill.io.formats.tfrecord.features import Feature, RecordLayout
from shardmill.training.tfdata.elements import TensorColumns
from shardmill.training.tfdata.example_reader import dtype_of
from shardmill.training.tfdata.reader import (
    BlockReader,
    Locator,
    SpanTable,
    block_ranges,
    read_blocks,
)
from shardmill.training.tfdata.remote import RemoteBytes, by_location
from shardmill.training.tfdata.verifying import Verifier


class LayoutReader(BlockReader):
    """Reads shards with a layout each. Blocks are decoded as they come, and can then be mixed."""

    def __init__(
        self,
        shards: list[Shard],
        layouts: list[RecordLayout],
        features: dict[str, Feature],
        verifier: Verifier | None,
        remote: RemoteBytes,
    ) -> None:
        self.file_paths = [shard.path for shard in shards]
        self.file_marks = [shard.crc32c for shard in shards]
        self.file_rows = [shard.records for shard in shards]
        self.row_bytes = max(layout.record_bytes for layout in layouts)
        # Only a network leaves the CPU idle; on a disk, threads cost more than they save.
        self.reads_in_parallel = not locations.is_local(shards[0].path)
        self._features = features
        self._shards = shards
        self._layouts = layouts
        self._verifier = verifier
        self._remote = remote

    def locators(self, spans: SpanTable) -> Locator:
        record_bytes = spans.pick([layout.record_bytes for layout in self._layouts])
        file_bytes = spans.pick([shard.bytes for shard in self._shards])
        return {
            "path": spans.paths(self.file_paths),
            "ranges": block_ranges(spans, file_bytes, 0, record_bytes),
            "record_bytes": record_bytes,
            "slots": spans.pick([self._slots(layout) for layout in self._layouts], np.int32),
        }

    def read(self, locator: Locator, spans: SpanTable) -> tf.data.Dataset:
        blocks = self._blocks(locator, spans)
        return blocks.map(lambda block: self._cut(block, locator["record_bytes"], locator["slots"]))

    def _blocks(self, locator: Locator, spans: SpanTable) -> tf.data.Dataset:
        path = spans.unstamp(locator["path"])
        if self._verifier:
            path = self._verifier.opening(path, read_through=False)
        return by_location(
            self.file_paths,
            locator["path"],
            local=lambda: read_blocks(path, locator["ranges"]),
            remote=lambda: self._remote.blocks(path, locator["ranges"]),
        )

    def _slots(self, layout: RecordLayout) -> list[tuple[int, int]]:
        slots = (layout.slots[name] for name in self._features)
        return [(slot.offset, slot.value_bytes) for slot in slots]

    def _cut(self, blocks: tf.Tensor, record_bytes: Any, slots: Any) -> TensorColumns:
        records = tf.reshape(tf.io.decode_raw(blocks, tf.uint8), [-1, record_bytes])
        if self._verifier:
            records = self._verifier.checked(records)
        return {
            name: _column(records, feature, slots[index][0], slots[index][1])
            for index, (name, feature) in enumerate(self._features.items())
        }


class SingleLayoutReader(LayoutReader):
    """Reads shards that share one layout. Blocks stay strings until a whole slab is decoded."""

    def read(self, locator: Locator, spans: SpanTable) -> tf.data.Dataset:
        return self._blocks(locator, spans)

    def join(self, blocks: tf.data.Dataset, count: int, block_rows: int) -> tf.data.Dataset:
        return blocks.batch(count)

    def decode(self, slab: tf.Tensor) -> TensorColumns:
        sizes = tf.strings.length(slab)
        # decode_raw wants strings of one size. Joining is a copy that most slabs can do without.
        blocks = tf.cond(
            tf.reduce_min(sizes, 0) == tf.reduce_max(sizes, 0),
            lambda: slab,
            lambda: tf.strings.reduce_join(slab, keepdims=True),
        )
        return self._cut(blocks, self.row_bytes, self._slots(self._layouts[0]))


def _column(records: tf.Tensor, feature: Feature, offset: Any, value_bytes: Any) -> tf.Tensor:
    stored = tf.slice(records, [0, offset], [-1, feature.type.width * value_bytes])
    return column_values(stored, feature, value_bytes)


def column_values(stored: tf.Tensor, feature: Feature, value_bytes: Any) -> tf.Tensor:
    """A feature's values, from a matrix that has their bytes in each row."""
    dtype, width = dtype_of(feature), feature.type.width
    rows = -1 if width else tf.shape(stored)[0]
    if feature.encoding == "int64_list":
        digits = tf.cast(tf.reshape(stored, [rows, width, value_bytes]), tf.int64) & 0x7F
        shifts = 7 * tf.range(value_bytes, dtype=tf.int64)
        values = tf.reduce_sum(tf.bitwise.left_shift(digits, shifts), axis=2)
    elif dtype == tf.bool:
        values = stored
    else:
        stored_type = tf.float32 if feature.encoding == "float_list" else dtype
        per_value = [stored_type.size] if stored_type.size > 1 else []
        values = tf.bitcast(tf.reshape(stored, [rows, width, *per_value]), stored_type)
    return tf.reshape(tf.cast(values, dtype), [rows, *feature.shape])
