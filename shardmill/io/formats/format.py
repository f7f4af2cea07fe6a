"""What a source format must do: tell a file's schema, cut it into pieces, and read a piece."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import BinaryIO, Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.core.columns import Column
from shardmill.core.errors import DataError
from shardmill.core.schema import Schema
from shardmill.io.formats.bad_records import BadRecord, Faults, Reject, leave_out
from shardmill.io.storage.files import File
from shardmill.spec.source import SourceSpec

RECORD_BITS = 40  # Of a row's id. The bits above them hold its input's ordinal.

_MEASURED_BYTES = 1 << 20  # Decompression reads ahead, so less of a file would mislead.
_MOST_MEASURED_IN_MEMORY = 512 << 20

FolderValues = tuple[tuple[str, str | None], ...]  # Names and their text; None is missing.

# How a column is stored, where it takes more than a copy to read it.
Conversion = Literal[
    "decimal",
    "duration",
    "map",
    "tensor",
    "permuted tensor",
    "folder with =",
    "quoted missing word",
    "tabs at the end",
]


@dataclass(frozen=True)
class StoredTypes:
    """What a dataset's own description says of its shards."""

    types: Schema
    raw: frozenset[str]  # The features that hold packed numbers.
    table: pa.Schema | None = None  # A Delta table's columns, but for those of its partitions.


@dataclass(frozen=True)
class Input:
    """One file, one file for each column of `source.arrays`, or some one-row files of a folder."""

    ordinal: int
    files: tuple[File, ...]
    split: str | None = None
    stored: StoredTypes | None = field(default=None, compare=False)
    folder_values: FolderValues = ()  # From the `name=value` folders below the glob's fixed start.

    @property
    def path(self) -> str:
        return self.files[0].path

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def first_id(self) -> int:
        """The row id of record 0."""
        return self.ordinal << RECORD_BITS


@dataclass(frozen=True)
class Piece:
    """A part of an input that one worker can read alone."""

    input: Input
    start: int  # In the format's own unit, such as bytes or rows.
    stop: int
    first_record: int
    size: int  # About how many bytes of the file it covers.

    def divided(self, parts: int) -> list["Piece"]:
        """Up to so many smaller pieces, if their format can make them by repeating some work."""
        return [self]


@dataclass(frozen=True)
class ReadRequest:
    """The columns to read from a piece, and what to do with all that does not fit them."""

    columns: Schema
    known: Schema  # All the source's columns.
    strict: bool  # The job uses every column, so one outside `known` would be lost: an error.
    reject: Reject
    ignores: Callable[[str], bool]  # Whether the spec leaves a column out.

    @property
    def batch_bytes(self) -> int:
        """A batch's size: a few MB, or more in a wide table, to spread the cost per column."""
        count = len(self.columns)
        return min(max(4 << 20, min(count << 18, 12 << 20), count << 15), 64 << 20)

    def would_lose(self, name: str) -> bool:
        """Whether a file's column is one that the job should get, and cannot."""
        return self.strict and name not in self.known and not self.ignores(name)

    def check_columns(self, names: Iterable[str], path: str) -> None:
        """Refuse a file whose header lists a column that would be lost."""
        if lost := list(filter(self.would_lose, names)):
            raise DataError(
                f"{path} has the column {lost[0]!r}, which would be lost, since the sampled files "
                f"lack it; declare it under source.schema, or {leave_out(lost[0])}"
            )

    def reject_rows(self, faults: Faults, bad: Callable[[int, str, str], BadRecord]) -> None:
        for row in sorted(faults):
            self.reject(bad(row, *faults[row]))


@dataclass(frozen=True, eq=False)
class Chunk:
    """Rows of one piece."""

    columns: dict[str, Column]
    records: NDArray[np.int64]  # Each row's number in its file, from 0.
    offsets: NDArray[np.int64] | None = None  # Each row's byte offset, where it has one.
    progress: int = 0  # How many of the piece's stored bytes have been read so far, if known.

    def take(self, rows: NDArray[np.int64]) -> "Chunk":
        """The rows at these rising positions."""
        if len(rows) == len(self.records):
            return self
        columns = {name: column.take(rows) for name, column in self.columns.items()}
        offsets = None if self.offsets is None else self.offsets[rows]
        return Chunk(columns, self.records[rows], offsets, self.progress)


def sound_rows(count: int, faults: Faults) -> NDArray[np.int64]:
    return np.delete(np.arange(count), list(faults))


class Format(ABC):
    """A reader of one kind of file.

    Instances are pickled to the workers. A result never depends on where pieces are cut.
    """

    aligns = False  # Whether the format can read `source.arrays`.
    is_costly = True  # Whether reading costs more than keeping decoded rows for later phases.
    has_header = True  # Whether a file names all its columns, so that a sample misses none.
    stores_conversions = False  # Whether `schema` finds `conversions` in the types of a file.
    row_is_file = False  # Whether each of an input's files is one record.
    sampled_files = 64  # How many inputs the schema is inferred from.
    sampled_bytes = 64 << 20  # How much is read of those inputs together.
    derived: frozenset[str] = frozenset()  # The columns that come from a file's place.

    def __init__(self, spec: SourceSpec) -> None:
        self.spec = spec
        self.unsupported: dict[str, str] = {}  # The stored types that no column holds, by name.
        self.passed_over: dict[str, int] = {}  # The matched files that are no input, by reason.
        self.conversions: dict[str, Conversion] = {}  # By the name of a sampled column.
        # The conversions that would move a key of an earlier fit, each with its refusal.
        self.moving_keys: dict[tuple[str, str], str] = {}

    @abstractmethod
    def schema(self, source: Input, sample_bytes: int) -> Schema:
        """The types of an input's columns, from a header or a sample. Empty for an empty file.

        A column that the spec ignores may have any type.
        """

    def settle(self, schemas: dict[str, Schema]) -> dict[str, Schema]:
        """The sampled files' schemas by path, with what only all of them together can decide."""
        return schemas

    def cut(self, source: Input, piece_bytes: int) -> Iterable[Piece]:
        """Pieces of about `piece_bytes`, which together hold each record once.

        A piece whose `stop` is moved to a later piece's must read on through that one.
        """
        return [Piece(source, 0, source.size, 0, source.size)]

    def record_of(self, inputs: Iterable[Input], row_id: int) -> tuple[str, int]:
        """The file of a row of one of these inputs, and the number of its record."""
        ordinal, record = divmod(row_id, 1 << RECORD_BITS)
        listed = next(listed for listed in inputs if listed.ordinal == ordinal)
        return (listed.files[record].path, 0) if self.row_is_file else (listed.path, record)

    def unpacked(self, stream: BinaryIO, path: str) -> Iterator[bytes] | None:
        """A file's content in blocks, if the file is one compressed stream."""
        return None

    def decoded_bytes(self, source: Input, request: ReadRequest) -> int:
        """About how much memory the requested columns of a whole input take."""
        size = 0
        for piece in self.cut(source, 1 << 62):
            for chunk in self.read(piece, request):
                size += sum(column.nbytes for column in chunk.columns.values())
                if chunk.progress >= _MEASURED_BYTES or size >= _MOST_MEASURED_IN_MEMORY:
                    return size * source.size // (chunk.progress or source.size)
        return size

    @abstractmethod
    def read(self, piece: Piece, request: ReadRequest) -> Iterator[Chunk]:
        """The piece's columns. `Source` casts them to the wanted types and adds absent ones."""
