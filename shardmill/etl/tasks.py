"""Dividing a job's input into tasks."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from shardmill.io.formats.format import Piece
from shardmill.io.storage.scratch import Shelved

_Work = TypeVar("_Work")
_FILE_COST = 64 << 10  # What opening a file is worth, in bytes read.


@dataclass(frozen=True)
class Task(Generic[_Work]):
    """What one worker does at a time. It names its part of a list in scratch, so it is small."""

    number: int
    size: int  # Bytes of input.
    work: Shelved[_Work]


ReadTask = Task[list[Piece]]


@dataclass(frozen=True)
class TaskSizes:
    """How many bytes of input a runner wants in a task."""

    smallest: int
    largest: int
    workers: int = 1

    def at(self, total: int, left: int) -> int:
        """The size of the next task, when so many of the input's bytes are left.

        Larger tasks leave less to merge, as long as each worker gets several. They shrink towards
        the end, so that the workers finish together.
        """
        if self.workers == 1:
            return self.largest
        share = min(total // 8, left * 2 // 3) // self.workers
        return min(max(share, self.smallest), self.largest)

    def parts(self, size: int, total: int) -> int:
        """Among how many workers to share a piece that would otherwise keep the rest waiting."""
        return max(round(size / max(total // self.workers, self.smallest)), 1)


def group_pieces(pieces: Iterable[Piece], sizes: TaskSizes, total: int) -> list[list[Piece]]:
    """The pieces of each task, in input order. There is a task even if there are no pieces."""
    ordered = sorted(pieces, key=lambda piece: (piece.input.ordinal, piece.start))
    ordered = [part for piece in ordered for part in piece.divided(sizes.parts(piece.size, total))]
    groups: list[list[Piece]] = [[]]
    size, left = 0, sum(piece.size for piece in ordered)
    for piece in ordered:
        if size and size + piece.size // 2 > sizes.at(total, left + size):
            groups.append([])
            size = 0
        groups[-1].append(piece)
        size, left = size + piece.size + _FILE_COST, left - piece.size
    return groups
