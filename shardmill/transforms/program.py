"""A compiled spec: one graph, and the nodes that filter, split and make the features."""

import hashlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmill.core.columns import Column
from shardmill.core.errors import SpecError
from shardmill.core.kernels.compiler import Ints, Words
from shardmill.core.rows import TRAIN, RowError, Rows
from shardmill.core.schema import IS_TRAIN, ROW_ID, Schema
from shardmill.spec.rows import SplitSpec
from shardmill.transforms.analyzers.tally import TokenTally
from shardmill.transforms.expressions.alignment import is_present, rows_with
from shardmill.transforms.expressions.analyzer import Analyzer
from shardmill.transforms.expressions.canonical import hash_rows
from shardmill.transforms.expressions.graph import FOLD, Graph, Sees, Tables
from shardmill.transforms.expressions.numpy_backend import NumpyBackend
from shardmill.transforms.expressions.table import Table
from shardmill.transforms.splits import CutPoints, assign

_REPEATED_ROWS = 256  # How many rows of a batch are split twice, if an own function decides that.


@dataclass(frozen=True)
class Rule:
    name: str  # A filter's text, or the split that a condition claims rows for.
    node: int


@dataclass(frozen=True)
class Splitter:
    spec: SplitSpec
    keys: dict[str, int]  # In order of name. Empty if nothing is hashed.
    claims: list[Rule]
    stratum: int | None = None  # The class of `stratify`.

    @property
    def hashes_content(self) -> bool:
        return bool(self.keys) and not self.spec.by


@dataclass(frozen=True)
class Check:
    text: str
    node: int
    operands: dict[str, int]  # What the condition compares, whose values a message shows.
    is_on_rows: bool  # False for a check on statistics alone.
    only_warns: bool


@dataclass(frozen=True, eq=False)
class Program:
    """A graph, and what each of its nodes is for. Nodes are named by their positions."""

    graph: Graph
    inputs: Schema
    features: dict[str, int]
    labels: list[str] = field(default_factory=list)
    artifacts: dict[str, int] = field(default_factory=dict)
    filters: list[Rule] = field(default_factory=list)  # Rules on a row's values alone.
    splitter: Splitter | None = None
    split_filters: list[Rule] = field(default_factory=list)  # Rules that need the split.
    fitted_filters: list[Rule] = field(default_factory=list)  # Rules that need statistics.
    uses_whole_rows: bool = False  # If so, a column outside `inputs` cannot be ignored.
    patterns: dict[str, list[str]] = field(default_factory=dict)  # What each `cols` matched.
    growth: tuple[int, int] = (0, 0)  # Values that expressions add to a row, and to a list's item.
    # The nodes that each expression compiled to, by `reuse.text_digest`. A later run reuses them.
    results: dict[str, list[int]] = field(default_factory=dict)
    lookup_files: dict[str, str] = field(default_factory=dict)  # A digest of each one's lines.
    # Each feature's dtype as it was computed. Booleans and timestamps are then written as int64.
    computed_dtypes: dict[str, str] = field(default_factory=dict)
    durations: list[str] = field(default_factory=list)  # Those of a step's features that are such.
    checks: list[Check] = field(default_factory=list)
    unchecked: "Program | None" = None  # The same without `checks`, whose nodes come last.

    @property
    def without_checks(self) -> "Program":
        """The program as it is stored. Its nodes have the same positions as in this graph."""
        return self.unchecked or self

    @cached_property
    def analyzers(self) -> list[int]:
        return [position for position, node in enumerate(self.graph.nodes) if node.sees]

    def analyzers_at(self, positions: Iterable[int]) -> dict[int, Analyzer]:
        return {position: self.graph[position].analyzer for position in positions}

    def phases(self, fitted: Iterable[int] = ()) -> list[list[int]]:
        """The analyzers that are not `fitted` yet, in as few passes as their dependencies allow."""
        known, levels = set(fitted), [0] * len(self.graph.nodes)
        phases: dict[int, list[int]] = {}
        for position, node in enumerate(self.graph.nodes):
            if position in known:
                continue
            needs = [*node.inputs, *(rule.node for rule in self._rules_before(node.sees))]
            levels[position] = max((levels[need] for need in needs), default=0) + bool(node.sees)
            if node.sees:
                phases.setdefault(levels[position], []).append(position)
        return [phases[level] for level in sorted(phases)]

    def columns(self, targets: Iterable[int], *, in_job: bool = False) -> list[str]:
        return [name for name in self.graph.columns(targets, in_job=in_job) if name in self.inputs]

    @property
    def named_digests(self) -> dict[str, Any]:
        """The digests of the lookup files and own functions that the expressions name, as JSON."""
        named: dict[str, Any] = {f"file {name}": lines for name, lines in self.lookup_files.items()}
        for call in self.graph.own_calls(range(len(self.graph.nodes))):
            function = self.graph.functions[call.name]
            named[call.name] = [function.digest, str(function.returns), function.files.digests]
        return named

    @cached_property
    def needs_row_places(self) -> bool:
        """Whether folds are drawn from the row ids, which then must not depend on the content."""
        folds = [position for position, node in enumerate(self.graph.nodes) if node.op == FOLD]
        return ROW_ID in self.graph.columns(folds, in_job=True)

    @cached_property
    def selection_columns(self) -> list[str]:
        """The input columns that `filter` and `split` need."""
        targets = [rule.node for rule in (*self.filters, *self.split_filters)]
        if self.splitter:
            targets += [*self.splitter.keys.values(), *(rule.node for rule in self.splitter.claims)]
            targets += [] if self.splitter.stratum is None else [self.splitter.stratum]
        return self.columns(targets, in_job=True)

    @cached_property
    def where_columns(self) -> list[str]:
        """The input columns that `split.where` reads."""
        claims = self.splitter.claims[: len(self.splitter.spec.where)] if self.splitter else []
        return self.columns([claim.node for claim in claims], in_job=True)

    def fit_columns(self, analyzers: list[int]) -> list[str]:
        nodes = [self.graph[position] for position in analyzers]
        rules = [rule.node for node in nodes for rule in self._rules_before(node.sees)]
        needs = [need for node in nodes for need in node.inputs]
        return self.columns([*rules, *needs], in_job=True)

    @cached_property
    def token_columns(self) -> list[str]:
        """The input columns of text whose own values a vocabulary counts, filled or not."""
        names = []
        for node in self.graph.nodes:
            if node.op == "vocabulary" and len(node.inputs) == 1:
                source = self.graph[node.inputs[0]]
                if source.op == "fill_missing":
                    source = self.graph[source.inputs[0]]
                names += [source.options["name"]] if source.op == "input" else []
        return [
            name for name, kind in self.inputs.items() if kind.dtype == "bytes" and name in names
        ]

    @cached_property
    def apply_columns(self) -> list[str]:
        rules = [rule.node for rule in self.fitted_filters]
        checks = [check.node for check in self.checks]
        return self.columns([*self.features.values(), *rules, *checks], in_job=True)

    def filter(self, rows: Rows, rules: list[Rule], tables: Tables, dropped: Counter[str]) -> Rows:
        """The rows that pass the rules. These run in turn, so that each can guard the next."""
        for rule in rules:
            xp, (condition,) = self.evaluate(rows, [rule.node], tables)
            kept = rows.keep(rows_with(xp, condition))
            dropped[rule.name] += len(rows) - len(kept)
            rows = kept
        return rows

    def split(self, rows: Rows, cuts: CutPoints | None = None) -> Rows:
        """The rows with their splits. An exact split needs its `cuts`."""
        if not self.splitter:
            return rows
        self._check_split_repeats(rows)
        spec, claimed = self.splitter.spec, self.claim(rows)
        keys = self._split_keys(rows, claimed < 0)
        only = spec.names.index(max(spec.fractions, key=spec.fractions.__getitem__))
        splits = assign(spec, keys) if keys else np.full(len(rows), only)
        if cuts:
            exact, is_known = cuts.assign(spec, hash_rows(keys, spec.seed), self._classes(rows))
            splits = np.where(is_known, exact, splits)
        if self.splitter.claims:
            splits = np.where(claimed < 0, splits, claimed)
        return replace(rows, splits=splits, split_names=spec.names)

    def claim(self, rows: Rows, *, only_where: bool = False) -> Ints:
        """The split that `where` or `groups` claims each row for, or -1."""
        assert self.splitter
        names, claims = self.splitter.spec.names, self.splitter.claims
        claims = claims[: len(self.splitter.spec.where)] if only_where else claims
        xp, conditions = self.evaluate(rows, [claim.node for claim in claims], {})
        splits = np.full(len(rows), -1)
        for claim, condition in zip(claims, conditions, strict=True):
            self._require(
                (splits < 0) & ~is_present(xp, condition), rows, self.graph[claim.node].text
            )
            splits[(splits < 0) & condition.values] = names.index(claim.name)
        return splits

    def ranking(self, rows: Rows) -> tuple[Words, Words]:
        """The hashes of unclaimed rows' keys and of their classes, which an exact split ranks."""
        assert self.splitter
        keys = self._split_keys(rows, np.ones(len(rows), bool))
        return hash_rows(keys, self.splitter.spec.seed), self._classes(rows)

    @cached_property
    def ranking_digest(self) -> str | None:
        """A digest shared by exact splits that can share cut points. None for any other split."""
        if not (splitter := self.splitter) or not splitter.spec.is_exact or not splitter.keys:
            return None
        spec, digests = splitter.spec, self.graph.digests
        stratum = None if splitter.stratum is None else digests[splitter.stratum]
        keys = [digests[key] for key in splitter.keys.values()]
        identity = keys, stratum, sorted(spec.fractions.items()), spec.seed, spec.folds
        return hashlib.sha256(repr(identity).encode()).hexdigest()

    def _check_split_repeats(self, rows: Rows) -> None:
        """Refuse a split by a random own function, which would fit statistics on val's rows too."""
        assert self.splitter
        nodes = [*self.splitter.keys.values(), *(claim.node for claim in self.splitter.claims)]
        if calls := self.graph.own_calls(nodes):
            sample = rows.keep(np.arange(len(rows)) < _REPEATED_ROWS)
            first, second = (hash_rows(self.evaluate(sample, nodes, {})[1], 0) for _ in range(2))
            if (first != second).any():
                names = " or ".join(call.name for call in calls)
                raise SpecError(
                    f"{names} gives a row another result at each call, so rows would change split "
                    "between passes; `fractions` alone make a random split",
                    ("split",),
                )

    def _split_keys(self, rows: Rows, needed: NDArray[np.bool_]) -> list[Column]:
        assert self.splitter
        xp, keys = self.evaluate(rows, list(self.splitter.keys.values()), {})
        for name, key in (
            zip(self.splitter.keys, keys, strict=True) if self.splitter.spec.by else ()
        ):
            present = is_present(xp, key)
            if key.dtype.startswith("float") and not key.type.shape:
                present = present & ~np.isnan(key.values)
            self._require(needed & ~present, rows, name)
        return keys

    def _classes(self, rows: Rows) -> Words:
        if not self.splitter or self.splitter.stratum is None:
            return np.zeros(len(rows), np.uint64)
        return hash_rows(self.evaluate(rows, [self.splitter.stratum], {})[1], 0)

    def summarise(
        self, rows: Rows, analyzers: list[int], tables: Tables, tally: TokenTally | None = None
    ) -> dict[int, Table]:
        """A batch's summary for each of a phase's analyzers, but for those that `tally` counts."""
        by_rows: dict[Any, list[int]] = {}
        for position in analyzers:
            by_rows.setdefault(self.graph[position].sees, []).append(position)
        summaries = {}
        for sees, positions in by_rows.items():
            seen = rows.keep(rows.in_split(TRAIN)) if sees.splits == TRAIN else rows
            seen = self.filter(seen, self._rules_before(sees), tables, Counter())
            needs = [need for position in positions for need in self.graph[position].inputs]
            columns = dict(zip(needs, self.evaluate(seen, needs, tables)[1], strict=True))
            for position in positions:
                node = self.graph[position]
                inputs = [columns[need] for need in node.inputs]
                if tally and tally.can_count(node.analyzer, inputs):
                    tally.add(position, *inputs)
                    continue
                try:
                    summaries[position] = node.analyzer.summarise(inputs)
                except RowError as error:
                    raise RowError(error.cause, f"in {node.text}", seen.ids[error.rows]) from None
        return summaries

    def apply(self, rows: Rows, tables: Tables) -> tuple[Rows, dict[str, NDArray[np.bool_]]]:
        """The features, and by expression the rows that met an unseen key."""
        xp, columns = self.evaluate(rows, list(self.features.values()), tables)
        return replace(rows, columns=dict(zip(self.features, columns, strict=True))), xp.unseen

    def no_rows(self) -> Rows:
        columns = {name: Column.missing(kind, 0) for name, kind in self.inputs.items()}
        return Rows(columns, np.zeros(0, np.uint64), np.zeros(0, np.int64))

    def evaluate(
        self, rows: Rows, targets: list[int], tables: Tables
    ) -> tuple[NumpyBackend, list[Column]]:
        """The columns of some nodes. A `RowError` from here on carries ids, not positions."""
        own = {ROW_ID: Column("uint64", rows.ids), IS_TRAIN: Column("bool", rows.in_split(TRAIN))}
        xp = NumpyBackend(len(rows))
        try:
            return xp, self.graph.evaluate(xp, targets, rows.columns | own, tables, in_job=True)
        except RowError as error:
            raise RowError(error.cause, error.detail, rows.ids[error.rows]) from None

    def _rules_before(self, sees: Sees | None) -> list[Rule]:
        return self.fitted_filters[: sees.filters] if sees else []

    @staticmethod
    def _require(missing: NDArray[np.bool_], rows: Rows, text: str) -> None:
        if missing.any():
            advice = (
                f"{text} is missing or NaN; drop such rows with a filter like "
                "`not is_missing(key)`, or split by `fill_missing(key, value)`"
            )
            raise RowError("missing split key", advice, rows.ids[missing])
