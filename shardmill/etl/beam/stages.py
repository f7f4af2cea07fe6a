"""The ways in which small elements cross a stage boundary. All work on every runner."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import apache_beam as beam

from shardmill.etl.passes import Pass
from shardmill.etl.progress import monitor_of


class Spread(beam.PTransform):
    """Hand the items of `expand(element)` to different workers, in a repeatable way."""

    def __init__(self, expand: Callable[[Any], Iterable[Any]]) -> None:
        super().__init__()
        self._expand = expand

    def expand(self, elements: beam.PCollection) -> beam.PCollection:
        expand = self._expand
        return (
            elements
            | "Number" >> beam.FlatMap(lambda element: enumerate(expand(element)))
            | beam.GroupByKey()
            | "Items" >> beam.FlatMap(lambda pair: pair[1])
        )


class RunPass(beam.PTransform):
    """Spread a pass's items and run its step on each, in the run's pool if it has one."""

    def __init__(self, run: str, work: Pass) -> None:
        super().__init__(work.name)
        self._run, self._work = run, work

    def expand(self, ready: beam.PCollection) -> beam.PCollection:
        run, work = self._run, self._work
        name, step = work.name, work.step  # Without the items, of which there may be many.

        def submit(element: Any) -> Iterable[tuple[int, Any]]:
            items = work.items(element)
            if pool := monitor_of(run).pool:
                work.submit(pool, items)
            return enumerate(items)

        def take(number: int, item: Any) -> Iterable[Any]:
            monitor = monitor_of(run)
            if monitor.pool:
                return monitor.pool.take((name, number), partial(step, item))
            with monitor.working():
                return step(item)

        return ready | Spread(submit) | beam.FlatMapTuple(take)


class Gather(beam.PTransform):
    """Call `reduce` once with all elements, of which there is at least one."""

    def __init__(self, reduce: Callable[[Iterable[Any]], Any]) -> None:
        super().__init__()
        self._reduce = reduce

    def expand(self, elements: beam.PCollection) -> beam.PCollection:
        reduce = self._reduce
        return (
            elements
            | "One key" >> beam.Map(lambda element: (0, element))
            | beam.GroupByKey()
            | "Reduce" >> beam.Map(lambda pair: reduce(pair[1]))
        )
