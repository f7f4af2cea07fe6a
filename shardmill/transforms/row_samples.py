"""Samples of a run's rows, by which a later run tells whether it holds the same rows again.

`target_encode` must not meet a row of its fit in another fold. A sample keeps the rows with the
smallest hashes, so two runs sample the same rows, whatever files they came in. Rows with equal
hashes form a *group*. Since rows also repeat by chance, two samples count as holding the same rows
only if far more groups than chance explains have the same size in both, and then the same labels.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from shardmill.core.columns import Column
from shardmill.core.kernels.compiler import Flags, Words
from shardmill.core.kernels.xxh64 import scramble
from shardmill.core.rows import TRAIN, Rows
from shardmill.core.schema import ROW_ID
from shardmill.transforms.analyzers.target_encoding import FOLD_SUMS
from shardmill.transforms.expressions.canonical import hash_rows
from shardmill.transforms.program import Program

SAMPLED_GROUPS = 4096
# A group's hash and its sums: of rows, of train rows, and of hashes of their labels and of what
# draws their folds. This is a stored format, and the sums wrap round.
GROUP = np.dtype(
    [("hash", "<u8"), ("rows", "<u4"), ("train", "<u4"), ("labels", "<u4"), ("folds", "<u4")]
)
_LAST_HASH = 2**64 - 1
_NEIGHBOURS = 4
_FALSE_ALARMS = 1e-5  # A bound on the probability that chance passes one of the two tests.
# The ways of knowing a row, each with how far its labels must agree, from chance (0) to fully (1).
# Other days' rows share their keys with the fit's, and may well have mostly the same labels.
_AGREEMENT = {"columns": 0.5, "keys": 0.99, "neighbours": 0.99}


@dataclass(frozen=True, eq=False)
class RowSample:
    """All groups whose hash is at most `bound`, in the order of their hashes."""

    groups: NDArray[np.void] = field(default_factory=lambda: np.zeros(0, GROUP))
    bound: int = _LAST_HASH

    def __add__(self, other: "RowSample") -> "RowSample":
        bound = min(self.bound, other.bound)
        parts = np.concatenate([self._up_to(bound), other._up_to(bound)])
        parts = parts.take(np.argsort(parts["hash"]))
        return RowSample(_added_up(parts), bound).cut(SAMPLED_GROUPS)

    @property
    def distinct(self) -> float:
        """An estimate of the number of all groups, which is exact if none was left out."""
        return len(self.groups) * _LAST_HASH / self.bound

    def cut(self, size: int) -> "RowSample":
        if len(self.groups) <= size:
            return self
        return RowSample(self.groups[:size].copy(), int(self.groups["hash"][size - 1]))

    def exposed_in(self, later: "RowSample", way: str) -> int:
        """About how many train rows come again in `later`, in another fold or outside train."""
        bound = min(self.bound, later.bound)
        old, new = self._up_to(bound), later._up_to(bound)
        hashes = np.union1d(old["hash"], new["hash"])
        old, new = _spread(old, hashes), _spread(new, hashes)
        is_alike = old["rows"] == new["rows"]
        stays = (old["folds"] == new["folds"]) & (new["train"] >= old["train"])
        is_safe = is_alike & (stays | (old["train"] == 0))
        # Of rows that are drawn alike, each is in either run as if by the toss of a coin, at best.
        totals = (old["rows"].astype(np.int64) + new["rows"])[~is_safe]
        even, repeats = np.unique(totals[totals % 2 == 0], return_counts=True)
        by_chance = float(repeats @ np.array([_even_tosses(total) for total in even.tolist()]))
        old, new = old[is_alike & ~is_safe], new[is_alike & ~is_safe]
        if not _beats_chance(len(old), by_chance, int(repeats.sum()), 0.5):
            return 0
        # A table that lists the same things each day passes that too, but has new labels.
        agrees = old["labels"] == new["labels"]
        chances = _count(old["labels"], new["labels"]) / _count(old["rows"], new["rows"])
        if not _beats_chance(int(agrees.sum()), chances.sum(), len(old), _AGREEMENT[way]):
            return 0
        return round(int(old["train"][agrees].sum()) * _LAST_HASH / bound)

    def _up_to(self, bound: int) -> NDArray[np.void]:
        return self.groups.compress(self.groups["hash"] <= np.uint64(bound))


RowSamples = dict[str, RowSample]  # By the way of knowing a row.


def add_samples(total: RowSamples, more: Mapping[str, RowSample]) -> None:
    for way, sample in more.items():
        total[way] = total.get(way, RowSample()) + sample


@dataclass(frozen=True)
class RowSampler:
    """The columns by which the rows of a job with `target_encode` are sampled."""

    keys: list[str]  # Those that are encoded.
    labels: list[str]
    folds: list[str]  # Those that draw a row's fold.
    others: list[str]

    @classmethod
    def of(
        cls, program: Program, content: Collection[str], earlier: Program | None = None
    ) -> Self | None:
        """None for a program without `target_encode`.

        Args:
            content: The source's own columns, without those that come from a file's name.
            earlier: The program of a fit that is reused, whose choice of columns is followed.
        """
        if not (sums := fold_sums(program)):
            return None
        first = earlier if earlier and fold_sums(earlier) else program.without_checks
        inputs = [first.graph[position].inputs for position in fold_sums(first)]
        labels = program.columns([program.graph[at].inputs[0] for at in sums], in_job=True)
        keys = set(first.graph.columns(key for _, _, *per in inputs for key in per))
        folds = set(first.graph.columns((fold for _, fold, *_ in inputs), in_job=True))
        used = set(first.graph.columns(range(len(first.graph.nodes))))
        return cls(
            sorted(keys.intersection(program.inputs)),
            sorted(labels),
            sorted(folds.intersection([*program.inputs, ROW_ID])),
            sorted(used.intersection(content).difference(keys, labels)),
        )

    @property
    def columns(self) -> list[str]:
        names = [*self.keys, *self.labels, *self.folds, *self.others]
        return [name for name in names if name != ROW_ID]

    def sample(self, rows: Rows, samples: RowSamples, parents: Column | None = None) -> None:
        """Add a batch to the samples. Parts that have the same `parents` count as one row."""
        columns = rows.columns | {ROW_ID: Column("uint64", rows.ids)}

        def hashed(names: list[str]) -> Words:
            if not (names and len(rows)):
                return np.zeros(len(rows), np.uint64)
            return hash_rows([columns[name] for name in names], 0)

        keys, labels, folds, others = map(hashed, (self.keys, self.labels, self.folds, self.others))
        is_train = rows.in_split(TRAIN)
        if parents is not None:
            firsts = np.flatnonzero(_is_first(parents.values))
            keys, labels, others = (np.add.reduceat(x, firsts) for x in (keys, labels, others))
            folds, is_train = folds[firsts], is_train[firsts]
        # Where the columns tell few rows apart, the rows before it tell a row from its equals.
        contents, in_context = scramble(keys, 1) + labels, keys[_NEIGHBOURS:]
        for back in range(1, _NEIGHBOURS + 1):
            in_context = scramble(in_context, 0) + contents[_NEIGHBOURS - back : -back]
        ways = {"columns": scramble(keys, 0) + others, "keys": keys, "neighbours": in_context}
        for way, hashes in ways.items():
            sample = samples.get(way, RowSample())
            chosen = np.flatnonzero(hashes <= np.uint64(sample.bound))
            groups, at = np.ones(len(chosen), GROUP), chosen + len(keys) - len(hashes)
            groups["hash"], groups["train"] = hashes[chosen], is_train[at]
            groups["labels"], groups["folds"] = labels[at], folds[at]
            samples[way] = sample + RowSample(groups)


def fold_sums(program: Program) -> list[int]:
    """The analyzers of `target_encode`."""
    return [at for at in program.analyzers if program.graph[at].op == FOLD_SUMS]


def _is_first(values: NDArray[np.generic]) -> Flags:
    """Which values differ from the one before."""
    is_first = np.ones(len(values), bool)
    is_first[1:] = values[1:] != values[:-1]
    return is_first


def _added_up(parts: NDArray[np.void]) -> NDArray[np.void]:
    firsts = np.flatnonzero(_is_first(parts["hash"]))
    groups = parts[firsts]
    for name in ("rows", "train", "labels", "folds"):
        groups[name] = np.add.reduceat(parts[name], firsts)
    return groups


def _spread(groups: NDArray[np.void], hashes: Words) -> NDArray[np.void]:
    """A group for each of the hashes, which is empty where there is none."""
    spread = np.zeros(len(hashes), GROUP)
    spread[hashes.searchsorted(groups["hash"])] = groups
    return spread


def _count(values: NDArray[np.uint32], among: NDArray[np.uint32]) -> NDArray[np.int64]:
    """How often each of the values is among the others."""
    among = np.sort(among)
    return among.searchsorted(values, "right") - among.searchsorted(values)


def _even_tosses(tosses: int) -> float:
    """The probability of as many heads as tails."""
    ways = math.lgamma(tosses + 1) - 2 * math.lgamma(tosses // 2 + 1)
    return math.exp(ways - tosses * math.log(2))


def _beats_chance(hits: int, by_chance: float, trials: int, share: float) -> bool:
    """Whether the hits are `share` of the way from chance to all, and too many to be luck."""
    if hits <= by_chance or hits - by_chance < share * (trials - by_chance):
        return False
    # Chernoff's bound on the probability of so many hits is exp(-surprise).
    surprise = hits * math.log(hits / by_chance)
    if misses := trials - hits:
        surprise += misses * math.log(misses / (trials - by_chance))
    return surprise > -math.log(_FALSE_ALARMS)
