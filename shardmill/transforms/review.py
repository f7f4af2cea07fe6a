"""Mistakes that show only in a whole program: some are refused, and some are warned of."""

import logging
from collections.abc import Iterable

from shardmill.core.errors import SpecError
from shardmill.core.rows import TRAIN
from shardmill.core.schema import Schema
from shardmill.transforms.analyzers.target_encoding import FOLD_SUMS
from shardmill.transforms.expressions.graph import Graph, Node
from shardmill.transforms.program import Program

_log = logging.getLogger(__name__)


def check_keys_are_seen(program: Program) -> None:
    """Refuse a statistic per the very key that the split keeps apart."""
    splitter = program.splitter
    if not splitter or not splitter.spec.by or len(splitter.spec.names) < 2 or splitter.spec.where:
        return
    for node in program.graph.nodes:
        on_train = node.sees and node.sees.splits == TRAIN
        if on_train and set(splitter.keys.values()) <= set(_per(node)):
            raise SpecError(
                f"{node.text} is fitted per the key that the split keeps apart, so every key "
                'outside train would be unseen; add fit="all" to fit each on its own rows',
                ("split", "by"),
            )


def check_row_size(features: Schema, limit: int) -> None:
    """Refuse features whose types alone pass the limit. A list counts as one item."""
    sizes = {name: kind.width * kind.numpy.itemsize for name, kind in features.items()}
    if (total := sum(sizes.values())) > limit:
        name = max(sizes, key=sizes.__getitem__)
        raise SpecError(
            f"{name} is {features[name]}, which makes a row of {total / 2**20:,.0f} MiB; "
            f"the limit for a record is {limit >> 20} MiB",
            ("features", name),
        )


def warn_of_leaks(program: Program) -> None:
    """Warn of a feature that uses a statistic of a label per key."""
    graph = program.graph
    labels = [position for name, position in program.features.items() if name in program.labels]
    features = [at for name, at in program.features.items() if name not in program.labels]
    secret = _secrets(graph, labels, features)
    leaks = {
        user.text: table
        for user in (graph[at] for at in graph.reach(features, through_analyzers=True))
        if user.options.get("field") != "count"
        for table in (graph[position] for position in user.inputs)
        if _per(table) and secret.intersection(graph.reach(table.inputs[:1]))
    }
    if leaks:
        text, table = next(iter(leaks.items()))
        keys = [graph[position].text for position in _per(table)]
        key = f"cross({', '.join(keys)})" if keys[1:] else keys[0]
        _log.warning(
            "%s%s is a statistic of a label per key, so a train row's feature holds its own label, "
            "and a model will seem better on train than it is. Use target_encode(%s, %s).",
            text,
            f", like {len(leaks) - 1} more," * (len(leaks) > 1),
            key,
            graph[table.inputs[0]].text,
        )


def _secrets(graph: Graph, labels: list[int], features: Iterable[int]) -> set[int]:
    """The labels, and those of their inputs that a served model does not get."""
    inputs = {position for position in graph.reach(labels) if graph[position].op == "input"}
    uncast = (graph[label].inputs[0] for label in labels if graph[label].op == "cast")
    return {*labels, *uncast, *inputs.difference(graph.reach(features))}


def _per(node: Node) -> tuple[int, ...]:
    """The keys of a statistic that is fitted with `per=`."""
    return node.analyzer.per(node.inputs) if node.sees and node.op != FOLD_SUMS else ()
