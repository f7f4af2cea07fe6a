"""Which lists of a dataset hold ids that zeros, as padding, would be mistaken for."""

from collections.abc import Iterable

from shardmill.core import locations
from shardmill.dataset.fitted import Fitted
from shardmill.training.epochs.selection import Selection
from shardmill.transforms.expressions.builder import Expression
from shardmill.transforms.expressions.provenance import maker_of_id_zero


def lists_with_id_zero(selection: Selection, names: Iterable[str]) -> list[str]:
    """The named list columns in which 0 is the id of real values."""
    manifest = selection.manifest
    lists = [name for name in names if manifest.features[name].type.is_list]
    if not lists or manifest.fitted is None:
        return []
    fitted = Fitted.load(locations.join(selection.folder, manifest.fitted))
    program = fitted.program
    features = {name: program.features[name] for name in lists if name in program.features}
    positions = program.graph.reach(features.values())
    _, samples = program.evaluate(program.no_rows(), positions, fitted.tables)
    nodes = {
        position: Expression(position, program.graph[position], sample)
        for position, sample in zip(positions, samples, strict=True)
    }
    return [name for name, at in features.items() if maker_of_id_zero(nodes, nodes[at])]
