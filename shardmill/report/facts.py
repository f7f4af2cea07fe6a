"""The facts that the report gives of a dataset, from its fit and one pass over its shards."""

import math
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmill.core import locations
from shardmill.core.columns import Column
from shardmill.core.schema import ColumnType
from shardmill.dataset.fitted import Fitted
from shardmill.dataset.manifest import Manifest
from shardmill.report.profile import ValueProfile, present_values, sorted_numbers
from shardmill.report.sample import SourceSample, open_dataset
from shardmill.report.text import value_text
from shardmill.transforms.analyzers.vocabulary import ids_of
from shardmill.transforms.expressions.graph import Graph

_KEEP_IDS = ("cast", "index", "pad", "reshape")

_PEEK_BYTES = 32 << 20
_PEEKED_VALUES = 512  # Of each column of a batch.
_BINS = 32
_QUANTILES = np.linspace(0, 1, 101)
_MAX_NUMBERED_CLASSES = 30  # More distinct numbers are a quantity, unless they count from 0.
_LARGEST_KEYS = 5


@dataclass(frozen=True, eq=False)
class Origin:
    """Where a feature's values come from. Each position of a `stack` counts as a feature."""

    column: str
    place: int | None = None  # The position in a stack.
    expression: str = ""
    subexpressions: tuple[str, ...] = ()  # Unseen keys are counted by these texts.
    tokens: Column | None = None  # A vocabulary's keys, where the feature holds their ids.
    ids: np.ndarray | None = None  # The id of each token.
    reserved_ids: int = 0
    is_out_of_fold: bool = False  # Whether train rows get other values than the rest, by design.
    is_time: bool = False  # Whether the feature's integers are timestamps.

    @property
    def name(self) -> str:
        return self.column if self.place is None else f"{self.column}[{self.place}]"

    def values(self, columns: dict[str, Column]) -> Column:
        whole = columns[self.column]
        if self.place is None:
            return whole
        return Column(whole.dtype, whole.values[:, self.place], whole.valid)


def find_origins(manifest: Manifest, fitted: Fitted | None) -> list[Origin]:
    if not fitted or fitted.expressions.get("preprocessing_fn"):
        return [Origin(name) for name in manifest.features]
    graph, written = fitted.program.graph, fitted.expressions.get("features") or {}
    origins = []
    for name in manifest.features:
        if (position := fitted.program.features.get(name)) is None:
            origins.append(Origin(name))
        elif (stack := graph[_behind(graph, position, ("cast",))]).op == "stack":
            for place, at in enumerate(stack.inputs):
                origins.append(_origin(fitted, at, name, place, graph[at].text))
        else:  # A feature that `cols` made has no line of its own in the spec.
            text = written.get(name, graph[position].text) if written else ""
            origins.append(_origin(fitted, position, name, None, text))
    return origins


def _origin(fitted: Fitted, position: int, column: str, place: int | None, text: str) -> Origin:
    graph = fitted.program.graph
    nodes = [graph[at] for at in graph.reach([position])]
    maker = graph[_behind(graph, position, _KEEP_IDS)]
    has_ids = maker.op == "token_id" and len(maker.inputs) == 2
    table = fitted.tables[maker.inputs[1]] if has_ids else None
    return Origin(
        column,
        place,
        text,
        tuple(node.text for node in nodes),
        None if table is None else table.keys[0],
        None if table is None else ids_of(table, maker.options["oov_buckets"]),
        maker.options.get("reserve", 0),
        any(node.op == "target_mean" for node in nodes),
        maker.op == "input" and fitted.program.inputs[maker.options["name"]].dtype == "timestamp",
    )


def _behind(graph: Graph, position: int, operations: tuple[str, ...]) -> int:
    """The node that remains once these operations are taken off the outside."""
    while graph[position].op in operations and graph[position].options.get("dtype") != "bytes":
        position = graph[position].inputs[0]
    return position


@dataclass
class FeatureFacts:
    """The profile of one feature in each split."""

    origin: Origin
    is_label: bool
    bins: NDArray[np.float64]  # The histogram's edges. The outer bins also take what is beyond.
    by_split: dict[str, ValueProfile]  # Only splits that have rows.
    unseen: Counter[str] = field(default_factory=Counter)  # Rows, by split.

    @property
    def name(self) -> str:
        return self.origin.name

    @property
    def holds_ids(self) -> bool:
        return self.origin.tokens is not None

    @property
    def any(self) -> ValueProfile:
        return next(iter(self.by_split.values()))

    @cached_property
    def counts(self) -> Counter[Any]:
        return sum((profile.counts for profile in self.by_split.values()), Counter())

    @property
    def has_all_counts(self) -> bool:
        return all(profile.has_all_counts for profile in self.by_split.values())

    @cached_property
    def is_categorical(self) -> bool:
        """Whether the feature's values are names, and not amounts."""
        values = self.counts
        if self.any.is_text:
            return bool(values) and self.any.mean < 64 and not self.any.is_binary
        if not (values and self.has_all_counts) or any(value % 1 for value in values):
            return False
        if self.holds_ids or set(values) <= {0, 1}:
            return True
        is_dense = min(values) in (-1, 0, 1) and max(values) < 1.1 * len(values)
        is_numbered = is_dense or (len(values) <= _MAX_NUMBERED_CLASSES and "int" in self.dtype)
        return self.is_label and is_numbered and not self.any.type.item_shape

    @property
    def dtype(self) -> str:
        return self.any.type.dtype

    def value_name(self, value: Any) -> str:
        tokens, ids = self.origin.tokens, self.origin.ids
        if self.origin.is_time:
            return value_text(value, "timestamp")
        if tokens is None:
            return _name(value)
        if 0 <= value < self.origin.reserved_ids:
            return f"(reserved {value:.0f})"
        rows = np.flatnonzero(ids == value)
        return _key_names([tokens], rows[0]) if len(rows) else f"(unseen {value:.0f})"

    def histogram(self, split: str) -> NDArray[np.float64]:
        """The share of the split's values in each bin."""
        profile = self.by_split[split]
        below = profile.below[np.searchsorted(profile.edges, self.bins[1:-1])]
        return np.diff([0, *below, profile.count]) / max(profile.count, 1)


@dataclass(frozen=True)
class LargestKeys:
    """The commonest keys of a vocabulary, or of a statistic per key."""

    title: str
    distinct: int
    total: int
    top: list[tuple[str, int]]


@dataclass(frozen=True)
class Facts:
    """The facts from which the page and the warnings are made."""

    manifest: Manifest
    features: list[FeatureFacts]
    keys: list[LargestKeys]


def gather_facts(folder: str) -> Facts:
    manifest = Manifest.read(folder)
    fitted = Fitted.load(locations.join(folder, manifest.fitted)) if manifest.fitted else None
    has_rows = any(manifest.rows.written.values())
    features = _profile(folder, manifest, find_origins(manifest, fitted)) if has_rows else []
    _count_unseen(features, manifest)
    return Facts(manifest, features, _largest_keys(fitted) if fitted else [])


def _profile(folder: str, manifest: Manifest, origins: list[Origin]) -> list[FeatureFacts]:
    source, inputs = open_dataset(folder)
    # Shards are shuffled, so their first rows are a fair sample to place the bins by.
    peeked: dict[Origin, list[NDArray[Any]]] = {origin: [] for origin in origins}
    for _, chunk in SourceSample(source, inputs, _PEEK_BYTES).chunks():
        for origin, parts in peeked.items():
            numbers = sorted_numbers(present_values(origin.values(chunk.columns)))
            numbers = numbers[np.isfinite(numbers)]
            picks = np.linspace(0, len(numbers) - 1, min(len(numbers), _PEEKED_VALUES))
            parts.append(numbers[picks.astype(int)].astype(np.float64))
    splits = [name for name, rows in manifest.rows.written.items() if rows]
    downsample = manifest.spec.get("downsample")
    labels = set(manifest.labels) - {downsample and downsample.get("weight", "weight")}
    features = []
    for origin in origins:
        kind = manifest.features[origin.column].type
        kind = kind if origin.place is None else ColumnType(kind.dtype)
        values = np.concatenate(peeked.pop(origin))
        values = values if len(values) else np.zeros(1)
        bins = _bins(values)
        edges = np.union1d(bins, np.quantile(values, _QUANTILES, method="lower"))
        profiles = {split: ValueProfile(kind, edges) for split in splits}
        features.append(FeatureFacts(origin, origin.column in labels, bins, profiles))
    for shard, chunk in SourceSample(source, inputs, math.inf).chunks():
        for feature in features:
            feature.by_split[str(shard.split)].add(feature.origin.values(chunk.columns))
    return features


def _bins(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Equal bins over all but the far tails, each with equally many of any evenly spaced values."""
    low, high = np.quantile(values, [0.005, 0.995], method="nearest") / 2  # Halves cannot overflow.
    if low == high:
        low, high = values.min() / 2, values.max() / 2
    gaps = np.diff(np.unique(values[(values / 2 >= low) & (values / 2 <= high)]) / 2)
    spacing = gaps.min() if len(gaps) else max(0.5, abs(low) / 2)
    if high - low > 1000 * spacing:
        return np.linspace(low, high, _BINS + 1) * 2
    places = round((high - low) / spacing) + 1
    per_bin = -(-places // _BINS)
    return (low + spacing * (per_bin * np.arange(-(-places // per_bin) + 1) - 0.5)) * 2


def _count_unseen(features: list[FeatureFacts], manifest: Manifest) -> None:
    for split in manifest.split_names:
        by_text = sum((Counter(part.unseen) for part in manifest.select(split)), Counter[str]())
        for feature in features:
            feature.unseen[split] = max(
                (by_text[text] for text in feature.origin.subexpressions), default=0
            )


def _largest_keys(fitted: Fitted) -> list[LargestKeys]:
    graph, found = fitted.program.graph, dict[str, LargestKeys]()
    for position, table in fitted.tables.items():
        node = graph[position]
        counts_rows = node.op in ("moments", "extremes", "vocabulary", "foldsums")
        if not (table.keys and len(table) and counts_rows):
            continue
        keys = [*node.analyzer.per(node.inputs), *node.inputs[: node.op == "vocabulary"]]
        title = ", ".join(graph[at].text for at in keys)
        counts = node.analyzer.readable(table)["count"].reshape(len(table), -1).max(axis=1)
        rows = np.argsort(-counts, kind="stable")[:_LARGEST_KEYS]
        top = [(_key_names(table.keys, row), int(counts[row])) for row in rows]
        found.setdefault(title, LargestKeys(title, len(table), int(counts.sum()), top))
    return list(found.values())


def _key_names(keys: list[Any], row: int) -> str:
    values = (key.take(np.array([row])).to_arrow()[0].as_py() for key in keys)
    return ", ".join(map(_name, values))


def _name(value: Any) -> str:
    text = value_text(value, width=60)
    return text[1:-1] if text.startswith('"') and text[1:-1].strip() else text
