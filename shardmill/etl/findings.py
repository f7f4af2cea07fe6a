"""The way back from the exchange, for what it found out about rows.

Findings are sent with their rows' ids as keys, and end in one file for each task and lane. Every
later pass reads that file beside the task's rows.
"""

import pickle
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from shardmill.core.blocks import Block
from shardmill.core.kernels.compiler import Ints, OutInts, Words, kernel
from shardmill.core.rows import Rows
from shardmill.etl.exchange.exchange import Delivery, KeyRange
from shardmill.etl.job import Job
from shardmill.etl.progress import Advance
from shardmill.io.storage import files


@dataclass
class TaskIds:
    """The range of ids of one task's rows. Ids rise within a task, and from task to task."""

    task: int
    rows: int = 0
    first: int = 1
    last: int = 0

    def noting(self, batches: Iterable[Rows]) -> Iterator[Rows]:
        """Pass on the batches that have rows."""
        for rows in filter(len, batches):
            self.first, self.last = self.first if self.rows else int(rows.ids[0]), int(rows.ids[-1])
            self.rows += len(rows)
            yield rows

    def holds(self, row_id: int) -> bool:
        return self.first <= row_id <= self.last


def task_ranges(lane: str, tasks: list[TaskIds]) -> list[KeyRange[str]]:
    return [
        KeyRange(lane, ids.first, max(ids.first, ids.last), _name(lane, ids.task)) for ids in tasks
    ]


def save_findings(job: Job, delivery: Delivery[str], advance: Advance) -> Iterator[None]:
    name, blocks = delivery.open()

    def fill(stream: BinaryIO) -> None:
        for block in blocks:
            advance()
            pickle.dump(block, stream, pickle.HIGHEST_PROTOCOL)
        pickle.dump(None, stream)

    job.scratch.write(name, fill)
    yield None


def with_findings(
    job: Job, lane: str, task: int, batches: Iterable[Rows]
) -> Iterator[tuple[Rows, Block, Ints]]:
    """A task's rows, each batch with a block of findings and each row's position in it, or -1.

    A batch is cut where a block ends, so that it never grows by more than one block.
    """
    with files.open_file(job.scratch.path(_name(lane, task))) as stream:
        block = Block.of_words(np.zeros(0, np.uint64), np.zeros((0, 0), np.uint64))
        ids, order, following = block.keys, np.zeros(0, np.int64), pickle.load(stream)
        for rows in batches:
            while len(rows):
                while following and not (len(ids) and ids[-1] >= rows.ids[0]):
                    block, following = following, pickle.load(stream)
                    ids = block.keys[order := block.order()]
                count = int(rows.ids.searchsorted(ids[-1], "right")) if following else len(rows)
                own, rows = rows.part(0, count), rows.part(count, len(rows))
                positions, first = np.empty(count, np.int64), ids.searchsorted(own.ids[0])
                _find_ids(ids[first:], order[first:], np.ascontiguousarray(own.ids), positions)
                yield own, block, positions


@kernel
def _find_ids(ids: Words, order: Ints, wanted: Words, positions: OutInts) -> None:
    """For each wanted id, what `order` has where `ids` has that id, or -1. Both lists rise."""
    at = 0
    for row in range(len(wanted)):
        while at < len(ids) and ids[at] < wanted[row]:
            at += 1
        positions[row] = order[at] if at < len(ids) and ids[at] == wanted[row] else -1


def _name(lane: str, task: int) -> str:
    return f"{lane}-{task}"
