"""Adds nodes to a graph, and checks each by running it on no rows."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from shardmill.core.columns import Column
from shardmill.core.errors import SpecError
from shardmill.core.schema import IS_TRAIN, ROW_ID, ColumnType, Schema
from shardmill.transforms.expressions import registry
from shardmill.transforms.expressions.graph import Graph, Node, Sees
from shardmill.transforms.expressions.numpy_backend import NumpyBackend
from shardmill.transforms.own.function import OwnFunction

FittedOn = Literal["train", "all"]
ReadLines = Callable[[str], list[str]]  # From the name of a file, as an expression gives it.


@dataclass(frozen=True, eq=False)
class Expression:
    """A node that has been added to the graph."""

    position: int
    node: Node
    sample: Any  # The node's column, or table, for no rows.

    @property
    def type(self) -> ColumnType:
        return self.sample.type


Keys = tuple[Expression, ...]  # Written as one expression, or a list of them.


class Builder:
    """A graph in the making, with the type of each node and what new nodes need to know."""

    def __init__(
        self,
        schema: Schema,
        read_lines: ReadLines,
        earlier: Graph | None = None,
        functions: Mapping[str, OwnFunction] | None = None,
    ) -> None:
        self.graph = Graph((), functions)
        self.schema = schema
        self.earlier = earlier  # The graph of the fit that is reused.
        self.earlier_calls = earlier.own_calls(range(len(earlier.nodes))) if earlier else []
        self.lookup_files: dict[str, list[str]] = {}  # The lines of each file read so far.
        self.text = ""  # The expression that new nodes come from.
        self.filters_passed: int | None = None  # How many filters new analyzers' rows have passed.
        self.in_check = False  # If so, new analyzers see all of this run, whatever the fit holds.
        self.split_keys: list[Expression] = []  # The keys of `split.by`, in order of name.
        self.split_columns: set[str] = set()  # The columns that decide a row's split, if any do.
        self.fold_columns: Sequence[str] = ()  # What stands for a row's id in drawing its fold.
        self.part_columns: Collection[str] = ()  # What differs among the parts of an exploded row.
        self.durations: Collection[str] = ()  # The columns that are known to be durations.
        self.keywords: Collection[str] = ()  # The options that the user wrote in the current call.
        # For each joined column, what its join does to the input. `named` holds the results.
        self.joined: Mapping[str, Callable[[Builder, Expression], Expression]] = {}
        self.named: dict[str, Expression] = {}
        self._read_lines = read_lines
        self._expressions: dict[int, Expression] = {}

    def __getitem__(self, position: int) -> Expression:
        return self._expressions[position]

    def read_lines(self, file: str) -> list[str]:
        if file not in self.lookup_files:
            self.lookup_files[file] = self._read_lines(file)
        return self.lookup_files[file]

    def input(self, name: str) -> Expression:
        """The column that a name stands for."""
        if name not in self.joined:
            return self._raw_input(name)
        if name not in self.named:
            outer, self.text = self.text, name
            self.named[name] = self.joined[name](self, self._raw_input(name))
            self.text = outer
        return self.named[name]

    def _raw_input(self, name: str) -> Expression:
        own = {ROW_ID: ColumnType("uint64"), IS_TRAIN: ColumnType("bool")}
        return self._add(
            Node("input", (), {"name": name}, name), own.get(name) or self.schema[name]
        )

    def fold_keys(self, encoded: Expression) -> list[Expression]:
        """What draws a row's fold: the split's keys, or else its identity, but never its content.

        The split's keys will not do if they are the encoded key, or if they divide an exploded row.
        """
        positions = {key.position for key in self.split_keys}
        divides_rows = set(self.graph.columns(positions)).intersection(self.part_columns)
        if positions <= {encoded.position} or divides_rows:
            return [self.input(name) for name in self.fold_columns or [ROW_ID]]
        return self.split_keys

    def op(self, name: str, /, *inputs: Expression, **options: Any) -> Expression:
        return self._add(Node(name, _positions(inputs), options, self.text))

    def analyzer(
        self, name: str, /, *inputs: Expression, fit: FittedOn, **options: Any
    ) -> Expression:
        sees = Sees("run" if self.in_check else fit, self.filters_passed)
        return self._add(Node(name, _positions(inputs), options, self.text, sees))

    def signature(self, name: str) -> inspect.Signature | None:
        """The signature of the function of this name. An own function hides a built-in one."""
        if name not in self.graph.functions:
            return registry.signature_of(name) if name in registry.FUNCTIONS else None
        try:
            return inspect.signature(self.graph.functions[name].__wrapped__)
        except ValueError:  # Compiled code may have none.
            return inspect.signature(lambda *arguments, **keywords: None)

    def constant(self, value: Any) -> Expression:
        return self.op("constant", value=to_json(value))

    def copy(self, graph: Graph, position: int) -> Expression:
        """Add a node of another graph, and what it is computed from."""
        copies: dict[int, Expression] = {}
        for at in graph.reach([position], through_analyzers=True):
            node = graph[at]
            if node.op == "input":
                copies[at] = self._raw_input(node.options["name"])
            else:
                inputs = tuple(copies[source].position for source in node.inputs)
                copies[at] = self._add(replace(node, inputs=inputs))
        return copies[position]

    def _add(self, node: Node, kind: ColumnType | None = None) -> Expression:
        position = self.graph.add(node)
        if position not in self._expressions:
            samples = [self[at].sample for at in node.inputs]
            with np.errstate(all="ignore"):
                if kind:
                    sample: Any = Column.missing(kind, 0)
                elif node.sees:
                    sample = node.analyzer.fit(samples)
                else:
                    sample = self.graph.apply(NumpyBackend(0), position, samples)
            self._expressions[position] = Expression(position, self.graph[position], sample)
        return self[position]


def to_json(literal: Any) -> Any:
    """A literal as an option of a node. Bytes become text that encodes back to them."""
    if isinstance(literal, bytes):
        return literal.decode(errors="surrogateescape")
    if isinstance(literal, list | tuple):
        return [to_json(item) for item in literal]
    if isinstance(literal, set):
        return sorted(map(to_json, literal), key=repr)
    if not isinstance(literal, str | int | float):
        raise SpecError(f"{literal!r} is not a number or text; use is_missing(x) to test for None")
    return literal


def _positions(inputs: tuple[Expression, ...]) -> tuple[int, ...]:
    return tuple(expression.position for expression in inputs)
