"""Extents: the least and greatest value, in each split, of a column that `split.where` reads."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow.compute as pc

from shardmill.core.columns import Column
from shardmill.core.rows import Rows

Extents = dict[tuple[str, str], tuple[Any, Any]]  # By split and column. A time is in nanoseconds.


def extents_of(rows: Rows, names: Iterable[str]) -> Extents:
    extents: Extents = {}
    for name in names:
        if (column := _as_scalars(rows.columns[name])) is None:
            continue
        for split in rows.split_names:
            values = column.take(np.flatnonzero(rows.in_split(split))).to_arrow()
            low, high = pc.min_max(values).as_py().values()
            if isinstance(low, bytes):
                extents[split, name] = low.decode(errors="replace"), high.decode(errors="replace")
            elif low is not None and math.isfinite(low) and math.isfinite(high):
                extents[split, name] = low, high
    return extents


def add_extents(total: Extents, more: Extents) -> None:
    for key, (low, high) in more.items():
        lowest, highest = total.get(key, (low, high))
        total[key] = min(low, lowest), max(high, highest)


def _as_scalars(column: Column) -> Column | None:
    """The column as text or plain numbers, with a window's last value. None if it has no order."""
    if column.dtype in ("bool", "float16") or column.offsets is not None:
        return None
    if column.dtype != "bytes" and len(column.item_shape) == 1 and column.type.width:
        column = replace(column, values=column.values[:, -1].copy())
    if column.item_shape:
        return None
    return replace(column, dtype="int64") if column.dtype == "timestamp" else column
