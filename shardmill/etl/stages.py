"""The two ways in which small elements cross a stage boundary. Both work on every runner."""

from collections.abc import Callable, Iterable
from typing import Any

import apache_beam as beam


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
