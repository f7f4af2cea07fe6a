"""The general path: records of any length and TensorFlow's parser, with every checksum verified."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from shardmill.dataset.manifest import Shard
from shardmill.io.formats.tfrecord.features import Feature
from shardmill.serving.raw_tensors import decode_numbers
from shardmill.training.tfdata.elements import TensorColumns
from shardmill.training.tfdata.reader import BlockReader, Locator, SpanTable, read_strings
from shardmill.training.tfdata.remote import RemoteRecords, by_location
from shardmill.training.tfdata.verifying import Verifier

_LIST_TYPES = {"float_list": tf.float32, "int64_list": tf.int64, "bytes_list": tf.string}


def dtype_of(feature: Feature) -> tf.DType:
    return tf.as_dtype(feature.type.numpy)


class ExampleReader(BlockReader):
    """Reads shards of any layout and compression, a record at a time."""

    must_parse = True

    def __init__(
        self,
        shards: list[Shard],
        features: dict[str, Feature],
        fill_rows: Mapping[str, np.ndarray],
        compression: str | None,
        verifier: Verifier | None,
    ) -> None:
        self.file_paths = [shard.path for shard in shards]
        self.file_marks = [shard.crc32c for shard in shards]
        self.file_rows = [shard.records for shard in shards]
        self.row_bytes = max(sum(s.bytes for s in shards) // max(sum(self.file_rows), 1), 1)
        self._compression = (compression or "").upper()
        self._features, self._verifier = features, verifier
        self._remote = RemoteRecords(shards)
        self._specs = {
            name: _spec(feature, fill_rows.get(name)) for name, feature in features.items()
        }

    def locators(self, spans: SpanTable) -> Locator:
        return {"path": spans.paths(self.file_paths), "start": spans.starts, "rows": spans.rows}

    def read(self, locator: Locator, spans: SpanTable) -> tf.data.Dataset:
        path = spans.unstamp(locator["path"])
        start, rows = locator["start"], locator["rows"]
        return by_location(
            self.file_paths,
            locator["path"],
            local=lambda: self._read_local(path, start, rows, spans),
            remote=lambda: self._remote.blocks(path, start, rows, spans.block_rows),
        )

    def _read_local(self, path: Any, start: Any, rows: Any, spans: SpanTable) -> tf.data.Dataset:
        if self._verifier:  # TensorFlow verifies each record, but its error does not name the file.
            path = self._verifier.opening(path, read_through=True)
        records = read_strings(tf.raw_ops.TFRecordDataset, path, compression_type=self._compression)
        if spans.rows.sum() < sum(self.file_rows):
            records = records.skip(start).take(rows)
        return records.batch(spans.block_rows)

    def parse(self, rows: tf.Tensor) -> TensorColumns:
        stored = tf.io.parse_example(rows, self._specs)
        return {name: _restore(stored[name], feature) for name, feature in self._features.items()}


def _spec(feature: Feature, filler: np.ndarray | None) -> Any:
    if feature.encoding == "raw":
        absent = b"" if feature.type.is_list else None
        if filler is not None:
            absent = filler.astype(filler.dtype.newbyteorder("<")).tobytes()
        return tf.io.FixedLenFeature((), tf.string, absent)
    stored = _LIST_TYPES[feature.encoding]
    if feature.type.is_list:
        return tf.io.RaggedFeature(stored, row_splits_dtype=tf.int64)
    default = None if filler is None else tf.constant(filler.tolist(), stored)
    return tf.io.FixedLenFeature(feature.shape, stored, default)


def _restore(stored: Any, feature: Feature) -> Any:
    """A parsed feature in the dtype and shape that the manifest records."""
    dtype, item_shape = dtype_of(feature), feature.type.item_shape
    if feature.encoding != "raw":
        values = stored if stored.dtype == dtype else tf.cast(stored, dtype)
        if not (feature.type.is_list and item_shape):
            return values
        flat, counts = values.values, values.row_lengths()
    elif feature.type.is_list:
        flat = decode_numbers(tf.strings.reduce_join(stored), dtype)
        counts = tf.cast(tf.strings.length(stored), tf.int64) // dtype.size
    else:
        rows = tf.reshape(decode_numbers(stored, dtype), [tf.shape(stored)[0], *item_shape])
        return tf.ensure_shape(rows, [stored.shape[0], *item_shape])
    items = tf.reshape(flat, [-1, *item_shape])
    return tf.RaggedTensor.from_row_lengths(items, counts // math.prod(item_shape), validate=False)
