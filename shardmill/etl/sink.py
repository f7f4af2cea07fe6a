"""The shuffle and the shard writers, as Beam steps."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial, reduce
from typing import Any, Protocol

import apache_beam as beam

from shardmill.etl.beam.stages import Gather, RunPass
from shardmill.etl.passes import Pass
from shardmill.etl.steps.writing import Blocks, Sink, Visit, count_and_spill, write, write_spilled
from shardmill.io.dataset.census import Tally
from shardmill.io.dataset.manifest import Shard
from shardmill.io.dataset.shards import ShardTask, plan_shards
from shardmill.io.exchange.blocks import Block, sort_buffers
from shardmill.io.exchange.local import plan_writers
from shardmill.io.exchange.spills import sort_on_disk

FAN_OUT = 64  # The most parts that a block is cut into in one level of a distributed shuffle.
_LOCAL_WRITERS = 256  # At most, for each split.


class Scan(Protocol):
    """Rows that can be visited more than once."""

    def __call__(
        self, label: str, after: beam.PCollection | None, visit: Visit
    ) -> beam.PCollection:
        """Call `visit(pack, context)` for each group of rows, once `after` holds its one element.

        That element is the context. `pack(tally)` counts the rows and gives them as blocks.
        """


class WriteShards(beam.PTransform):
    """Shuffle and write. The result is one element: the tally, and the shards in staging.

    `check` sees the tally before any shard is written.
    """

    def __init__(self, sink: Sink, scan: Scan, check: Callable[[Tally], Tally]) -> None:
        super().__init__()
        self._sink, self._scan, self._check = sink, scan, check

    def expand(self, _: Any) -> beam.PCollection:
        sink, check = self._sink, self._check
        tally = (
            self._scan("Pack", None, partial(count_and_spill, sink))
            | "One key" >> beam.Map(lambda part: (0, part))
            | "Total" >> beam.CombinePerKey(lambda parts: reduce(Tally.merge, parts, Tally()))
            | "Check" >> beam.MapTuple(lambda _, total: check(total))
        )
        written = self._from_spill(tally) if sink.scratch else self._from_shuffle(tally)
        return written | "Shards" >> Gather(_collect)

    def _from_spill(self, tally: beam.PCollection) -> beam.PCollection:
        sink = self._sink

        def tasks(total: Tally) -> list[Any]:
            assert sink.scratch
            planned = _plan(sink, total, _LOCAL_WRITERS)
            return [*plan_writers(planned, total, sink.scratch), _slim(total)]

        writing = Pass("Write", tasks, partial(write_spilled, sink))
        return tally | RunPass(sink.destination.run, writing)

    def _from_shuffle(self, tally: beam.PCollection) -> beam.PCollection:
        """Rows are packed a second time, now that it is known which writer each belongs to."""
        sink = self._sink
        tasks = tally | "Plan" >> beam.Map(lambda total: _plan(sink, total, FAN_OUT**sink.levels))
        routed = self._scan(
            "Route", tasks, lambda pack, all_: _route(pack(Tally()), all_, sink.levels)
        )
        for level in range(1, sink.levels):
            routed = (
                routed
                | f"Level {level}" >> beam.GroupByKey()
                | f"Route {level}" >> beam.FlatMap(_route_further, sink.levels - level)
            )
        # Beam would try to give the union of two dataclasses a schema.
        written = beam.FlatMap(_write_group, sink).with_output_types(Any)
        keep = beam.Map(_slim).with_output_types(Any)
        return (
            routed | beam.GroupByKey() | "Write" >> written,
            tally | "Keep" >> keep,
        ) | beam.Flatten()


def _plan(sink: Sink, tally: Tally, max_tasks: int) -> list[ShardTask]:
    tasks = plan_shards(tally, sink.output, sink.destination.run, max_tasks)
    sink.monitor.begin("write", sum(task.rows for task in tasks))
    return tasks


def _slim(tally: Tally) -> Tally:
    return replace(
        tally, splits={name: replace(one, runs=[]) for name, one in tally.splits.items()}
    )


def _collect(elements: Iterable[Tally | Shard]) -> tuple[Tally, list[Shard]]:
    everything = list(elements)
    (tally,) = (element for element in everything if isinstance(element, Tally))
    shards = (element for element in everything if isinstance(element, Shard))
    return tally, sorted(shards, key=lambda shard: shard.path)


def _route(blocks: Blocks, tasks: list[ShardTask], levels: int) -> Iterator[Any]:
    """Cut sorted blocks at the key ranges of groups of tasks, and key each part by its group.

    The tasks travel with the parts, since a side input would make Dask compute them again.
    """
    size = FAN_OUT ** (levels - 1)
    for split, block in sort_buffers(blocks):
        own = [task for task in tasks if task.split == split]
        for group in (own[start : start + size] for start in range(0, len(own), size)):
            if len(part := block.between(group[0].first_key, group[-1].last_key)):
                yield group[0].shards[0][0], (group, part)


def _unzip(
    parts: Iterable[tuple[list[ShardTask], Block]],
) -> tuple[list[ShardTask], Iterator[Block]]:
    rest = iter(parts)
    tasks, first = next(rest)
    return tasks, (block for source in ([(tasks, first)], rest) for _, block in source)


def _route_further(group: tuple[str, Iterable[Any]], levels: int) -> Iterator[Any]:
    tasks, blocks = _unzip(group[1])
    return _route(((tasks[0].split, block) for block in blocks), tasks, levels)


def _write_group(group: tuple[str, Iterable[Any]], sink: Sink) -> Iterator[Shard]:
    (task,), blocks = _unzip(group[1])
    with sink.monitor.working():
        yield from write(sink, task, sort_on_disk(blocks, task.first_key, task.last_key))
