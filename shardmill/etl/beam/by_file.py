"""How statistics cross a stage boundary."""

import os
import pickle
import uuid
from typing import Any

import apache_beam as beam

from shardmill.io.storage import files

_INLINE_BYTES = 8 << 20


class ByFile(beam.coders.Coder):
    """A large value travels as the name of a file, if the workers share a `folder`.

    The local runner would copy its bytes many times, and hold most copies at once.
    """

    def __init__(self, folder: str | None) -> None:
        self._folder = folder

    def encode(self, value: Any) -> bytes:
        if not self._folder or self.estimate_size(value) <= _INLINE_BYTES:
            return pickle.dumps((None, value), 5)
        path = os.path.join(self._folder, f"{uuid.uuid4().hex}.statistics")
        with files.create(path) as stream:
            pickle.dump(value, stream, 5)
        return pickle.dumps((path, None))

    def decode(self, encoded: bytes) -> Any:
        path, value = pickle.loads(encoded)
        if not path:
            return value
        with files.open_file(path) as stream:  # It stays, since a bundle may run again.
            return pickle.load(stream)

    def estimate_size(self, value: Any) -> int:
        """Without copying its arrays."""
        arrays: list[pickle.PickleBuffer] = []
        rest = pickle.dumps(value, 5, buffer_callback=arrays.append)
        return len(rest) + sum(array.raw().nbytes for array in arrays)
