"""From batches of features to shards, for a spec's job and for `WriteDataset` alike."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from shardmill.core.rows import Rows
from shardmill.etl.counts import RowCounts
from shardmill.etl.progress import Advance
from shardmill.etl.steps.sending import Sent
from shardmill.io.dataset.census import Census
from shardmill.io.dataset.commit import Destination
from shardmill.io.dataset.manifest import Shard
from shardmill.io.dataset.shards import WriterPlan, plan_writers, write_shards
from shardmill.io.exchange.exchange import Delivery, Exchange, KeyRange
from shardmill.spec.output import OutputSpec


@dataclass(frozen=True)
class Totals:
    """The facts that travel with packed rows."""

    counts: RowCounts
    census: Census

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(self.counts + other.counts, self.census + other.census)


def pack_rows(
    batches: Iterable[Rows], counts: RowCounts, output: OutputSpec, exchange: Exchange
) -> Sent:
    """Turn rows into the bytes that will be written, and send them into the exchange."""
    census = Census()
    spills = exchange.send(census.pack(batches, output.seed))
    return Sent(spills, Totals(counts, census))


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
