"""Running figures of a run's input columns, from which its partition's profile is made."""

import math
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from shardmill.core.columns import Column, string_buffers
from shardmill.core.kernels.compiler import Ints, Words
from shardmill.core.rows import TRAIN, Rows
from shardmill.core.schema import FLOATS
from shardmill.io.dataset.input_profile import ColumnProfile
from shardmill.transforms.analyzers.moments import Moments
from shardmill.transforms.expressions.table import Table

MAX_PROFILED = 256  # Columns, so that a year's partitions keep the manifest small.
_VALUES_A_ROW = 16  # Wider tensors are measured in a share of the rows, to cost next to nothing.
_MOMENTS = Moments([])


@dataclass(frozen=True, eq=False)
class InputTally:
    """The figures of some rows. Two add up to those of all their rows."""

    rows: int = 0
    held_out: int = 0  # The rows outside train.
    dtypes: dict[str, str] = field(default_factory=dict)
    missing: Any = 0  # Rows, for each column.
    moments: Any = None  # A summary of `Moments`, with a position for each column.

    @classmethod
    def of(cls, rows: Rows) -> "InputTally":
        columns = dict(islice(rows.columns.items(), MAX_PROFILED))
        held_out = len(rows) - int(np.count_nonzero(rows.in_split(TRAIN)))
        if not (len(rows) and columns):
            return cls(len(rows), held_out)
        missing, states = [], []
        for column in columns.values():
            numbers, absent = _measure(column, rows.ids)
            missing.append(absent)
            states.append(_MOMENTS.summarise([Column("float64", numbers)]).values["state"])
        dtypes = {name: column.dtype for name, column in columns.items()}
        return cls(len(rows), held_out, dtypes, np.array(missing), np.stack(states, axis=-1))

    def __add__(self, other: "InputTally") -> "InputTally":
        states = [one.moments for one in (self, other) if one.moments is not None]
        merged = _MOMENTS.merge(Table([], {"state": np.concatenate(states)})) if states else None
        return InputTally(
            self.rows + other.rows,
            self.held_out + other.held_out,
            self.dtypes or other.dtypes,
            self.missing + other.missing,
            None if merged is None else merged.values["state"],
        )

    def columns(self) -> dict[str, ColumnProfile]:
        if self.moments is None:
            return {}
        with np.errstate(all="ignore"):
            found = _MOMENTS.conclude(Table([], {"state": self.moments})).values
            means, spreads = found["mean"][0], np.sqrt(found["var"][0])
        return {
            name: ColumnProfile(
                missing=rounded(self.missing[at] / self.rows),
                of="lengths" if dtype == "bytes" else "values",
                mean=_finite(means[at], spreads[at]),
                std=_finite(spreads[at], spreads[at]),
            )
            for at, (name, dtype) in enumerate(self.dtypes.items())
        }


def rounded(value: float) -> float:
    """To nine significant digits, which the order of merging does not move."""
    return float(f"{value:.9g}")


def _finite(value: float, spread: float) -> float | None:
    """Rounded at the ninth digit of the spread, so that 1e9 ± 1 keeps its meaning."""
    if not (math.isfinite(value) and math.isfinite(spread)):
        return None
    return round(float(value), 8 - math.floor(math.log10(spread))) + 0.0 if spread else float(value)


def _measure(column: Column, ids: Words) -> tuple[Any, int]:
    """The numbers that stand for a column, flat, and how many of its rows are missing or empty."""
    values, present = column.values, column.valid
    if column.dtype == "bytes":
        values = _lengths(values)
    if column.offsets is not None:
        absent, present = np.count_nonzero(np.diff(column.offsets) == 0), None
    else:
        if values.ndim == 1 and column.dtype in ("bytes", *FLOATS):
            filled = values > 0 if column.dtype == "bytes" else values == values
            present = filled if present is None else present & filled
        absent = 0 if present is None else len(present) - np.count_nonzero(present)
        if (step := -(-column.type.width // _VALUES_A_ROW)) > 1:
            present = (ids % step == 0) & (True if present is None else present)
        elif not absent:
            present = None
    if column.dtype == "timestamp":  # Every day's times are new.
        return np.zeros(0), int(absent)
    kept = values if present is None else values[present]
    return kept.astype(np.float64, copy=False).ravel(), int(absent)


def _lengths(texts: Any) -> Ints:
    return np.diff(string_buffers(texts.pool)[0])[texts.codes]
