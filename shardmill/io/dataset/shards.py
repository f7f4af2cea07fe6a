"""Divide each split's shuffled rows into even shards, and write them."""

import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from shardmill.core import locations
from shardmill.core.columns import offsets_of
from shardmill.core.errors import ShardmillError
from shardmill.core.kernels.compiler import Bytes, Ints
from shardmill.core.kernels.crc32c import crc32c
from shardmill.io.dataset.census import HISTOGRAM_BITS, Tally
from shardmill.io.dataset.manifest import Shard
from shardmill.io.exchange.blocks import Block, order_of
from shardmill.io.formats.tfrecord.encoder import ConstantLengthEncoder, ExampleEncoder
from shardmill.io.formats.tfrecord.features import Feature, Layout
from shardmill.io.storage import files
from shardmill.spec.output import OutputSpec

_MIN_TASK_BYTES = 16 << 20
_ENCODE_BYTES = 1 << 19  # Small enough that a buffer is still in cache when it is written.
_GZIP_LEVEL = 1  # On scaled floats, higher levels take several times as long to gain a few percent.


@dataclass(frozen=True)
class ShardTask:
    """Consecutive shards, filled from the rows in a range of keys, after the first `skip`."""

    split: str
    shards: list[tuple[str, int]]  # Path relative to the dataset, and rows.
    first_key: int
    last_key: int
    skip: int
    features: dict[str, Feature]
    paddings: dict[str, int] | None  # Set for constant-length records.

    @property
    def rows(self) -> int:
        return sum(rows for _, rows in self.shards)


def paddings_of(tally: Tally, split: str) -> dict[str, int] | None:
    fixed = all(None not in one.shape and one.dtype != "bytes" for one in tally.features.values())
    return dict(tally.varint_bytes) if fixed and not tally.splits[split].missing else None


def layout_of(tally: Tally, split: str) -> Layout | None:
    paddings = paddings_of(tally, split)
    if paddings is None or not tally.splits[split].rows:
        return None
    return ConstantLengthEncoder(tally.features, paddings).layout


def plan_shards(tally: Tally, output: OutputSpec, run: str, max_tasks: int) -> list[ShardTask]:
    """Shards of one split differ by at most one row."""
    tasks, shift = [], 64 - HISTOGRAM_BITS
    suffix = ".tfrecord.gz" if output.compression == "gzip" else ".tfrecord"
    for name, split in sorted(tally.splits.items()):
        if not split.rows:
            continue
        layout = layout_of(tally, name)
        size = layout.record_bytes * split.rows if layout else split.record_bytes
        count = output.shard_count(name, split.rows, size)
        ranks = [split.rows * shard // count for shard in range(count + 1)]
        shards = [
            (f"{name}/part-{shard:05}-of-{count:05}-{run}{suffix}", stop - start)
            for shard, (start, stop) in enumerate(pairwise(ranks))
        ]
        totals = offsets_of(split.histogram)
        task_count = min(count, max_tasks, size // _MIN_TASK_BYTES + 1)
        for start, stop in pairwise(count * task // task_count for task in range(task_count + 1)):
            first, last = (
                totals.searchsorted([ranks[start], ranks[stop] - 1], "right") - 1
            ).tolist()
            keys = first << shift, (last + 1 << shift) - 1
            skip = ranks[start] - int(totals[first])
            paddings = paddings_of(tally, name)
            tasks.append(ShardTask(name, shards[start:stop], *keys, skip, tally.features, paddings))
    return tasks


def write_shards(task: ShardTask, blocks: Iterable[Block], folder: str) -> Iterator[Shard]:
    """`blocks` hold consecutive ranges of the task's keys."""
    encoder = (
        ExampleEncoder(task.features)
        if task.paddings is None
        else ConstantLengthEncoder(task.features, task.paddings)
    )
    queue = _Queue(blocks)
    for _ in queue.take(task.skip):
        pass
    for path, rows in task.shards:
        records: Iterable[Bytes | bytes] = (encoder.encode(*part) for part in queue.take(rows))
        size = checksum = 0
        with files.create(locations.join(folder, path)) as stream:
            for content in _gzip(records) if path.endswith(".gz") else records:
                stream.write(memoryview(content))  # type: ignore[arg-type]
                size, checksum = size + len(content), crc32c(content, checksum)
        yield Shard(path=path, records=rows, bytes=size, crc32c=checksum)


def _gzip(parts: Iterable[Bytes | bytes]) -> Iterator[bytes]:
    compressor = zlib.compressobj(_GZIP_LEVEL, wbits=16 | zlib.MAX_WBITS)
    yield from (compressor.compress(memoryview(part)) for part in parts)  # type: ignore[arg-type]
    yield compressor.flush()


class _Queue:
    """The rows of the blocks in key order, as a buffer and their positions in it."""

    def __init__(self, blocks: Iterable[Block]) -> None:
        self._blocks = iter(blocks)
        self._data: Bytes = np.empty(0, np.uint8)
        self._starts: Ints = np.empty(0, np.int64)
        self._step = 1

    def take(self, rows: int) -> Iterator[tuple[Bytes, Ints]]:
        while rows:
            while not len(self._starts):
                if (block := next(self._blocks, None)) is None:
                    raise ShardmillError("the shuffle delivered fewer rows than were counted")
                self._data, self._starts = block.data, block.offsets[order_of(block.keys)]
                self._step = _ENCODE_BYTES * len(block) // max(len(block.data), 1) + 1
            count = min(rows, self._step, len(self._starts))
            yield self._data, self._starts[:count]
            self._starts, rows = self._starts[count:], rows - count
