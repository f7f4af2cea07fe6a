"""Fitted state: the graph and its statistics, as JSON and Parquet. See docs/formats.md."""

import json
import os
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.core import locations
from shardmill.core.edition import FIRST_EDITION
from shardmill.core.errors import DataError
from shardmill.core.schema import ColumnType
from shardmill.io.dataset.manifest import Manifest
from shardmill.io.storage import files
from shardmill.transforms.analyzers.vocabulary import ADDED
from shardmill.transforms.cut_points import CutPoints
from shardmill.transforms.expressions.graph import Graph, Node, Sees
from shardmill.transforms.expressions.table import Table
from shardmill.transforms.program import Program

FORMAT_VERSION = 2  # The newest that can be read.
STATE = "state.json"


@dataclass(frozen=True, eq=False)
class Fitted:
    """A program and its statistics. What is loaded holds its features, not its filters or split."""

    program: Program
    tables: dict[int, Table]
    expressions: dict[str, Any] = field(default_factory=dict)  # features, artifacts and labels.
    optional: frozenset[str] = frozenset()  # Inputs that were missing in some row.
    nan_inputs: frozenset[str] | None = None  # Inputs that held a NaN. None: it was not recorded.
    cut_points: CutPoints | None = None  # Of an exact split.

    @property
    def _format_version(self) -> int:
        """The oldest that holds it. A reader of 1 would put added tokens before the OOV buckets."""
        return 2 if any(ADDED in table.values for table in self.tables.values()) else 1

    def save(self, folder: str) -> None:
        program = self.program
        statistics = {
            at: _save_table(folder, f"statistic-{at}", one) for at, one in self.tables.items()
        }
        used = program.columns(range(len(program.graph.nodes)))
        state = {
            "format_version": self._format_version,
            "edition": program.edition,
            "inputs": {name: str(program.inputs[name]) for name in used},
            "optional": sorted(self.optional),
            "expressions": self.expressions,
            "features": program.features,
            "labels": program.labels,
            "artifacts": program.artifacts,
            "patterns": program.patterns,
            "nodes": [_node_to_json(node) for node in program.graph.nodes],
            "statistics": statistics,
        }
        if cuts := self.cut_points:
            state["cut_points"] = {
                "split": cuts.split,
                **_save_table(folder, "cut-points", cuts.table),
            }
        if self.nan_inputs is not None:
            state["nan_inputs"] = sorted(self.nan_inputs)
        files.write_bytes(locations.join(folder, STATE), json.dumps(state).encode())

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "Fitted":
        """From a dataset, or from a copy of its folder of fitted state."""
        return cls.load(fitted_folder(os.fspath(path)))

    @classmethod
    def load(cls, folder: str) -> "Fitted":
        try:
            state = json.loads(files.read_bytes(locations.join(folder, STATE)))
            if state["format_version"] > FORMAT_VERSION:
                raise DataError(f"{folder} was written by a newer shardmill; upgrade to read it")
            graph = Graph(_node_from_json(node) for node in state["nodes"])
            inputs = {name: ColumnType.parse(text) for name, text in state["inputs"].items()}
            program = Program(
                graph,
                inputs,
                state["features"],
                state["labels"],
                state["artifacts"],
                edition=state.get("edition", FIRST_EDITION),
                patterns=state.get("patterns", {}),
            )
            tables = {int(at): _load_table(folder, one) for at, one in state["statistics"].items()}
            optional, entry = frozenset(state["optional"]), state.get("cut_points")
            cuts = entry and CutPoints(entry["split"], _load_table(folder, entry))
            nan_inputs = frozenset(state["nan_inputs"]) if "nan_inputs" in state else None
            return cls(program, tables, state["expressions"], optional, nan_inputs, cuts)
        except (OSError, ValueError, KeyError) as error:
            raise DataError(f"the fitted state in {folder} cannot be read: {error}") from None


def fitted_folder(path: str) -> str:
    if files.exists(locations.join(path, STATE)):
        return path
    relative = Manifest.read(path).fitted
    if relative is None:
        raise DataError(f"{path} has no fitted state: it was written without fitting")
    return locations.join(path, relative)


def _node_to_json(node: Node) -> dict[str, Any]:
    plain = {"op": node.op, "inputs": node.inputs, "options": node.options, "text": node.text}
    return plain | ({"sees": vars(node.sees)} if node.sees else {})


def _node_from_json(node: dict[str, Any]) -> Node:
    sees = Sees(**node["sees"]) if "sees" in node else None
    return Node(node["op"], tuple(node["inputs"]), node["options"], node["text"], sees)


def _to_json(values: np.ndarray) -> dict[str, Any]:
    items = values.astype(object)
    items[~np.isfinite(values)] = values[~np.isfinite(values)].astype(str)  # JSON has no NaN.
    return {"dtype": values.dtype.name, "values": items.tolist()}


def _save_table(folder: str, stem: str, table: Table) -> dict[str, Any]:
    """Its entry in the state. A table with keys goes into a file of its own."""
    if not table.keys:
        return {name: _to_json(values) for name, values in table.values.items()}
    with files.create(locations.join(folder, f"{stem}.parquet")) as stream:
        pq.write_table(pa.Table.from_batches([table.to_arrow()]), stream, use_dictionary=False)
    return {"file": f"{stem}.parquet"}


def _load_table(folder: str, entry: dict[str, Any]) -> Table:
    if "file" in entry:
        content = pa.BufferReader(files.read_bytes(locations.join(folder, entry["file"])))
        return Table.from_arrow(pq.ParquetFile(content).read())
    return Table([], {name: np.array(one["values"], one["dtype"]) for name, one in entry.items()})
