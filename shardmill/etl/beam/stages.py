"""The parts of a graph: where tasks run, how elements cross stages, and how they add up.

The stages make one chain, with no tagged outputs, which Beam's Dask runner gets wrong, and no side
inputs, which it computes again for each task.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial, reduce
from operator import add
from typing import Any, TypeVar

import apache_beam as beam

from shardmill.etl.exchange.exchange import Exchange, KeyRange, Sent
from shardmill.etl.fit.statistics import Subtotal
from shardmill.etl.progress import Advance, unwatched
from shardmill.transforms.expressions.analyzer import Accumulator, Analyzer
from shardmill.transforms.expressions.table import Table

_Task = TypeVar("_Task")
_Result = TypeVar("_Result")

SENDERS_AT_ONCE = 64


class Workers:
    """Runs each task in the thread that Beam gave it to. A runner with a pool overrides this."""

    def begin(self, stage: str, total: int = 0) -> None:
        """Note that a stage starts, and how much it has to do."""

    def share(self, tasks: Sequence[_Task]) -> list[Sequence[_Task]]:
        """The tasks as elements, for Beam to spread."""
        return [[task] for task in tasks]

    def stream(
        self, work: Callable[[Any, Advance], Iterable[_Result]], task: Any
    ) -> Iterator[_Result]:
        """Run a task in this thread, so that its results need not be small."""
        yield from work(task, unwatched)

    def map(
        self, work: Callable[[Any, Advance], Iterable[_Result]], tasks: Sequence[Any]
    ) -> Iterator[_Result]:
        """The results of all tasks, in order. Results must be small beside the rows."""
        for task in tasks:
            yield from self.stream(work, task)


def _alone(item: _Task) -> list[_Task]:
    return [item]


class Spread(beam.PTransform):
    """Hands the items of lists to different workers, in a repeatable way.

    An element's list is `list_items(element)`, and an item's results are `work(item)`. Both run
    inside the steps that this needs anyway, since each step of a graph adds to a run's start.
    """

    def __init__(
        self,
        list_items: Callable[[Any], Iterable[Any]] = list,
        work: Callable[[Any], Iterable[Any]] = _alone,
        label: str | None = None,
    ) -> None:
        super().__init__(label)
        self._list_items, self._work = list_items, work

    def expand(self, elements: beam.PCollection) -> beam.PCollection:
        return (
            elements
            | "List" >> beam.ParDo(_Number(self._list_items))
            | beam.GroupByKey()
            | "Work" >> beam.ParDo(_EachValue(self._work))
        )


class GatherAndSpread(Spread):
    """Waits for all elements, at least one, and spreads `list_items(elements)`."""

    def __init__(
        self,
        list_items: Callable[[Iterable[Any]], Iterable[Any]],
        work: Callable[[Any], Iterable[Any]],
        label: str,
    ) -> None:
        super().__init__(partial(_on_values, list_items), work, label)

    def expand(self, elements: beam.PCollection) -> beam.PCollection:
        return super().expand(_in_one_group(elements))


class Gather(beam.PTransform):
    """Waits for all elements, of which there is at least one, and gives `finish(elements)`."""

    def __init__(self, finish: Callable[[Iterable[Any]], Any]) -> None:
        super().__init__()
        self._finish = finish

    def expand(self, elements: beam.PCollection) -> beam.PCollection:
        return _in_one_group(elements) | "Finish" >> beam.Map(partial(_on_values, self._finish))


class ExchangeRows(beam.PTransform):
    """Takes each sender's number and what it `Sent`, and gives the elements of a `Receive`.

    `plan` makes the ranges from the sum of all senders' facts.
    """

    def __init__(
        self, exchange: Exchange, name: str, plan: Callable[[Any], list[KeyRange[Any]]]
    ) -> None:
        super().__init__(f"Exchange {name}")
        self._exchange, self._dispatch = exchange, _Dispatch(exchange, name, plan)

    def expand(self, sent: beam.PCollection) -> beam.PCollection:
        return (
            sent
            # In groups, so that no element lists all spills and no one worker adds up all facts.
            | "Group" >> beam.MapTuple(_by_group)
            | "Add up" >> beam.CombinePerKey(AddUp())
            | GatherAndSpread(self._dispatch, self._exchange.route, "Plan and route")
            | beam.GroupByKey()
        )


class Receive(beam.DoFn):
    """Runs a function on each range that an exchange delivers."""

    def __init__(self, work: Callable[..., Any], exchange: Exchange, workers: Workers) -> None:
        self._work, self._exchange, self._workers = work, exchange, workers

    def process(self, group: Any) -> Iterator[Any]:
        yield from self._workers.map(self._work, self._exchange.collect(*group))


class _Number(beam.DoFn):
    """Gives each item of an element's list a key of its own."""

    def __init__(self, list_items: Callable[[Any], Iterable[Any]]) -> None:
        self._list_items = list_items

    def process(self, element: Any) -> Iterator[Any]:
        yield from enumerate(self._list_items(element))


class _EachValue(beam.DoFn):
    """Gives a function's results for each value of a group."""

    def __init__(self, work: Callable[[Any], Iterable[Any]]) -> None:
        self._work = work

    def process(self, group: Any) -> Iterator[Any]:
        for value in group[1]:
            yield from self._work(value)


class AddUp(beam.CombineFn):
    """The sum of values that have `+`."""

    def create_accumulator(self) -> Any:
        return None

    def add_input(self, total: Any, value: Any) -> Any:
        return value if total is None else total + value

    def merge_accumulators(self, totals: Any) -> Any:
        present = filter(None, totals)
        return reduce(add, present, next(present, None))

    def extract_output(self, total: Any) -> Any:
        return total


class _Dispatch:
    """Plans an exchange once. If a runner repeats the senders, their first spills still count."""

    def __init__(
        self, exchange: Exchange, name: str, plan: Callable[[Any], list[KeyRange[Any]]]
    ) -> None:
        self._exchange, self._name, self._plan = exchange, f"sent-{name}", plan

    def __call__(self, groups: Iterable[tuple[int, Sent]]) -> list[Any]:
        scratch = self._exchange.scratch
        scratch.save(self._name, reduce(add, (sent for _, sent in groups)))
        sent = scratch.load(self._name)
        return self._exchange.dispatch(sent.spills, self._plan(sent.facts))


def _in_one_group(elements: beam.PCollection) -> beam.PCollection:
    return elements | "One key" >> beam.Map(_with_one_key) | "Gather" >> beam.GroupByKey()


def _with_one_key(element: Any) -> Any:
    return 0, element


def _on_values(function: Callable[[Iterable[Any]], Any], group: Any) -> Any:
    """A function of all values of a group, which are not held in memory."""
    return function(group[1])


def _by_group(sender: Any, sent: Any) -> Any:
    return sender // SENDERS_AT_ONCE, sent


class MergeSummaries(AddUp):
    """Adds up an analyzer's summaries of one bucket of keys, and gives that bucket's statistics."""

    def add_input(self, total: Subtotal | None, value: tuple[Analyzer, Table]) -> Subtotal:
        analyzer, summary = value
        return super().add_input(total, Subtotal(0, Accumulator(analyzer, [summary])))

    def extract_output(self, total: Subtotal) -> Table:
        return total.held.analyzer.conclude(total.held.total())
