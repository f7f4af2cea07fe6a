"""Dividing each split's shuffled rows into even shards, and writing them."""

import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NoReturn

import numpy as np

from shardmill.core import locations
from shardmill.core.blocks import Block
from shardmill.core.columns import offsets_of
from shardmill.core.errors import ShardmillError
from shardmill.core.kernels.compiler import Bytes, Ints
from shardmill.core.kernels.crc32c import crc32c
from shardmill.core.kernels.ordered import order_of
from shardmill.dataset.commit import Destination
from shardmill.dataset.manifest import SHARD_SECTIONS, Shard
from shardmill.etl.counts import RowCounts
from shardmill.etl.exchange.exchange import Delivery, Exchange, KeyRange
from shardmill.etl.progress import Advance
from shardmill.etl.write.census import BIN_SHIFT, Census, row_hashes
from shardmill.io.formats.tfrecord.encoder import ConstantLengthEncoder, ExampleEncoder
from shardmill.io.formats.tfrecord.features import Feature, RecordLayout
from shardmill.io.storage import files
from shardmill.spec.output import OutputSpec

_ENCODE_BYTES = 1 << 19  # Small enough that a buffer is still in cache when it is written.
_SECTIONED_BYTES = 2 << 20  # A smaller shard is read through as fast as it is opened.
_GZIP_LEVEL = 1  # On scaled floats, higher levels take several times as long to gain a few percent.


@dataclass(frozen=True)
class WriterPlan:
    """One writer's consecutive shards, and the rows that it must be given for them.

    Those are the rows of whole bins of keys, of which it passes over the first `skip`.
    """

    folder: str
    shards: list[tuple[str, int]]  # Path relative to the folder, and rows.
    skip: int
    given_rows: int
    given_hash: int
    features: dict[str, Feature]
    paddings: dict[str, int] | None  # Set for constant-length records.


def layout_of(census: Census, split: str) -> RecordLayout | None:
    paddings = _paddings_of(census, split)
    if paddings is None or not census.splits[split].rows:
        return None
    return ConstantLengthEncoder(census.features, paddings).layout


def plan_writers(
    census: Census, output: OutputSpec, destination: Destination, exchange: Exchange
) -> list[KeyRange[WriterPlan]]:
    """A range of keys for each writer. The shards of one split differ by at most one row."""
    ranges = []
    suffix = ".tfrecord.gz" if output.compression == "gzip" else ".tfrecord"
    for name, split in sorted(census.splits.items()):
        if not split.rows:
            continue
        layout, paddings = layout_of(census, name), _paddings_of(census, name)
        size = layout.record_bytes * split.rows if layout else split.record_bytes
        count = output.shard_count(name, split.rows, size)
        exchange.check_room(name, split.spill_bytes, count)
        ranks = [split.rows * shard // count for shard in range(count + 1)]
        shards = [
            (f"{name}/part-{shard:05}-of-{count:05}-{destination.run}{suffix}", stop - start)
            for shard, (start, stop) in enumerate(pairwise(ranks))
        ]
        totals = offsets_of(split.bin_rows)
        writers = min(count, exchange.range_count(max(size, split.spill_bytes)))
        for start, stop in pairwise(count * writer // writers for writer in range(writers + 1)):
            first, end = totals.searchsorted([ranks[start], ranks[stop] - 1], "right").tolist()
            first -= 1
            plan = WriterPlan(
                destination.staging,
                shards[start:stop],
                ranks[start] - int(totals[first]),
                int(totals[end] - totals[first]),
                int(split.bin_hashes[first:end].sum()),
                census.features,
                paddings,
            )
            keys = first << BIN_SHIFT, (end << BIN_SHIFT) - 1
            ranges.append(KeyRange(name, *keys, plan, ranks[stop] - ranks[start]))
    return ranges


def write_shards(plan: WriterPlan, blocks: Iterable[Block]) -> Iterator[Shard]:
    """Write the shards. Raises at the end if the rows were not the planned ones."""
    encoder = (
        ExampleEncoder(plan.features)
        if plan.paddings is None
        else ConstantLengthEncoder(plan.features, plan.paddings)
    )
    queue = _Queue(plan, blocks)
    queue.drop(plan.skip)
    for path, rows in plan.shards:
        offsets: list[int] = []
        records: Iterable[Bytes | bytes] = _encode(encoder, queue, rows, offsets)
        size = checksum = 0
        with files.create(target := locations.join(plan.folder, path)) as stream:
            for content in _gzip(records) if path.endswith(".gz") else records:
                stream.write(memoryview(content))  # type: ignore[arg-type]
                size, checksum = size + len(content), crc32c(content, checksum)
        files.begin_flush(target)
        if plan.paddings is not None or path.endswith(".gz") or size <= _SECTIONED_BYTES:
            offsets = []  # A reader computes the places, or cannot seek, or need not.
        yield Shard(path=path, records=rows, bytes=size, crc32c=checksum, section_offsets=offsets)
    queue.finish()


def _encode(
    encoder: ExampleEncoder | ConstantLengthEncoder, queue: "_Queue", rows: int, offsets: list[int]
) -> Iterator[Bytes]:
    """A shard's records. Appends to `offsets` the byte at which each section of them starts."""
    size = 0
    bounds = (rows * section // SHARD_SECTIONS for section in range(SHARD_SECTIONS + 1))
    for start, stop in pairwise(bounds):
        offsets.append(size)
        for part in queue.take(stop - start):
            records = encoder.encode(*part)
            size += len(records)
            yield records


def _paddings_of(census: Census, split: str) -> dict[str, int] | None:
    features = census.features.values()
    is_fixed = all(None not in feature.shape and feature.dtype != "bytes" for feature in features)
    return dict(census.varint_bytes) if is_fixed and not census.splits[split].missing else None


def _gzip(parts: Iterable[Bytes | bytes]) -> Iterator[bytes]:
    compressor = zlib.compressobj(_GZIP_LEVEL, wbits=16 | zlib.MAX_WBITS)
    yield from (compressor.compress(memoryview(part)) for part in parts)  # type: ignore[arg-type]
    yield compressor.flush()


class _Queue:
    """A writer's rows in the order of their keys, checked against its plan."""

    def __init__(self, plan: WriterPlan, blocks: Iterable[Block]) -> None:
        self._plan, self._blocks = plan, iter(blocks)
        self._data: Bytes = np.empty(0, np.uint8)
        self._starts: Ints = np.empty(0, np.int64)
        self._rows_at_once, self._rows, self._hash = 1, 0, 0

    def take(self, rows: int) -> Iterator[tuple[Bytes, Ints]]:
        """The next rows, some at a time, as a buffer and their positions in it."""
        while rows:
            if not len(self._starts) and not self._refill():
                self._fail()
            count = min(rows, self._rows_at_once, len(self._starts))
            yield self._data, self._starts[:count]
            self._starts, rows = self._starts[count:], rows - count

    def drop(self, rows: int) -> None:
        for _ in self.take(rows):
            pass

    def finish(self) -> None:
        while self._refill():
            pass
        if (self._rows, self._hash) != (self._plan.given_rows, self._plan.given_hash):
            self._fail()

    def _refill(self) -> bool:
        if (block := next(self._blocks, None)) is None:
            return False
        hashes = row_hashes(block)
        self._rows += len(block)
        self._hash = (self._hash + int(hashes.sum())) % 2**64
        # Neighbouring writers share a bin, so both must order rows with equal keys alike.
        order = order_of(block.keys, hashes.view(np.int64).reshape(-1, 1))
        self._data, self._starts = block.data, block.offsets[order]
        self._rows_at_once = _ENCODE_BYTES * len(block) // max(len(block.data), 1) + 1
        return True

    def _fail(self) -> NoReturn:
        raise ShardmillError(
            f"the rows that reached the writer of {self._plan.shards[0][0]} are not those that "
            "were packed, so nothing was committed; run it again"
        )


@dataclass(frozen=True)
class Totals:
    """The facts that travel with packed rows."""

    counts: RowCounts
    census: Census

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(self.counts + other.counts, self.census + other.census)


def settle_writers(
    totals: Totals, output: OutputSpec, destination: Destination, exchange: Exchange
) -> list[KeyRange[WriterPlan]]:
    """Plan the shards of all rows, and keep the totals for the commit."""
    exchange.scratch.save("totals", totals)
    return plan_writers(totals.census, output, destination, exchange)


def settled_totals(exchange: Exchange) -> Totals:
    return exchange.scratch.load("totals")


def write(delivery: Delivery[WriterPlan], advance: Advance) -> Iterator[list[Shard]]:
    """One writer's shards, once all are written and its rows have been checked."""
    shards = []
    for shard in write_shards(*delivery.open()):
        advance(shard.records, shard.records)
        shards.append(shard)
    yield shards
