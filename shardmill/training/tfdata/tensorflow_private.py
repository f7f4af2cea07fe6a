"""The private parts of TensorFlow that show a chain of datasets, and its checkpoints.

A `tf.data` checkpoint fits only the chain of datasets that saved it, so adding a dataset that
records the rows would shut out every stored checkpoint. TensorFlow has no public hook beside the
chain, and no public way to walk it. `tests/training/test_checkpoints.py` and `test_selecting.py`
fail if these parts change.
"""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import tensorflow as tf
from tensorflow.core.framework.dataset_pb2 import CompressedElement
from tensorflow.core.framework.tensor_pb2 import TensorProto, VariantTensorDataProto
from tensorflow.python.data.ops.iterator_ops import OwnedIterator
from tensorflow.python.data.ops.repeat_op import _RepeatDataset

_NOTE = "shardmill:"
_KEEPING_VALUES = (
    *("cache", "filter", "prefetch", "repeat", "shard", "shuffle", "skip", "take", "take_while"),
    *("unbatch", "with_options"),
)
_OTHER_TRANSFORMATIONS = (
    *("batch", "bucket_by_sequence_length", "enumerate", "flat_map", "interleave", "map"),
    *("padded_batch", "ragged_batch", "rebatch"),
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
    """The same dataset, with a guard on its checkpoints and on those of its transformations.

    `lists_with_id_zero` names the columns that zeros must not pad, until their values may change.
    """

    def __init__(
        self,
        dataset: tf.data.Dataset,
        guard: Guard,
        lists_with_id_zero: Callable[[], list[str]] = list,
    ) -> None:
        self._unguarded, self.guard, self.lists_with_id_zero = dataset, guard, lists_with_id_zero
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


def _keeping_guard(name: str) -> Callable[..., Any]:
    method = getattr(tf.data.Dataset, name)

    @functools.wraps(method)
    def transform(self: GuardedDataset, *arguments: Any, **options: Any) -> Any:
        result = method(self, *arguments, **options)
        if name == "apply" and isinstance(result, GuardedDataset):
            return result
        lists = self.lists_with_id_zero if name in _KEEPING_VALUES else list
        return GuardedDataset(result, self.guard, lists)

    return transform


for _name in ("apply", *_KEEPING_VALUES, *_OTHER_TRANSFORMATIONS):
    setattr(GuardedDataset, _name, _keeping_guard(_name))


def is_repeated(dataset: tf.data.Dataset) -> bool:
    """Whether the dataset makes several passes over an earlier one, unless that is a constant."""
    while len(inputs := dataset._inputs()) == 1:
        is_constant = not inputs[0]._inputs() and inputs[0].cardinality() == 1
        if isinstance(dataset, _RepeatDataset) and dataset._count > 1 and not is_constant:
            return True
        [dataset] = inputs
    return False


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
