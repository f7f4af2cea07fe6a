"""A record that cannot be used: where it is, and why."""

from collections.abc import Callable
from dataclasses import dataclass

from shardmill.errors import DataError


@dataclass(frozen=True)
class BadRecord:
    path: str
    record: int  # Counted from 0.
    offset: int | None  # Of its first byte, after decompression; None where a format has none.
    cause: str  # One of a few fixed phrases, by which the run counts rejections.
    detail: str = ""
    content: bytes = b""

    def __str__(self) -> str:
        offset = "" if self.offset is None else f" at byte {self.offset}"
        detail = f": {self.detail}" if self.detail else ""
        return f"{self.path}, record {self.record}{offset}: {self.cause}{detail}"


Reject = Callable[[BadRecord], None]


def fail(record: BadRecord) -> None:
    """The `Reject` that stops the run."""
    raise DataError(str(record))
