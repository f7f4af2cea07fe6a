"""The private parts of TensorFlow that let us see a checkpoint as it is saved and restored.

A `tf.data` checkpoint fits only the chain of datasets that saved it, so adding a dataset that
records the rows would shut out every stored checkpoint. TensorFlow has no public hook beside the
chain. `tests/training/test_checkpoints.py` fails if these parts change.
"""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import tensorflow as tf
from tensorflow.core.framework.dataset_pb2 import CompressedElement
from tensorflow.core.framework.tensor_pb2 import TensorProto, VariantTensorDataProto
from tensorflow.python.data.ops.iterator_ops import OwnedIterator

_NOTE = "shardmill:"
_TRANSFORMATIONS = (
    *("apply", "batch", "bucket_by_sequence_length", "cache", "enumerate", "filter", "flat_map"),
    *("interleave", "map", "padded_batch", "prefetch", "ragged_batch", "rebatch", "repeat"),
    *("shard", "shuffle", "skip", "take", "take_while", "unbatch", "with_options"),
)

# The values that each iterator of a chain saved, by its name, such as "Iterator::Root::Prefetch".
SavedChain = dict[str, dict[str, Any]]


class Guard(Protocol):
    """Adds a note to each checkpoint, and raises an error for one that must not be restored."""

    @property
    def note(self) -> str: ...

    def check_note(self, note: str) -> None: ...

    def check_chain(self, saved: SavedChain) -> None:
        """Check a checkpoint that has no note."""

    def refuse_other_chain(self) -> None:
        """Explain a checkpoint that lacks the state of some iterator of the chain."""


class GuardedDataset(tf.data.Dataset):
    """The same dataset, with a guard on its checkpoints and on those of its transformations."""

    def __init__(self, dataset: tf.data.Dataset, guard: Guard) -> None:
        self._unguarded, self.guard = dataset, guard
        super().__init__(tf.data.experimental.to_variant(dataset))

    def _inputs(self) -> list[tf.data.Dataset]:
        return [self._unguarded]

    @property
    def element_spec(self) -> Any:
        return self._unguarded.element_spec

    def __iter__(self) -> Any:
        if not tf.executing_eagerly():
            return iter(self._unguarded)
        with tf.device(self._variant_tensor.device):
            return _GuardedIterator(self)


def _keeping_guard(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def transform(self: GuardedDataset, *arguments: Any, **options: Any) -> Any:
        return GuardedDataset(method(self._unguarded, *arguments, **options), self.guard)

    return transform


for _name in _TRANSFORMATIONS:
    setattr(GuardedDataset, _name, _keeping_guard(getattr(tf.data.Dataset, _name)))


class _GuardedIterator(OwnedIterator):
    """Saves the note as one more entry of the state, which TensorFlow's own iterator ignores."""

    def _serialize_to_tensors(self) -> dict[str, tf.Tensor]:
        state = super()._serialize_to_tensors()["_STATE"]
        if tf.executing_eagerly():
            state = tf.stack([*tf.unstack(state), _named_entry(_NOTE + self._dataset.guard.note)])
        return {"_STATE": state}

    def _restore_from_tensors(self, restored_tensors: dict[str, tf.Tensor]) -> Any:
        guard, state = self._dataset.guard, restored_tensors["_STATE"]
        if tf.executing_eagerly():
            entries = tf.unstack(state)
            last = _parse(entries[-1]).metadata.decode()
            if last.startswith(_NOTE):
                guard.check_note(last.removeprefix(_NOTE))
            else:
                guard.check_chain(dict(_values(_parse(entry)) for entry in entries))
        try:
            return super()._restore_from_tensors(restored_tensors)
        except tf.errors.NotFoundError as error:
            if "Iterator::Root" in error.message:
                guard.refuse_other_chain()
            raise


def _named_entry(name: str) -> tf.Tensor:
    entry = VariantTensorDataProto(type_name="tensorflow::Iterator", metadata=name.encode())
    proto = TensorProto(dtype=tf.variant.as_datatype_enum, variant_val=[entry])
    return tf.io.parse_tensor(proto.SerializeToString(), tf.variant)


def _parse(entry: tf.Tensor) -> VariantTensorDataProto:
    content = TensorProto.FromString(tf.io.serialize_tensor(entry).numpy()).tensor_content
    size_bytes = next(place for place, byte in enumerate(content, 1) if byte < 0x80)  # A varint.
    return VariantTensorDataProto.FromString(content[size_bytes:])


def _values(entry: VariantTensorDataProto) -> tuple[str, dict[str, Any]]:
    """An iterator's name, and its scalars by key."""
    name, *keys = entry.metadata.decode().split("@@")
    [packed] = entry.tensors
    parts = CompressedElement.FromString(packed.variant_val[0].metadata).component_metadata
    tensors = tf.raw_ops.UncompressElement(
        compressed=tf.io.parse_tensor(packed.SerializeToString(), tf.variant),
        output_types=[part.dtype for part in parts],
        output_shapes=[None] * len(parts),
    )
    return name, {
        key.rpartition(":")[2]: tensor.numpy()
        for key, tensor in zip(keys, tensors, strict=True)
        if tensor.shape.rank == 0 and tensor.dtype in (tf.int64, tf.string)
    }
