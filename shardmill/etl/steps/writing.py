"""What workers do to shuffle and write. Nothing here knows of Beam's graph."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from shardmill.etl.progress import Monitor, monitor_of
from shardmill.io.dataset.census import Tally
from shardmill.io.dataset.commit import Destination
from shardmill.io.dataset.manifest import Shard
from shardmill.io.dataset.shards import ShardTask, write_shards
from shardmill.io.exchange.blocks import Block, sort_buffers
from shardmill.io.exchange.local import SpillWriter, spill
from shardmill.spec.output import OutputSpec

Blocks = Iterator[tuple[str, Block]]
Visit = Callable[[Callable[[Tally], Blocks], Any], Iterable[Any]]


@dataclass(frozen=True)
class Sink:
    output: OutputSpec
    destination: Destination
    scratch: str | None  # A folder on a disk that all workers share. None for Beam's shuffle.
    levels: int = 1  # Of Beam's shuffle.

    @property
    def monitor(self) -> Monitor:
        return monitor_of(self.destination.run)


def count_and_spill(sink: Sink, pack: Callable[[Tally], Blocks], _: Any) -> list[Tally]:
    tally = Tally()
    for split, block in sort_buffers(pack(tally)) if sink.scratch else pack(tally):
        if sink.scratch:
            tally.split(split).runs += spill(block, sink.scratch)
    return [tally]


def write(sink: Sink, task: ShardTask, blocks: Iterable[Block]) -> Iterator[Shard]:
    for shard in write_shards(task, blocks, sink.destination.staging):
        sink.monitor.advance(shard.records, shard.records)
        yield shard


def write_spilled(sink: Sink, item: SpillWriter | Tally) -> Iterable[Shard | Tally]:
    """The tally only passes through, on its way to the commit."""
    return [item] if isinstance(item, Tally) else item.write(partial(write, sink))
