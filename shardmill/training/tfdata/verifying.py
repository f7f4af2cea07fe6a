"""Checksums for `load`. TensorFlow has no op for them, so its threads call our own code.

The checks are ops inside the functions that the input already runs. They add no dataset to it,
because a checkpoint only fits an input that is made of the same chain of datasets.
"""

import time
from typing import Any, NoReturn

import numpy as np
import tensorflow as tf

from shardmill.core.errors import DataError
from shardmill.core.kernels.compiler import Bytes, inline, kernel
from shardmill.core.kernels.crc32c import crc32c, masked_crc
from shardmill.core.kernels.memory import load32, load64
from shardmill.dataset.manifest import Shard
from shardmill.io.formats.tfrecord.framing import FOOTER, HEADER
from shardmill.io.storage import files
from shardmill.training.epochs.selection import check_file, reporting_loss
from shardmill.training.tfdata.callbacks import after, is_exiting, text_of

_READ_BYTES = 4 << 20


class Verifier:
    """Finds damage in the shards that a worker reads, and names the file."""

    def __init__(self, shards: list[Shard]) -> None:
        self._shards = {shard.path: shard for shard in shards}
        self._opened: dict[str, float] = {}  # When each path was last opened.
        self._sound: set[files.File] = set()  # The versions that have the manifest's checksum.

    def opening(self, path: tf.Tensor, *, read_through: bool) -> tf.Tensor:
        """The path, once its file is found to be there, and with `read_through` to be sound."""

        def check(encoded: Any) -> None:
            # An earlier release's checkpoint may name a path from which the dataset has moved.
            if shard := self._shards.get(text_of(encoded)):
                self._opened[shard.path] = time.monotonic()
                file = check_file(shard)
                if read_through and file not in self._sound:
                    _check_content(shard)
                    self._sound.add(file)

        return after(check, path)

    def checked(self, records: tf.Tensor) -> tf.Tensor:
        """A matrix of bytes with a framed record in each row, once every checksum is right."""

        def check(rows: np.ndarray) -> None:
            if not _are_sound(rows.reshape(-1), rows.shape[1]):
                self.report_damage()

        return after(check, records)

    def report_damage(self) -> NoReturn:
        """Name the file of a record that failed its checksum."""
        # Shuffled blocks do not say where they come from. Most likely it is a recent file.
        for path in sorted(self._shards, key=lambda path: -self._opened.get(path, 0)):
            _check_content(self._shards[path])
        raise DataError(
            f"a record was damaged when it was read, but {next(iter(self._shards))} and the other "
            "shards are sound now; load it again, since a cache keeps the damage, and check the "
            "disk, the memory and any checkpoint"
        )


@inline
def is_sound(data: Bytes, start: int, record_bytes: int) -> bool:
    """Whether a framed record has that length, and both of its checksums."""
    stop = start + record_bytes - FOOTER
    return (
        load64(data, start) == np.uint64(record_bytes - HEADER - FOOTER)
        and masked_crc(data, start, start + 8) == load32(data, start + 8)
        and masked_crc(data, start + HEADER, stop) == load32(data, stop)
    )


@kernel
def _are_sound(data: Bytes, record_bytes: int) -> bool:
    for start in range(0, len(data), record_bytes):  # noqa: SIM110, as numba has no generators.
        if not is_sound(data, start, record_bytes):
            return False
    return True


def _check_content(shard: Shard) -> None:
    checksum = 0
    with reporting_loss(shard), files.open_file(shard.path) as stream:
        while block := stream.read(_READ_BYTES):
            if is_exiting():
                return
            checksum = crc32c(block, checksum)
    if checksum != shard.crc32c:
        raise DataError(f"{shard.path} is damaged: its checksum is not the one in the manifest")
