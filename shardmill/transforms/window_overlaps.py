"""Keeps windows that overlap from carrying a file's records into two splits.

A window's id numbers its first record. A *stretch* is a series of consecutive windows in one split.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardmill.core.errors import SpecError
from shardmill.core.kernels.compiler import Words
from shardmill.core.rows import TRAIN, Rows
from shardmill.transforms.program import Program

OVERLAP_RULE = "window overlaps a held-out one"

# The ids of a stretch's first and last window, its split, and whether `where` claimed it.
_STRETCH = np.dtype([("first", "u8"), ("last", "u8"), ("split", "i8"), ("is_claimed", "?")])
Stretches = NDArray[np.void]


@dataclass(frozen=True)
class WindowOverlaps:
    """The windows of a job whose split may change within a file."""

    program: Program
    size: int  # The records in a window.
    id_column: str | None  # After `explode`, the column with the id of each part's window.

    @property
    def columns(self) -> list[str]:
        return [self.id_column] if self.id_column else []

    def stretches(self, batches: Iterable[Rows]) -> Stretches:
        """The stretches of consecutive batches, which have been split."""
        assert self.program.splitter
        found = [np.zeros(0, _STRETCH)]
        for rows in batches:
            windows = np.zeros(len(rows), _STRETCH)
            windows["first"] = windows["last"] = self._ids(rows)
            windows["split"] = rows.splits
            windows["is_claimed"] = self.program.claim(rows, only_where=True) >= 0
            found.append(_merged(windows))
        return _merged(np.concatenate(found))

    def settle(self, parts: Iterable[Stretches]) -> Stretches:
        """All stretches in order. A key that parts overlapping windows is refused."""
        assert self.program.splitter
        spec = self.program.splitter.spec
        stretches = np.sort(
            np.concatenate([np.zeros(0, _STRETCH), *parts]), order=["first", "last"]
        )
        before, after = stretches[:-1], stretches[1:]
        overlaps = after["first"] < before["last"] + np.uint64(self.size)
        is_by_key = ~before["is_claimed"] & ~after["is_claimed"]
        for at in np.flatnonzero(overlaps & is_by_key & (before["split"] != after["split"])):
            names = " and in ".join(spec.names[split] for split in stretches["split"][at : at + 2])
            place = " in a step before `explode`" if self.id_column else ""
            raise SpecError(
                f"{', '.join(spec.by)} changes within a recording, so windows that share rows "
                f"would be in {names}; split by what tells the files apart, such as `subject` with "
                "`source.pattern: '{subject}.csv'`, or drop the windows in which the key changes "
                f"with a filter like `subject[0] == subject[-1]`{place}, or leave `stride` out",
                ("split", "by"),
            )
        return stretches

    def apart(self, rows: Rows, stretches: Stretches, dropped: Counter[str]) -> Rows:
        """The rows that overlap no window of a split that goes first: test, others, then train."""
        names, ids = rows.split_names, self._ids(rows)
        order = sorted(names, key=lambda name: (name != "test", name == TRAIN, name))
        ranks = np.array([order.index(name) for name in names])
        overlaps, size = np.zeros(len(rows), bool), np.uint64(self.size)
        for split, rank in enumerate(ranks):
            own = stretches[stretches["split"] == split]
            begun = own["first"].searchsorted(ids + size)
            ended = (own["last"] + size).searchsorted(ids, "right")
            overlaps |= (ranks[rows.splits] > rank) & (begun > ended)
        if overlaps.any():
            dropped[OVERLAP_RULE] += int(overlaps.sum())
        return rows.keep(~overlaps)

    def _ids(self, rows: Rows) -> Words:
        return rows.columns[self.id_column].values if self.id_column else rows.ids


def _merged(stretches: Stretches) -> Stretches:
    """The stretches, with neighbours that are alike as one."""
    kinds = 2 * stretches["split"] + stretches["is_claimed"]
    merged = stretches[np.flatnonzero(np.diff(kinds, prepend=-1))]
    merged["last"] = stretches["last"][np.flatnonzero(np.diff(kinds, append=-1))]
    return merged
