"""Mistakes that show only in a whole program, above all statistics of a label per key."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardmill.core.errors import SpecError
from shardmill.core.rows import TRAIN
from shardmill.core.schema import IS_TRAIN, Schema
from shardmill.spec.rows import SplitSpec
from shardmill.transforms.analyzers.target_encoding import FOLD_SUMS
from shardmill.transforms.expressions.graph import Graph, Node, Tables
from shardmill.transforms.expressions.table import Table, group_keys
from shardmill.transforms.lineage import SOURCE, ColumnOrigin
from shardmill.transforms.program import Program
from shardmill.transforms.splits import is_hashed

# With this many rows for each key, a row's own label is a hundredth of its key's statistic.
MIN_ROWS_PER_KEY = 100
_QUANTILE_SAMPLE = 16384  # A key's quantiles count no further.
_KEEP_PRESENCE = {"input", "cast", "compare", "index", "fill_items", "pooled"}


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


def _per(node: Node) -> tuple[int, ...]:
    """The keys of a statistic that is fitted with `per=`."""
    return node.analyzer.per(node.inputs) if node.sees and node.op != FOLD_SUMS else ()


@dataclass(frozen=True)
class LabelStatistic:
    """A use, in a feature that is no label, of a statistic of a label per key."""

    feature: str
    text: str
    position: int  # Of the analyzer.
    is_scaler: bool  # One that is fitted on train.
    original: int | None  # If it is fitted on a copy, the column that the labels themselves read.


def label_nodes(program: Program, origins: Mapping[str, ColumnOrigin]) -> set[int]:
    """The nodes that hold a label. Every guard asks here which columns those are.

    They are the labels, those of their columns that a served model does not get, and every column
    that comes from the same columns of the files. `origins` may leave out plain columns.
    """
    graph, labels = program.graph, _labels(program)
    nodes = {*labels, *(graph[at].inputs[0] for at in labels if graph[at].op == "cast")}
    served = graph.reach(at for name, at in program.features.items() if name not in program.labels)
    inputs = _inputs(graph, origins)
    hidden = nodes | set(graph.reach(labels)).difference(served)
    # Of a step's `clicks / views`, only `clicks` is the label if the model gets `views`.
    given = [inputs[at] for at in inputs.keys() & served if not inputs[at].is_copy]
    known = frozenset().union(*(origin.values for origin in given))
    columns = frozenset().union(
        *(inputs[at].values - known or inputs[at].values for at in hidden & inputs.keys())
    )
    nodes |= {at for at, origin in inputs.items() if origin.values & columns}
    # A row's encoding leaves out its own label, but holds those of its key's other rows.
    for position, node in enumerate(graph.nodes):
        if node.op == "target_mean" and nodes.intersection(_fitted_on(graph, node.inputs[0])):
            nodes.add(position)
    return nodes


def label_statistics(program: Program, origins: Mapping[str, ColumnOrigin]) -> list[LabelStatistic]:
    """The statistics whose safety depends on how many rows a key has."""
    graph, holding = program.graph, label_nodes(program, origins)
    of_labels, inputs = set(graph.reach(_labels(program))), _inputs(graph, origins)
    copies = {position for position, origin in inputs.items() if origin.is_copy}
    # In `series[-1]` the label is a part of a column, whose other parts may be features.
    wholes = {graph[at].inputs[0] for at in of_labels if graph[at].op == "index"}
    wholes = {at for at in wholes if copies.isdisjoint(graph.reach([at]))}

    def original(table: int) -> int | None:
        values = _fitted_on(graph, table)
        for copied in sorted((holding & values & inputs.keys()) - of_labels):
            for at in sorted(of_labels & inputs.keys()):
                is_of_other_rows = copied in copies or at in copies
                if is_of_other_rows and inputs[at].values & inputs[copied].values:
                    return at
        return None

    def holds_label(user: Node, table: int) -> bool:
        values = _fitted_on(graph, table)
        if graph[table].op == FOLD_SUMS:  # Folds keep out a row's label, but not a copy of it.
            return original(table) is not None
        if user.options.get("field") == "count":
            counted = graph[table].inputs[0]
            if counted in holding or {graph[at].op for at in values} <= _KEEP_PRESENCE:
                return False
        return bool(holding & values or wholes & _unindexed(graph, graph[table].inputs[0]))

    features = {name: at for name, at in program.features.items() if name not in program.labels}
    found = []
    for position in graph.reach(features.values(), through_analyzers=True):
        user = graph[position]
        for table in dict.fromkeys(user.inputs):
            if _keys(graph[table]) and holds_label(user, table):
                feature = next(
                    name
                    for name, at in features.items()
                    if position in graph.reach([at], through_analyzers=True)
                )
                sees = graph[table].sees
                is_scaler = user.op == "scale" and sees is not None and sees.splits == TRAIN
                found.append(LabelStatistic(feature, user.text, table, is_scaler, original(table)))
    return found


def allows_scalers(split: SplitSpec | None, has_given_splits: bool) -> bool:
    """Whether rows are held out by `where` alone or by given splits, as a forecast's are."""
    if split is None:
        return has_given_splits
    return bool(split.where) and not (is_hashed(split) or split.groups)


def check_rows_per_key(
    program: Program, statistic: LabelStatistic, tables: Tables, train_rows: float
) -> None:
    """Refuse a statistic whose keys have few of the `train_rows` that it was fitted on."""
    node, table = program.graph[statistic.position], tables[statistic.position]
    counts = node.analyzer.readable(table)["count"] if node.op == FOLD_SUMS else _counts(table)
    rows = float(counts.sum())
    if node.op == "quantiles" and counts.max(initial=0) >= _QUANTILE_SAMPLE:
        rows = math.inf
    # Tables count values, of which a row may have many. With a key for each value it has many keys.
    keys = program.evaluate(program.no_rows(), list(_keys(node)), tables)[1]
    if statistic.original is not None or not any(key.type.shape for key in keys):
        rows = min(rows, train_rows)
    _require_rows(program, statistic, tables, rows, _key_count(node, table), "key")


def check_rows_per_new_key(
    program: Program, statistic: LabelStatistic, tables: Tables, known: Table, train_rows: float
) -> None:
    """Refuse a run that adds so many keys to a fit that its own rows are few for them."""
    node = program.graph[statistic.position]
    added = _key_count(node, tables[statistic.position]) - _key_count(node, known)
    _require_rows(program, statistic, tables, train_rows, added, "new key")


def _require_rows(
    program: Program, statistic: LabelStatistic, tables: Tables, rows: float, keys: int, noun: str
) -> None:
    if rows >= MIN_ROWS_PER_KEY * keys:
        return
    cause = few_rows_text(f"{statistic.text} is", rows / keys, noun)
    advice = _advice(program, statistic, tables)
    raise SpecError(f"{cause} {advice}", ("features", statistic.feature))


def few_rows_text(subject: str, rows_per_key: float, noun: str = "key") -> str:
    figure = math.floor(10 * rows_per_key) / 10  # Never rounded up to the limit.
    return (
        f"{subject} a statistic of a label per key, and train has {figure:g} rows for each {noun} "
        f"on average. With under {MIN_ROWS_PER_KEY}, a row's feature gives away its own label, and "
        "a model seems better than it is."
    )


def _advice(program: Program, statistic: LabelStatistic, tables: Tables) -> str:
    if statistic.is_scaler:
        return "Leave out per=, or hold out the latest rows by `split.where` alone"
    graph, node = program.graph, program.graph[statistic.position]
    label = node.inputs[0] if statistic.original is None else statistic.original
    values, *keys = program.evaluate(program.no_rows(), [label, *_keys(node)], tables)[1]
    is_encoded = any(graph[at].op == "target_mean" for at in graph.reach([label]))
    if is_encoded or values.dtype == "bytes" or any(part.type.shape for part in (values, *keys)):
        return "Use a coarser key, or none"
    texts = [graph[position].text for position in _keys(node)]
    key = f"cross({', '.join(texts)})" if texts[1:] else texts[0]
    return f"Use target_encode({key}, {graph[label].text})"


def _labels(program: Program) -> list[int]:
    """The labels' nodes, without the weight of `downsample`, which alone reads the split."""
    positions = (at for name, at in program.features.items() if name in program.labels)
    return [at for at in positions if IS_TRAIN not in program.graph.columns([at])]


def _inputs(graph: Graph, origins: Mapping[str, ColumnOrigin]) -> dict[int, ColumnOrigin]:
    """The origin of each input node."""
    names = {at: node.options["name"] for at, node in enumerate(graph.nodes) if node.op == "input"}
    return {
        at: origins.get(name) or ColumnOrigin.of_file(SOURCE, name) for at, name in names.items()
    }


def _keys(node: Node) -> tuple[int, ...]:
    return node.analyzer.per(node.inputs) if node.sees else ()


def _fitted_on(graph: Graph, analyzer: int) -> set[int]:
    return set(graph.reach(graph[analyzer].inputs[:1]))


def _unindexed(graph: Graph, target: int) -> set[int]:
    """The nodes that reach the target whole, and not only through an index."""
    reached = {target}
    for position in reversed(graph.reach([target])):
        if position in reached and graph[position].op != "index" and not graph[position].sees:
            reached.update(graph[position].inputs)
    return reached


def _counts(table: Table) -> NDArray[np.int64]:
    """For each row of a table, the count of its fullest position."""
    counts = table.values["count"]
    return counts.max(axis=tuple(range(1, counts.ndim)), initial=0)


def _key_count(node: Node, table: Table) -> int:
    """The keys that have a value. A vocabulary's table has a row for each of a key's tokens."""
    used = np.flatnonzero(_counts(table))
    if len(table.keys) == len(_keys(node)):
        return len(used)
    return group_keys(table.take(used).keys[:-1], len(used))[2]
