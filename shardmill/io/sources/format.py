"""What a source format must do: tell a file's schema, cut it into pieces, and read a piece."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardmill.columns import Column
from shardmill.io.bad_records import Reject
from shardmill.io.files import File
from shardmill.io.sources.spec import SourceSpec
from shardmill.schema import Schema


@dataclass(frozen=True)
class Input:
    """One file, or one file for each column of `source.arrays`."""

    ordinal: int
    files: tuple[File, ...]
    split: str | None = None

    @property
    def path(self) -> str:
        return self.files[0].path

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)


@dataclass(frozen=True)
class Piece:
    """A part of an input that one worker can read alone."""

    input: Input
    start: int  # In the format's own unit, such as bytes or rows.
    stop: int
    first_record: int
    size: int  # About how many bytes of the file it covers.


@dataclass(frozen=True)
class Request:
    """What to read."""

    columns: Schema
    known: Schema  # All the source's columns.
    strict: bool  # The job uses every column, so one outside `known` would be lost: an error.
    reject: Reject

    @property
    def batch_bytes(self) -> int:
        """A few MB; more for wide tables, so that the cost per column stays a small share."""
        return min(max(4 << 20, len(self.columns) << 15), 64 << 20)


@dataclass(frozen=True, eq=False)
class Chunk:
    """Rows of one piece."""

    columns: dict[str, Column]
    records: NDArray[np.int64]  # Each row's number in its file, from 0.
    offsets: NDArray[np.int64] | None = None  # Each row's byte offset, where it has one.


class Format(ABC):
    """Instances are pickled to the workers. A result never depends on where pieces are cut."""

    aligns = False  # Whether it can read `source.arrays`.
    is_costly = True  # Whether reading costs more than keeping decoded rows for later phases.

    def __init__(self, spec: SourceSpec) -> None:
        self.spec = spec

    @abstractmethod
    def schema(self, source: Input) -> Schema:
        """The types of its columns, from a header or a sample. Empty for an empty file."""

    def cut(self, source: Input, piece_bytes: int) -> Iterable[Piece]:
        """Pieces of about `piece_bytes`, which together hold each record once."""
        return [Piece(source, 0, source.size, 0, source.size)]

    @abstractmethod
    def read(self, piece: Piece, request: Request) -> Iterator[Chunk]:
        """The piece's rows. `Source` widens types to the requested ones, and adds absent columns."""
