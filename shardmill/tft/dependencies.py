"""What each output of a `preprocessing_fn` is computed from, as its traced graph shows.

TFT's public functions give the columns of all outputs or all analyzers at once. To tell them
apart, this reads TFT's own record of its analyzers, so TFT's minor version is pinned.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import tensorflow as tf
from tensorflow_transform import analyzer_nodes, graph_tools, nodes

from shardmill.tft.inputs import TensorInputs
from shardmill.transforms.traced_function import KeyedStatistic, TracedFunction

_KEEP_VALUES = {"Identity", "Cast", "Reshape", "Squeeze", "ExpandDims"}


@tf.autograph.experimental.do_not_convert
def follow(
    tensors: Mapping[str, Any], outputs: Mapping[str, Any], inputs: TensorInputs
) -> TracedFunction:
    """The dependencies of the outputs on the input tensors. Call it while they are traced."""
    columns_of = {op: inputs[name].columns for name in tensors for op in _makers(tensors[name])}
    reached = {name: _ancestors(_makers(output)) for name, output in outputs.items()}

    def columns(ops: Iterable[tf.Operation]) -> list[str]:
        return sorted({column for op in ops for column in columns_of.get(op, ())})

    def users(sink: Any, fitted_on: list[str]) -> list[str]:
        if not sink.is_asset_filepath:
            return [name for name, ops in reached.items() if sink.tensor.op in ops]
        # A file reaches its outputs through a table, which the graph does not show.
        scope = sink.tensor.op.name.partition("/")[0] + "/"
        lookups = {
            name: [op for op in ops if op.type.startswith("LookupTableFind")]
            for name, ops in reached.items()
        }
        in_scope = [
            name for name, ops in lookups.items() if any(op.name.startswith(scope) for op in ops)
        ]
        return in_scope or [
            name for name, ops in lookups.items() if set(columns(_ancestors(ops))) & {*fitted_on}
        ]

    statistics = []
    for sink in tf.compat.v1.get_collection(analyzer_nodes.TENSOR_REPLACEMENTS):
        if _is_per_key(sink):
            visitor = graph_tools.SourcedTensorsVisitor()
            nodes.Traverser(visitor).visit_value_node(sink.future)
            sources = _makers(list(visitor.sourced_tensors))
            fitted_on, keys = columns(_ancestors(sources)), columns(_ancestors(sources[:1]))
            statistics.append(
                KeyedStatistic(columns=fitted_on, keys=keys, outputs=users(sink, fitted_on))
            )
    copies = {}
    for name, output in outputs.items():
        for op in _makers(output) if tf.is_symbolic_tensor(output) else ():
            while op.type in _KEEP_VALUES and op not in columns_of:
                op = op.inputs[0].op
            if len(copied := columns([op])) == 1:
                copies[name] = copied[0]
    reads = {name: columns(ops) for name, ops in reached.items()}
    return TracedFunction(reads=reads, copies=copies, statistics=statistics)


def _is_per_key(sink: Any) -> bool:
    """Whether an analyzer's result has values for each key. A vocabulary has only the keys."""
    if not sink.is_asset_filepath:
        return not sink.tensor.shape.is_fully_defined()
    pending = [sink.future]
    while pending:
        operation = pending.pop().parent_operation
        if isinstance(operation.operation_def, analyzer_nodes.CacheableCombinePerKeyAccumulate):
            return True
        pending += operation.inputs
    return False


def _makers(value: Any) -> list[tf.Operation]:
    """The operations that give a tensor, or the parts of a sparse or ragged one."""
    parts = tf.nest.flatten(value, expand_composites=True)
    return [part.op for part in parts if tf.is_symbolic_tensor(part)]


def _ancestors(ops: Iterable[tf.Operation]) -> set[tf.Operation]:
    reached, pending = set(), list(ops)
    while pending:
        if (op := pending.pop()) not in reached:
            reached.add(op)
            pending += [tensor.op for tensor in op.inputs]
    return reached
