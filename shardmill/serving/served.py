"""A job as serving knows it: its fit and, if that came from a dataset, how records are stored."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from shardmill.core.columns import Column
from shardmill.core.errors import DataError, SpecError
from shardmill.core.rows import RowError
from shardmill.core.schema import IS_TRAIN, Schema
from shardmill.dataset.fitted import Fitted, fitted_folder
from shardmill.dataset.manifest import Manifest
from shardmill.dataset.served_steps import InlinedFit, inline_steps
from shardmill.dataset.stored_joins import StoredJoin, joins_of_manifest
from shardmill.serving.names import input_names
from shardmill.transforms.expressions.alignment import filled
from shardmill.transforms.expressions.backend import Backend
from shardmill.transforms.expressions.literals import literal_column
from shardmill.transforms.expressions.numpy_backend import NumpyBackend
from shardmill.transforms.operations.shapes import FILL_ITEMS

_TAKE_MISSING = ("is_missing", "fill_missing")


@dataclass(frozen=True, eq=False)
class ServedJoin:
    """A stored join, and its place in the served graph."""

    stored: StoredJoin
    made: dict[str, int]  # The node of each left column that a step computes.
    # For each node that the tree of sums gives: the result's name, its operation and its column.
    totals: dict[int, tuple[str, tuple[str, str]]]

    @classmethod
    def of(cls, stored: StoredJoin, inlined: InlinedFit) -> "ServedJoin":
        totals = {}
        for position, column in stored.totals.items():
            served = inlined.positions[position]
            operation = inlined.fitted.program.graph[served].op
            totals[served] = f"shardmill:{operation}({stored.name}.{column})", (operation, column)
        return cls(stored, inlined.made_before.get(stored.name, inlined.made), totals)


@dataclass(frozen=True, eq=False)
class Served:
    """A fit, with what its dataset adds. Every form of serving evaluates the graph through this."""

    fitted: Fitted
    complete: frozenset[str] = frozenset()  # Features that the job wrote in every row.
    raw_encoded_inputs: frozenset[str] = frozenset()  # Little-endian bytes in a tf.Example.
    raw_encoded_features: frozenset[str] = frozenset()
    joins: dict[str, ServedJoin] = field(default_factory=dict)  # In the order in which they ran.
    step_columns: frozenset[int] = frozenset()  # The nodes of the columns that steps compute.
    source: dict[str, Any] | None = None  # The spec's `source`, as the manifest has it.

    @classmethod
    def open(cls, path: str) -> "Served":
        folder = fitted_folder(path)
        fitted = Fitted.load(folder)
        if fitted.expressions.get("preprocessing_fn"):
            raise SpecError(
                f"{path} was made by a TFT preprocessing_fn; serve it with "
                f"tft.TFTransformOutput({folder!r}), whose transform_fn folder is a SavedModel"
            )
        return cls.of(fitted, None if folder == path else Manifest.read(path))

    @classmethod
    def of(cls, fitted: Fitted, manifest: Manifest | None) -> "Served":
        if fitted.joins is None and manifest:
            joins = joins_of_manifest(manifest, fitted.program)
        else:
            joins = [StoredJoin.from_json(stored) for stored in fitted.joins or ()]
        inlined = inline_steps(fitted)
        served = cls(
            replace(inlined.fitted, joins=None),
            joins={join.name: ServedJoin.of(join, inlined) for join in joins},
            step_columns=frozenset(inlined.made.values()),
        )
        if not manifest:
            return served
        splits = [split for part in manifest.partitions.values() for split in part.splits.values()]
        return replace(
            served,
            source=manifest.spec.get("source"),
            complete=frozenset(manifest.features).difference(*(split.missing for split in splits)),
            raw_encoded_inputs=frozenset(manifest.spec.get("source", {}).get("raw", ())),
            raw_encoded_features=frozenset(
                name for name, stored in manifest.features.items() if stored.encoding == "raw"
            ),
        )

    def features(self, labels: bool = False) -> dict[str, int]:
        program = self.fitted.program
        return {
            name: at
            for name, at in program.features.items()
            if labels or name not in program.labels
        }

    def inputs(self, targets: Iterable[int]) -> Schema:
        program = self.fitted.program
        return {name: program.inputs[name] for name in program.columns(targets)}

    @cached_property
    def ragged_inputs(self) -> frozenset[str]:
        """Lists, and inputs that the job saw missing or a feature is prepared to see missing."""
        features = self.features().values()
        optional = self.fitted.optional | self._reaching(_TAKE_MISSING, features)
        inputs = self.inputs(features)
        return frozenset(name for name, kind in inputs.items() if kind.is_list or name in optional)

    @cached_property
    def signature(self) -> dict[str, list[str]]:
        """For each input, its name in a signature and, if it is ragged, that of its row splits."""
        return input_names(self.inputs(self.features().values()), self.ragged_inputs)

    @cached_property
    def missing_if_nan(self) -> frozenset[str]:
        """Scalar inputs in which a NaN can only mean a missing value, as dense arrays have it."""
        program, held_nan = self.fitted.program, self.fitted.nan_inputs
        if held_nan is None:
            return frozenset()
        prepared = self._reaching(_TAKE_MISSING, program.features.values())
        tested = self._reaching(["is_nan"], range(len(program.graph.nodes)))
        scalars = {name for name, kind in program.inputs.items() if not kind.shape}
        return (prepared & scalars) - tested - held_nan

    @cached_property
    def item_fills(self) -> dict[str, Any]:
        """For each input, the value that a join's `fill` gives a missing item of its list."""
        program, fills = self.fitted.program, {}
        for node in (node for node in program.graph.nodes if node.op == FILL_ITEMS):
            (name,) = program.graph.columns(node.inputs)
            is_time = program.inputs[name].dtype == "timestamp"
            fills[name] = (
                literal_column([node.options["value"]], timestamps=is_time).to_arrow()[0].as_py()
            )
        return fills

    def _reaching(self, operations: Collection[str], targets: Iterable[int]) -> frozenset[str]:
        """The inputs behind the first argument of these operations, on the way to the targets."""
        graph = self.fitted.program.graph
        nodes = (graph[position] for position in graph.reach(targets))
        return frozenset(graph.columns(node.inputs[0] for node in nodes if node.op in operations))

    def evaluate(self, xp: Backend, targets: list[int], columns: Mapping[str, Column]) -> list[Any]:
        try:
            return self.compute(xp, targets, columns)
        except RowError as error:
            raise in_row(error) from None

    def compute(self, xp: Backend, targets: list[int], columns: Mapping[str, Column]) -> list[Any]:
        """`evaluate`, with a `RowError` for the rows that fail."""
        own = {IS_TRAIN: Column("bool", filled(xp, False, xp.rows))}
        graph = self.fitted.program.graph
        return graph.evaluate(xp, targets, {**columns, **own}, self.fitted.tables)

    def types(self, targets: dict[str, int]) -> Schema:
        inputs = self.inputs(targets.values())
        no_rows = {name: Column.missing(kind, 0) for name, kind in inputs.items()}
        columns = self.evaluate(NumpyBackend(0), list(targets.values()), no_rows)
        return {name: column.type for name, column in zip(targets, columns, strict=True)}


def in_row(error: RowError) -> DataError:
    return DataError(f"row {error.rows[0]}: {error.cause}, {error.detail}")
