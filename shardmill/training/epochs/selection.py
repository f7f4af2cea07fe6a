"""The shards and columns of a dataset that a reader was asked for."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardmill.core import locations
from shardmill.core.errors import DataError, SpecError
from shardmill.dataset.held_out import check_held_out
from shardmill.dataset.manifest import Manifest, Partition, Shard, SplitFiles
from shardmill.io.formats.tfrecord.features import Feature, RecordLayout
from shardmill.io.storage import files
from shardmill.training.arguments import require_columns
from shardmill.training.epochs.roles import Roles

Partitions = str | Iterable[str] | None


@dataclass(frozen=True)
class Selection:
    """One split of some partitions."""

    folder: str
    split: str
    manifest: Manifest
    partitions: list[Partition]
    parts: list[SplitFiles]

    @classmethod
    def open(cls, path: str | os.PathLike[str], split: str, partitions: Partitions) -> "Selection":
        folder = locations.resolve(os.fspath(path), ".")
        manifest = Manifest.read(folder)
        if partitions is None:
            check_held_out(manifest, split)
        chosen = manifest.partitions if partitions is None else partitions
        names = [chosen] if isinstance(chosen, str) else list(chosen)
        parts = manifest.select(split, names)
        return cls(folder, split, manifest, [manifest.partitions[name] for name in names], parts)

    @property
    def shards(self) -> list[Shard]:
        """The shards in stored order, with whole paths."""
        return [
            shard.model_copy(update={"path": locations.join(self.folder, shard.path)})
            for part in self.parts
            for shard in part.shards
        ]

    @property
    def layouts(self) -> list[RecordLayout | None]:
        """The layout of each shard."""
        return [part.layout for part in self.parts for _ in part.shards]

    @property
    def layout(self) -> RecordLayout | None:
        """The one layout of all shards, if they share one."""
        first, *others = [part.layout for part in self.parts if part.shards] or [None]
        return first if all(other == first for other in others) else None

    def check_files(self) -> list[files.File]:
        """The shards' files, each of which has the size that the manifest says."""
        with ThreadPoolExecutor(1 if locations.is_local(self.folder) else 32) as pool:
            return list(pool.map(check_file, self.shards))

    def features(
        self, roles: Roles, fill: Mapping[str, Any], *, has_condition: bool
    ) -> dict[str, Feature]:
        """The columns that a model's batches need. A condition sees all that can be read."""
        known = self.manifest.features
        require_columns(fill, known)
        missing = sum((Counter(part.missing) for part in self.parts), Counter[str]())
        unfilled = {name for name in missing if name not in fill and not known[name].type.is_list}
        names = roles.used(known)
        if refused := [name for name in names if name in unfilled]:
            counts = ", ".join(f"{name!r} in {missing[name]:,} rows" for name in refused)
            raise DataError(
                f"split {self.split!r} of {self.folder} has missing values: {counts}; "
                f"pass fill={{{refused[0]!r}: ...}}, or choose other columns"
            )
        if has_condition:
            names = [name for name in known if name not in unfilled]
        return {name: known[name] for name in names}


def fill_rows(features: dict[str, Feature], fill: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """For each of the features that has a fill, one row that holds it."""
    return {name: _fill_row(name, features[name], fill[name]) for name in features if name in fill}


def _fill_row(name: str, feature: Feature, fill: Any) -> np.ndarray:
    refusal = SpecError(f"the fill {fill!r} does not fit column {name!r}, which is {feature.type}")
    if feature.type.is_list:
        raise SpecError(f"column {name!r} takes no fill: a missing list is an empty list")
    try:
        given = np.broadcast_to(fill, feature.type.item_shape)
        with np.errstate(invalid="ignore"):
            row = given.astype(feature.type.numpy)
    except (ValueError, TypeError):
        raise refusal from None
    is_text = given.dtype.kind in "SU"
    if fill is None or is_text != (feature.dtype == "bytes"):
        raise refusal
    if row.dtype.kind in "biu" and not np.array_equal(row, given):
        raise refusal
    return np.strings.encode(given).astype(object) if given.dtype.kind == "U" else row


@contextmanager
def reporting_loss(shard: Shard) -> Iterator[None]:
    """Explain why a shard that the manifest named is not there."""
    try:
        yield
    except FileNotFoundError:
        raise DataError(
            f"{shard.path} was in the manifest, but the file is gone; if a run has overwritten the "
            "dataset or replaced that partition, open the dataset again to read its new rows"
        ) from None


def check_file(shard: Shard) -> files.File:
    """The shard's file, if it has the size that the manifest says."""
    with reporting_loss(shard):
        file = files.system(shard.path).stat(shard.path)
    if (size := file.size) != shard.bytes:
        raise DataError(
            f"{shard.path} is damaged: it has {size:,} bytes, and the manifest says {shard.bytes:,}"
        )
    return file
