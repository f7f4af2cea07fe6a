"""The fast path with checksums. The kernel that verifies a record also puts its values in place.

TensorFlow's ops would copy each slab three more times, and each op delays the start of an epoch.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from shardmill.core.kernels.compiler import Bytes, Ints, OutBytes, OutInts, kernel
from shardmill.core.kernels.memory import copy_bytes
from shardmill.training.tfdata.callbacks import call
from shardmill.training.tfdata.elements import TensorColumns
from shardmill.training.tfdata.layout_reader import SingleLayoutReader, column_values
from shardmill.training.tfdata.reader import Permutation
from shardmill.training.tfdata.verifying import is_sound

_ALIGNMENT = 64  # TensorFlow takes over an array that starts at a multiple, and copies any other.


class VerifiedLayoutReader(SingleLayoutReader):
    """Reads shards that share one layout, and decodes a slab in one call to Python."""

    def decode(self, slab: tf.Tensor) -> TensorColumns:
        return self._decode([slab], None)

    def decode_permuted(self, slab: tf.Tensor, permutation: Permutation) -> TensorColumns:
        return self._decode([slab, permutation.turn], permutation.drawn.astype(np.int64))

    def _decode(self, inputs: list[tf.Tensor], drawn: Ints | None) -> TensorColumns:
        offsets, value_bytes = np.array(self._slots(self._layouts[0]), np.int64).T.copy()
        sizes = value_bytes * [feature.type.width for feature in self._features.values()]

        def cut(blocks: Any, turn: Any = None) -> list[np.ndarray]:
            rows = sum(map(len, blocks)) // self.row_bytes
            places = np.arange(rows)
            if drawn is not None:
                _permute(drawn, int(turn) % len(drawn), places)
            out, starts = _aligned_parts(rows * sizes)
            for block in blocks:
                data = np.frombuffer(block, np.uint8)
                if not _cut_sound(data, self.row_bytes, offsets, sizes, places, starts, out):
                    assert self._verifier
                    self._verifier.report_damage()
                places = places[len(data) // self.row_bytes :]
            parts = zip(starts.tolist(), sizes.tolist(), strict=True)
            return [out[start : start + rows * size].reshape(rows, size) for start, size in parts]

        stored = call(cut, inputs, [tf.TensorSpec([None, size], tf.uint8) for size in sizes])
        return {
            name: column_values(stored[index], feature, int(value_bytes[index]))
            for index, (name, feature) in enumerate(self._features.items())
        }


def _aligned_parts(sizes: Ints) -> tuple[OutBytes, Ints]:
    """One buffer for parts of these sizes, and where each starts."""
    padded = sizes + -sizes % _ALIGNMENT
    out = np.empty(padded.sum() + _ALIGNMENT, np.uint8)
    return out, padded.cumsum() - padded + -out.ctypes.data % _ALIGNMENT


@kernel
def _permute(drawn: Ints, turn: int, places: OutInts) -> None:
    """Write the place to which `Permutation.apply` moves each row."""
    place = 0
    for value in drawn:
        row = value + turn - (len(drawn) if value + turn >= len(drawn) else 0)
        if row < len(places):
            places[row] = place
            place += 1


@kernel
def _cut_sound(
    block: Bytes,
    record_bytes: int,
    offsets: Ints,
    sizes: Ints,
    places: Ints,
    starts: Ints,
    out: OutBytes,
) -> bool:
    """Copy each record's features to its place in their columns. False if one is damaged."""
    for row in range(len(block) // record_bytes):
        record = row * record_bytes
        if not is_sound(block, record, record_bytes):
            return False
        for column in range(len(offsets)):
            target = starts[column] + places[row] * sizes[column]
            copy_bytes(out, target, block, record + offsets[column], sizes[column])
    return len(block) % record_bytes == 0
