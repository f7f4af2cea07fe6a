"""How statistics cross a stage boundary."""

import pickle
import uuid
from typing import Any

import apache_beam as beam

from shardmill.io.storage.scratch import Scratch

_INLINE_BYTES = 8 << 20


class ByFile(beam.coders.Coder):
    """A coder with which a large value travels as the name of a scratch file.

    The local runner would copy its bytes many times, and a cluster limits an element's size.
    """

    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch

    def encode(self, value: Any) -> bytes:
        if self.estimate_size(value) <= _INLINE_BYTES:
            return pickle.dumps((None, value), 5)
        self._scratch.save(name := f"{uuid.uuid4().hex}.statistics", value)
        return pickle.dumps((name, None))

    def decode(self, encoded: bytes) -> Any:
        name, value = pickle.loads(encoded)
        return self._scratch.load(name) if name else value  # It stays: a bundle may run again.

    def estimate_size(self, value: Any) -> int:
        """Its size when pickled, found without copying its arrays."""
        arrays: list[pickle.PickleBuffer] = []
        rest = pickle.dumps(value, 5, buffer_callback=arrays.append)
        return len(rest) + sum(array.raw().nbytes for array in arrays)
