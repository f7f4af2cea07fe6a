"""Held-out splits that appends have left otherwise than the spec means them.

No single append is at fault: a listed key may yet come, and a bound may rightly move. So the error
comes when such a split is read, unless the reader names its partitions.
"""

from collections import defaultdict
from typing import Any

from shardmill.core.errors import SpecError
from shardmill.core.rows import TRAIN
from shardmill.dataset.manifest import Manifest, Partition


def check_held_out(manifest: Manifest, split: str, way_out: str = "") -> None:
    """Refuse to read all partitions of a split that lacks a listed key, or lies in train's past.

    Args:
        way_out: How a reader that takes no `partitions` gets the rows all the same.
    """
    if split in manifest.absent_keys:
        raise SpecError(
            f"{absent_keys_text(manifest, split)}. If it is misspelt, its rows are in another "
            "split, so correct it and write the dataset again. To read the rows that have come so "
            f"far, {way_out or 'name their `partitions`'}"
        )
    if overtaken := _overtaken(manifest, split):
        parts = manifest.partitions.items()
        newer = [name for name, part in parts if split in part.extents and name not in overtaken]
        advice = f"pass partitions={newer!r}, or " if newer and not way_out else ""
        raise SpecError(
            "the bound under `split.where` has moved, so train has rows that are no older than "
            f"the {split} rows of partition {overtaken[-1]!r}, and a model would seem better than "
            f"it is; {advice}append that partition again with the present bound. To read those "
            f"rows all the same, {way_out or 'name their `partitions`'}"
        )


def absent_keys_text(manifest: Manifest, split: str) -> str:
    keys = manifest.absent_keys[split]
    others = f" and {len(keys) - 1:,} more" if keys[1:] else ""
    return f"`split.groups` lists {keys[0]!r}{others} for {split}, which no row has had"


def _overtaken(manifest: Manifest, split: str) -> list[str]:
    """The partitions whose rows of a split were held out in time, and that train has passed."""
    # By column, the latest train values of the partitions with each `where`.
    latest: dict[str, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for part in manifest.partitions.values():
        for column, (_, last) in part.extents.get(TRAIN, {}).items():
            latest[column][repr(part.where)].append(last)

    def is_overtaken(part: Partition) -> bool:
        own = part.extents.get(TRAIN, {})
        return any(
            where != repr(part.where) and max(lasts) >= first
            for column, (first, _) in part.extents.get(split, {}).items()
            if column not in own or own[column][1] < first
            for where, lasts in latest[column].items()
        )

    parts = manifest.partitions.items()
    return [
        name
        for name, part in parts
        if split != TRAIN and split in part.where and is_overtaken(part)
    ]
