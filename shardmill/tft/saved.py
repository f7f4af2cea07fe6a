"""A stored TFT fit, and the columns that its outputs are stored as.

The fit is TFT's usual output folder, with a list of its inputs.
"""

import json
import os
import posixpath
import tempfile
import threading
from dataclasses import asdict
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf
import tensorflow_transform as tft
from numpy.typing import NDArray
from tensorflow_metadata.proto.v0 import schema_pb2
from tensorflow_transform.saved.saved_transform_io_v2 import SavedModelLoader
from tensorflow_transform.tf_metadata import metadata_io
from tfx_bsl.public import tfxio

from shardmill.core import locations
from shardmill.core.columns import Column, Texts, offsets_of
from shardmill.core.errors import DataError, SpecError
from shardmill.core.rows import RowError, Rows
from shardmill.core.schema import ColumnType, Schema
from shardmill.io.storage import files
from shardmill.tft.inputs import (
    TensorInput,
    TensorInputs,
    adapter_config,
    list_batch,
    short_batches,
    take,
)
from shardmill.transforms.traced_function import TracedFunction

_INPUTS, _TRACED = "inputs.json", "outputs.json"
_loading = threading.Lock()


def name_plain_lists(schema: schema_pb2.Schema) -> None:
    """Store a tensor with one ragged axis under its own name, not as `name$ragged_values`."""
    features = {feature.name: feature for feature in schema.feature}
    for group in schema.tensor_representation_group.values():
        for name, representation in group.tensor_representation.items():
            ragged = representation.ragged_tensor
            if ragged.feature_path.step and not any(part.row_length for part in ragged.partition):
                features[ragged.feature_path.step[0]].name = name
                ragged.feature_path.step[0] = name


def stored_types(name: str, feature: Any) -> Schema:
    """The columns that hold one output. The values come first, then any indices or lengths."""
    dtype = "bytes" if feature.dtype == tf.string else feature.dtype.name
    if isinstance(feature, tf.io.FixedLenFeature):
        return {name: ColumnType(dtype, tuple(feature.shape))}
    if isinstance(feature, tf.io.VarLenFeature):
        return {name: ColumnType(dtype, (None,))}
    if isinstance(feature, tf.io.SparseFeature):
        item_shape, positions = [], feature.index_key
    else:
        item_shape = [part.length for part in feature.partitions if hasattr(part, "length")]
        positions = [part.key for part in feature.partitions if hasattr(part, "key")]
    values = {feature.value_key: ColumnType(dtype, (None, *item_shape))}
    return values | dict.fromkeys(positions, ColumnType("int64", (None,)))


def to_columns(name: str, feature: Any, tensor: Any, rows: int) -> dict[str, Column]:
    is_ragged = isinstance(tensor, tf.RaggedTensor)
    found = int(tensor.nrows() if is_ragged else tf.shape(tensor)[0])
    if found != rows:
        message = (
            f"its output {name!r} has {found} rows for a batch of {rows}; it must keep them all"
        )
        raise SpecError(message, ("preprocessing_fn",))
    if isinstance(tensor, tf.SparseTensor):
        parts = _sparse_parts(tensor, rows)
    else:
        parts = _ragged_parts(tensor) if is_ragged else [(tensor.numpy(), None)]
    columns = {}
    # A VarLenFeature stores no indices, so it has fewer columns than there are parts.
    for (key, kind), (values, offsets) in zip(
        stored_types(name, feature).items(), parts, strict=False
    ):
        held = _texts(values) if kind.dtype == "bytes" else values
        columns[key] = Column(kind.dtype, held, None, offsets)
    return columns


def _texts(strings: NDArray[Any]) -> Texts:
    return Texts.from_list(strings.ravel().tolist()).reshape(strings.shape)


def _sparse_parts(tensor: tf.SparseTensor, rows: int) -> list[tuple[NDArray[Any], Any]]:
    indices = tensor.indices.numpy()
    order = np.lexsort(indices.T[::-1])
    offsets = offsets_of(np.bincount(indices[:, 0], minlength=rows))
    return [(part[order], offsets) for part in (tensor.values.numpy(), *indices.T[1:])]


def _ragged_parts(tensor: tf.RaggedTensor) -> list[tuple[NDArray[Any], Any]]:
    offsets, *inner = (level.numpy().astype(np.int64) for level in tensor.nested_row_splits)
    lengths = []
    for level in inner:
        lengths.append((np.diff(level), offsets))
        offsets = level[offsets]
    return [(tensor.flat_values.numpy(), offsets), *lengths]


def publish(
    written: str, folder: str, needed: TensorInputs, raw_schema: bytes, traced: TracedFunction
) -> None:
    """Complete what TFT has `written`, and copy it into the dataset."""
    output = tft.TFTransformOutput
    transformed = posixpath.join(written, output.TRANSFORMED_METADATA_DIR)
    metadata = metadata_io.read_metadata(transformed)
    name_plain_lists(metadata.schema)
    metadata_io.write_metadata(metadata, transformed)
    raw = tft.DatasetMetadata(schema_pb2.Schema.FromString(raw_schema))
    metadata_io.write_metadata(raw, posixpath.join(written, output.RAW_METADATA_DIR))
    for parent, _, names in tf.io.gfile.walk(written):
        for path in (posixpath.join(parent, name) for name in names):
            with tf.io.gfile.GFile(path, "rb") as stream:
                files.write_bytes(folder + path.removeprefix(written), stream.read())
    stored = {name: _to_json(name, wanted) for name, wanted in needed.items()}
    files.write_bytes(locations.join(folder, _INPUTS), json.dumps(stored).encode())
    files.write_bytes(locations.join(folder, _TRACED), traced.model_dump_json().encode())


def _to_json(name: str, wanted: TensorInput) -> str | dict[str, Any]:
    """The input as it is stored: only its column's type, where that says it all."""
    kind = wanted.columns[wanted.column]
    return str(kind) if wanted == TensorInput.of_column(name, kind) else asdict(wanted)


def _from_json(name: str, stored: str | dict[str, Any]) -> TensorInput:
    if isinstance(stored, str):
        return TensorInput.of_column(name, ColumnType.parse(stored))
    return TensorInput(**stored)


def open_fit(folder: str, run: str) -> "SavedFit":
    """The fit in `folder`, loaded once for all threads. A later `run` reads the folder again."""
    with _loading:
        return _open_fit(folder, run)


@lru_cache(maxsize=2)
def _open_fit(folder: str, run: str) -> "SavedFit":
    try:
        return SavedFit(folder)
    except (OSError, ValueError, tf.errors.OpError) as error:
        raise DataError(f"the TFT fit in {folder} cannot be read: {error}") from None


class SavedFit:
    """A stored fit, loaded so that it transforms rows."""

    def __init__(self, folder: str) -> None:
        stored = json.loads(files.read_bytes(locations.join(folder, _INPUTS)))
        self.needed = {name: _from_json(name, entry) for name, entry in stored.items()}
        self.traced = None  # A fit of 0.3.0 or before has no such record.
        if files.exists(path := locations.join(folder, _TRACED)):
            self.traced = TracedFunction.model_validate_json(files.read_bytes(path))
        # TensorFlow reads a local copy, so it needs no credentials or file systems of its own.
        self._copy = tempfile.TemporaryDirectory(prefix="shardmill-tft-")
        for file in files.glob(locations.resolve_glob("**", folder)):
            path = os.path.join(self._copy.name, file.path.removeprefix(folder).lstrip("/"))
            files.write_bytes(path, files.read_bytes(file.path))
        output = tft.TFTransformOutput(self._copy.name)
        self._features = dict(sorted(output.transformed_feature_spec().items()))
        self._adapter = tfxio.TensorAdapter(adapter_config(self.needed))
        self._model = SavedModelLoader(output.transform_savedmodel_dir)
        self._model.finalize(self.needed, self._features)

    @property
    def features(self) -> tuple[str, ...]:
        return tuple(self._features)

    def apply(self, rows: Rows) -> dict[str, Column]:
        parts = [self._transform(batch) for batch in short_batches(rows, self.needed)]
        if not parts:  # Many functions fail on a batch without rows.
            stored = (stored_types(*feature) for feature in self._features.items())
            return {
                name: Column.missing(kind, 0) for types in stored for name, kind in types.items()
            }
        return {
            name: Column.from_arrow(pa.chunked_array([part[name].to_arrow() for part in parts]))
            for name in parts[0]
        }

    def _transform(self, rows: Rows) -> dict[str, Column]:
        try:
            tensors = self._run(rows)
        except tf.errors.OpError as error:
            raise self._blame(rows, error) from None
        columns: dict[str, Column] = {}
        for name, feature in self._features.items():
            columns |= to_columns(name, feature, tensors[name], len(rows))
        return columns

    def _run(self, rows: Rows) -> dict[str, Any]:
        tensors = self._adapter.ToBatchTensors(list_batch(rows, self.needed))
        return self._model.apply_transform_model(tensors)

    def _blame(self, rows: Rows, error: tf.errors.OpError) -> RowError:
        """The error of the first row that fails, found by halving the batch."""
        while len(rows) > 1:
            half = len(rows) // 2
            try:
                self._run(first := take(rows, 0, half))
                rows = take(rows, half, len(rows))
            except tf.errors.OpError as earlier:
                rows, error = first, earlier
        return RowError("preprocessing_fn failed", cause_of(error), rows.ids)


def cause_of(error: tf.errors.OpError) -> str:
    """The kernel's own words, without the graph's stack before them and its nodes after."""
    before_nodes = error.message.partition("\n\t [[")[0]
    return before_nodes.strip().rpartition("\n")[2].strip()
