"""Running figures of a run's input columns, from which its partition's profile is made."""

import math
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from shardmill.core.columns import Column, string_buffers, take_rows
from shardmill.core.kernels.compiler import Flags, Floats, Ints, Words, kernel
from shardmill.core.rows import TRAIN, Rows
from shardmill.io.dataset.input_profile import ColumnProfile

MAX_PROFILED = 256  # Columns, so that a year's partitions keep the manifest small.
_VALUES_A_ROW = 8  # Wider tensors are measured in a share of the rows, to cost next to nothing.
_ALL = np.zeros(0, bool)  # Flags that leave out no value.


@dataclass(frozen=True, eq=False)
class InputTally:
    """The figures of some rows. Two add up to those of all their rows."""

    rows: int = 0
    held_out: int = 0  # The rows outside train.
    dtypes: dict[str, str] = field(default_factory=dict)
    # These have a number for each column.
    missing: Any = 0  # Of rows.
    count: Any = 0  # Of the values measured.
    mean: Any = 0.0
    m2: Any = 0.0  # Their variance times their count.

    @classmethod
    def of(cls, rows: Rows) -> "InputTally":
        columns = dict(islice(rows.columns.items(), MAX_PROFILED)) if len(rows) else {}
        held_out = len(rows) - int(np.count_nonzero(rows.in_split(TRAIN)))
        dtypes = {name: column.dtype for name, column in columns.items()}
        figures = np.array([_measure(column, rows.ids) for column in columns.values()])
        return cls(len(rows), held_out, dtypes, *figures.T)

    def __add__(self, other: "InputTally") -> "InputTally":
        count, gap = self.count + other.count, other.mean - self.mean
        with np.errstate(all="ignore"):
            shift = gap * (other.count / np.maximum(count, 1))
            mean, m2 = self.mean + shift, self.m2 + other.m2 + self.count * shift * gap
        sizes = self.rows + other.rows, self.held_out + other.held_out
        missing = self.missing + other.missing
        return InputTally(*sizes, self.dtypes or other.dtypes, missing, count, mean, m2)

    def columns(self) -> dict[str, ColumnProfile]:
        found = {}
        for at, (name, dtype) in enumerate(self.dtypes.items()):
            count, mean, m2 = (float(one[at]) for one in (self.count, self.mean, self.m2))
            missing = rounded(self.missing[at] / self.rows)
            of: Any = "lengths" if dtype == "bytes" else "values"
            found[name] = ColumnProfile(missing=missing, of=of)
            if count and math.isfinite(mean) and math.isfinite(m2):
                std = math.sqrt(max(m2, 0) / count)
                # At the spread's ninth digit, so that 1e9 ± 1 keeps its meaning.
                mean = round(mean, 8 - math.floor(math.log10(std))) if std else mean
                found[name].mean, found[name].std = mean + 0.0, rounded(std)
        return found


def rounded(value: float) -> float:
    """To nine significant digits, which the order of merging seldom moves."""
    return float(f"{value:.9g}")


def _measure(column: Column, ids: Words) -> tuple[int, int, float, float]:
    """How many rows have no value; and the count, mean and m2 of the numbers in it."""
    values, valid = column.values, column.valid
    if column.offsets is not None:
        missing, valid = int(np.count_nonzero(np.diff(column.offsets) == 0)), None
    else:
        missing = 0 if valid is None else len(valid) - int(np.count_nonzero(valid))
    if column.dtype == "timestamp":  # Every day's times are new.
        return missing, 0, 0, 0
    if column.item_shape and column.offsets is None:
        step = 1 << (max(column.type.width - 1, 0) // _VALUES_A_ROW).bit_length()
        is_measured = (ids & (step - 1) == 0) & (True if valid is None else valid)
        values, valid = take_rows(values, np.flatnonzero(is_measured)), None
    flags = _ALL if valid is None else np.ascontiguousarray(valid)
    if column.dtype == "bytes":
        offsets, _ = string_buffers(values.pool)
        count, mean, m2 = _length_moments(offsets, values.codes.ravel(), flags)
    else:
        count, mean, m2 = _moments(values.astype(np.float64, copy=False).ravel(), flags)
    return missing if column.type.shape else len(column) - count, count, mean, m2


@kernel
def _moments(values: Floats, flags: Flags) -> tuple[int, float, float]:
    """Of the finite values, in one pass. Sums about the first of them lose no digits to 1e9 ± 1."""
    count, first, total, squares = 0, 0.0, 0.0, 0.0
    for at in range(len(values)):
        if values[at] - values[at] == 0 and (len(flags) == 0 or flags[at]):
            first = values[at]
            break
    for at in range(len(values)):
        is_counted = (values[at] - values[at] == 0) & (len(flags) == 0 or flags[at])
        gap = values[at] - first if is_counted else 0.0
        count, total, squares = count + is_counted, total + gap, squares + gap * gap
    shift = total / max(count, 1)
    return count, first + shift, squares - shift * total


@kernel
def _length_moments(offsets: Ints, codes: Ints, flags: Flags) -> tuple[int, float, float]:
    """Of the strings that are not empty."""
    count = total = squares = 0
    for at in range(len(codes)):
        length = (offsets[codes[at] + 1] - offsets[codes[at]]) * (len(flags) == 0 or flags[at])
        count, total, squares = count + (length > 0), total + length, squares + length * length
    mean = total / max(count, 1)
    return count, mean, squares - mean * total
