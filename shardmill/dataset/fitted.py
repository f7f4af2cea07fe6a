"""Fitted state: the graph and its statistics, as JSON and Parquet. See docs/formats.md."""

import json
import os
import posixpath
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shardmill.core import locations
from shardmill.core.errors import DataError, ShardmillError
from shardmill.core.schema import ColumnType
from shardmill.dataset.fit_history import HISTORY, History, TableHistory, read_table, write_table
from shardmill.dataset.manifest import MANIFEST, Manifest
from shardmill.dataset.upgrade import FIT_VERSION, STATE, upgrade
from shardmill.io.storage import files
from shardmill.transforms.expressions.graph import Graph, Node, Sees
from shardmill.transforms.expressions.table import Table
from shardmill.transforms.program import Program
from shardmill.transforms.splits import CutPoints

_CUT_POINTS = "cut-points.parquet"


@dataclass(frozen=True, eq=False)
class FittedStep:
    """A step, other than a filter, that made the rows of the source or of a joined table."""

    table: str  # The keys of the spec that lead to its table, such as `source` or `join.past`.
    spec: dict[str, Any]  # Without files and filters.
    program: Program  # Its features are the columns that the step computes, cuts or fills.
    named: dict[str, Any]  # The digests of the lookup files and own functions that it names.
    is_served: bool


@dataclass(frozen=True, eq=False)
class Fitted:
    """A program and its statistics. A loaded program has features, but no filters or split."""

    program: Program
    tables: dict[int, Table]
    expressions: dict[str, Any] = field(default_factory=dict)  # features, artifacts and labels.
    optional: frozenset[str] = frozenset()  # Inputs that were missing in some row.
    nan_inputs: frozenset[str] | None = None  # Inputs that held a NaN. None: it was not recorded.
    cut_points: CutPoints | None = None  # Of an exact split.
    # The kinds of `Source.conversions` that were read otherwise when its split keys were made.
    misread: frozenset[str] = frozenset()
    joins: list[dict[str, Any]] | None = None  # See stored_joins.py. None: they were not recorded.
    steps: Sequence[FittedStep] = ()
    # The types of the files' columns that steps read, as `Spec.expecting` takes them.
    file_types: dict[str, str] = field(default_factory=dict)

    def save(self, folder: str, saved: Collection[int] = ()) -> None:
        """Write the state. `saved` names the tables that `save_statistic` has put there already."""
        statistics = {}
        for position, table in self.tables.items():
            if position not in saved:
                save_statistic(folder, position, table)
            statistics[position] = _entry(_statistic_file(position), table)
        state: dict[str, Any] = {
            "format_version": FIT_VERSION,
            **_program_to_json(self.program),
            "optional": sorted(self.optional),
            "expressions": self.expressions,
            "statistics": statistics,
            "nan_inputs": None if self.nan_inputs is None else sorted(self.nan_inputs),
            "cut_points": None,
            "misread": sorted(self.misread),
            "joins": self.joins,
            "file_types": self.file_types,
            "steps": [
                vars(step) | {"program": _program_to_json(step.program)} for step in self.steps
            ],
        }
        if cuts := self.cut_points:
            _save_table(folder, _CUT_POINTS, cuts.table)
            state["cut_points"] = {"split": cuts.split, **_entry(_CUT_POINTS, cuts.table)}
        files.write_bytes(locations.join(folder, STATE), json.dumps(state).encode())

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "Fitted":
        """From a dataset, or from a copy of its folder of fitted state."""
        return cls.load(fitted_folder(os.fspath(path)))

    @classmethod
    def load(cls, folder: str) -> "Fitted":
        try:
            state = _read_state(folder)
            program = _program_from_json(state)
            cuts, nan_inputs = state["cut_points"], state["nan_inputs"]
            return cls(
                program,
                _load_tables(folder, state, program.graph),
                state["expressions"],
                frozenset(state["optional"]),
                None if nan_inputs is None else frozenset(nan_inputs),
                cuts and CutPoints(cuts["split"], _load_table(folder, cuts)),
                frozenset(state["misread"]),
                state["joins"],
                [
                    FittedStep(**step | {"program": _program_from_json(step["program"])})
                    for step in state["steps"]
                ],
                state["file_types"],
            )
        except (OSError, ValueError, KeyError) as error:
            raise DataError(f"the fitted state in {folder} cannot be read: {error}") from None

    def save_history(self, folder: str, earlier: "Fitted", earlier_folder: str) -> None:
        """Record how this fit, saved in `folder`, grew from the dataset's fit before it."""
        before = _keyed_tables(earlier.tables, earlier.program.graph)
        after = _keyed_tables(self.tables, self.program.graph)
        if before.keys() - after.keys():
            raise ShardmillError(f"this append would not keep the statistics of {earlier_folder}")
        if files.exists(locations.join(earlier_folder, HISTORY)):
            history = History.load(earlier_folder)
        else:
            history = History([posixpath.basename(earlier_folder)], {})
        tables = {}
        for digest, table in before.items():
            known = history.tables.get(digest) or TableHistory.begin(table)
            tables[digest] = known.grown(table, after[digest], len(history.fits))
        History([*history.fits, posixpath.basename(folder)], tables).save(folder)


def save_statistic(folder: str, position: int, table: Table) -> None:
    """Write the file of one analyzer's table, if it has one, ahead of the rest of a fit."""
    _save_table(folder, _statistic_file(position), table)


def fitted_folder(path: str) -> str:
    if files.exists(locations.join(path, STATE)):
        return path
    relative = Manifest.read(path).fitted
    if relative is None:
        raise DataError(f"{path} has no fitted state: it was written without fitting")
    return locations.join(path, relative)


def _read_state(folder: str) -> dict[str, Any]:
    path = locations.join(folder, STATE)
    return upgrade(json.loads(files.read_bytes(path)), path)


def _keyed_tables(tables: dict[int, Table], graph: Graph) -> dict[str, Table]:
    return {graph.digests[at]: table for at, table in tables.items() if table.keys}


def _load_tables(folder: str, state: dict[str, Any], graph: Graph) -> dict[int, Table]:
    entries = {int(at): entry for at, entry in state["statistics"].items()}
    try:
        return {at: _load_table(folder, entry) for at, entry in entries.items()}
    except FileNotFoundError as missing:
        keyed = _tables_from_history(folder, missing)
    return {
        at: keyed[graph.digests[at]] if "file" in entry else _load_table(folder, entry)
        for at, entry in entries.items()
    }


def _tables_from_history(folder: str, missing: FileNotFoundError) -> dict[str, Table]:
    """The keyed tables of a fit that a later one of its dataset has taken over, by digest."""
    fits, name = posixpath.split(folder.rstrip("/"))
    dataset = posixpath.dirname(fits) or "."
    if not files.exists(locations.join(dataset, MANIFEST)):
        raise FileNotFoundError(
            f"{missing}. A fit that `refit` has since grown opens only beside its dataset's "
            f"{MANIFEST} and whole fitted folder"
        )
    tried = None
    while (latest := fitted_folder(dataset)) != tried:  # An append may land meanwhile.
        tried = latest
        with suppress(FileNotFoundError):
            history, state = History.load(latest), _read_state(latest)
            if name not in history.fits:
                break
            graph = Graph(node_from_json(node) for node in state["nodes"])
            entries = {graph.digests[int(at)]: entry for at, entry in state["statistics"].items()}
            return {
                digest: table.as_of(_load_table(latest, entries[digest]), history.fits.index(name))
                for digest, table in history.tables.items()
            }
    raise missing


def _program_to_json(program: Program) -> dict[str, Any]:
    used = program.columns(range(len(program.graph.nodes)))
    return {
        "inputs": {name: str(program.inputs[name]) for name in used},
        "features": program.features,
        "labels": program.labels,
        "artifacts": program.artifacts,
        "patterns": program.patterns,
        "results": program.results,
        "nodes": [node_to_json(node) for node in program.graph.nodes],
    }


def _program_from_json(stored: dict[str, Any]) -> Program:
    return Program(
        Graph(node_from_json(node) for node in stored["nodes"]),
        {name: ColumnType.parse(text) for name, text in stored["inputs"].items()},
        stored["features"],
        stored["labels"],
        stored["artifacts"],
        patterns=stored["patterns"],
        results=stored["results"],
    )


def node_to_json(node: Node) -> dict[str, Any]:
    plain = {"op": node.op, "inputs": node.inputs, "options": node.options, "text": node.text}
    return plain | ({"sees": vars(node.sees)} if node.sees else {})


def node_from_json(node: dict[str, Any]) -> Node:
    sees = Sees(**node["sees"]) if "sees" in node else None
    return Node(node["op"], tuple(node["inputs"]), node["options"], node["text"], sees)


def _to_json(values: np.ndarray) -> dict[str, Any]:
    items = values.astype(object)
    items[~np.isfinite(values)] = values[~np.isfinite(values)].astype(str)  # JSON has no NaN.
    return {"dtype": values.dtype.name, "values": items.tolist()}


def _statistic_file(position: int) -> str:
    return f"statistic-{position}.parquet"


def _save_table(folder: str, file: str, table: Table) -> None:
    if table.keys:
        write_table(locations.join(folder, file), table)


def _entry(file: str, table: Table) -> dict[str, Any]:
    """A table's entry in the state: the file of a table with keys, or else the values."""
    if table.keys:
        return {"file": file}
    return {name: _to_json(values) for name, values in table.values.items()}


def _load_table(folder: str, entry: dict[str, Any]) -> Table:
    if "file" in entry:
        return read_table(locations.join(folder, entry["file"]))
    arrays = {name: np.array(array["values"], array["dtype"]) for name, array in entry.items()}
    return Table([], arrays)
