"""The number of rows that an embedding table needs, for each feature that holds ids.

The highest id that a node can give is followed through the graph, from the operations that make
ids through those that only move, fill or shift them.
"""

from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from shardmill.core.columns import Column
from shardmill.core.schema import INTEGERS
from shardmill.transforms.expressions.graph import Graph, Node, Tables
from shardmill.transforms.expressions.numpy_backend import NumpyBackend
from shardmill.transforms.expressions.provenance import CHOOSING, MOVING
from shardmill.transforms.program import Program


class _Range(NamedTuple):
    highest: Any  # A number, or an array with one for each position of a `stack`.
    is_id: bool = True  # False for a constant, such as padding.


def cardinalities(program: Program, tables: Tables) -> dict[str, Any]:
    graph = program.graph
    positions = graph.reach(program.features.values())
    _, results = program.evaluate(program.no_rows(), positions, tables)
    samples = dict(zip(positions, results, strict=True))
    ranges: dict[int, _Range] = {}
    for position, sample in samples.items():
        if isinstance(sample, Column) and sample.dtype in INTEGERS and sample.dtype != "bool":
            found = _made(graph[position], samples) or _kept(graph, position, samples, ranges)
            if found:
                ranges[position] = found
    return {
        name: (np.asarray(ranges[position].highest) + 1).tolist()
        for name, position in program.features.items()
        if position in ranges and ranges[position].is_id
    }


def _made(node: Node, samples: dict[int, Any]) -> _Range | None:
    """The range of an operation that makes ids, or of a constant."""
    options = node.options
    match node.op:
        case "token_id":
            ids = samples[node.inputs[1]].values["id"]
            return _Range(ids.max(initial=options.get("reserve", 0) - 1) + options["oov_buckets"])
        case "bucket":
            last = samples[node.inputs[1]].values["quantiles"].shape[-1]
            is_constant = node.inputs[3:] and not isinstance(options["unseen"], str)
            return _Range(max(last, int(options["unseen"])) if is_constant else last)
        case "hash_bucket":
            return _Range(options["num_buckets"] - 1)
        case "pick" if np.min(options["values"][1:], initial=0) >= 0:
            return _Range(np.max(options["values"]))
        case "constant":
            return _Range(np.max(options["value"], initial=-1), is_id=False)
    return None


def _kept(
    graph: Graph, position: int, samples: dict[int, Any], ranges: dict[int, _Range]
) -> _Range | None:
    """The range of an operation whose values all come from inputs of known range."""
    node, kind = graph[position], samples[position].type
    sources = {"where": node.inputs[1:], "items_where": node.inputs[:1]}.get(node.op, node.inputs)
    if not sources or any(source not in ranges for source in sources):
        return None
    highs = [ranges[source].highest for source in sources]
    if kind.is_list or any(samples[source].type.is_list for source in sources):
        highs = [np.max(high) for high in highs]
    if node.op in MOVING and (node.op == "stack" or any(map(np.ndim, highs))):
        row = [
            Column("int64", np.full((1, *samples[source].item_shape), high))
            for source, high in zip(sources, highs, strict=True)
        ]
        highest = graph.apply(NumpyBackend(1), position, row).values[0]
    elif node.op == "bound" and node.options["by"] == "minimum":
        highest = np.minimum(*highs)
    elif node.op in (*MOVING, *CHOOSING):
        highest = reduce(np.maximum, highs)
    elif node.op == "arithmetic" and node.options["symbol"] == "+":
        highest = np.add(*highs)
    else:
        return None
    return _Range(highest, any(ranges[source].is_id for source in sources))
