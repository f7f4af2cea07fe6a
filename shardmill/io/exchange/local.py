"""The shuffle on one machine.

Sorted rows are spilled in a few slices of the key range. A slice is deleted as soon as its shards
are written, so the spill and the dataset are never both on disk whole.
"""

import os
import pickle
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from shardmill.io.dataset.census import Tally
from shardmill.io.dataset.manifest import Shard
from shardmill.io.dataset.shards import ShardTask
from shardmill.io.exchange.blocks import Block
from shardmill.io.exchange.spills import Run, read_range, sort_on_disk
from shardmill.io.storage import files

MAX_RUNS = 256  # With more files than this in a slice, a writer first merges its range of them.
_SLICE_KEYS = 1 << 61
_SLICES = [(first, first + _SLICE_KEYS - 1) for first in range(0, 1 << 64, _SLICE_KEYS)]


def spill(block: Block, folder: str) -> list[Run]:
    return [Run.write(part, folder) for keys in _SLICES if len(part := block.between(*keys))]


@dataclass(frozen=True)
class _Share:
    """What one writer needs of one slice."""

    runs: list[Run]
    first_key: int
    last_key: int
    receipts: list[str]  # Of all writers that read the slice.

    def blocks(self, folder: str) -> Iterator[Block]:
        keys = self.first_key, self.last_key
        if len(self.runs) <= MAX_RUNS:
            return read_range(self.runs, *keys)
        parts = (part for run in self.runs for part in read_range([run], *keys))
        return sort_on_disk(parts, *keys, folder)


@dataclass(frozen=True)
class SpillWriter:
    task: ShardTask
    shares: list[_Share]
    receipt: str  # A file that lists its shards, once they are written.

    def write(self, write: Callable[[ShardTask, Iterable[Block]], Iterable[Shard]]) -> list[Shard]:
        """If a runner calls it again, the rows may be gone, and the receipt answers."""
        if os.path.exists(self.receipt):
            return pickle.loads(files.read_bytes(self.receipt))
        folder = os.path.dirname(self.receipt)
        shards = list(write(self.task, (b for share in self.shares for b in share.blocks(folder))))
        files.write_bytes(self.receipt, pickle.dumps(shards))
        spent = (share for share in self.shares if all(map(os.path.exists, share.receipts)))
        files.discard_local([run.path for share in spent for run in share.runs])
        return shards


def plan_writers(tasks: list[ShardTask], tally: Tally, folder: str) -> list[SpillWriter]:
    writers = [
        SpillWriter(task, [], os.path.join(folder, f"{number}.written"))
        for number, task in enumerate(tasks)
    ]
    for name, split in tally.splits.items():
        own = [writer for writer in writers if writer.task.split == name]
        for first, last in _SLICES:
            runs = [run for run in split.runs if first <= run.first_key <= last]
            readers = [w for w in own if w.task.first_key <= last and first <= w.task.last_key]
            receipts = [reader.receipt for reader in readers]
            for reader in readers if runs else ():
                keys = max(first, reader.task.first_key), min(last, reader.task.last_key)
                reader.shares.append(_Share(runs, *keys, receipts))
    return writers
