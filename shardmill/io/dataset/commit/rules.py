"""Whether a run may change a stored dataset, and what the dataset then is."""

import json
import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from shardmill.core import locations
from shardmill.core.errors import DataError, ShardmillError, SpecError
from shardmill.io.dataset.manifest import BASE_PARTITION, Manifest, Partition
from shardmill.io.storage import files
from shardmill.io.storage.files import File

_SHOWN = 4


@dataclass(frozen=True)
class Intent:
    """What a launcher knows of its run before it starts. Every worker gets a copy."""

    append: str | None = None
    spec: dict[str, Any] | None = None  # As the user gave it.
    columns: dict[str, str] = field(default_factory=dict)
    program: str = ""
    reused_fit: str | None = None  # The dataset's own fit, for an append.

    @property
    def partition(self) -> str:
        return self.append or BASE_PARTITION


def recipe_of(spec: dict[str, Any]) -> dict[str, Any]:
    """A spec without the places where its inputs and its output lie."""
    places = {"source": ("files", "arrays"), "output": ("path",)}
    if "join" in spec:  # That a join has files of its own still counts.
        joins = spec["join"].items()
        hidden = {
            name: dict.fromkeys(join.keys() & places["source"], "...") for name, join in joins
        }
        spec = spec | {"join": {name: join | hidden[name] for name, join in joins}}
    return spec | {
        section: {key: value for key, value in spec.get(section, {}).items() if key not in keys}
        for section, keys in places.items()
    }


def admit(
    dataset: str, stored: Manifest | None, intent: Intent, overwrite: bool, new: Partition
) -> bool:
    """True if `new` is to be written, and False if it is there already. Or else it is refused."""
    if stored is None or (overwrite and not intent.append):
        _check_fit(dataset, stored, intent)
        return True
    old, lost = stored.partitions.get(intent.partition), []
    if old and new.fingerprint and old.fingerprint == new.fingerprint and not overwrite:
        if not (lost := _lost_files(dataset, stored, old)):
            return False
        if len(stored.partitions) == 1 and not intent.append:
            return True
    if intent.append:
        _check_fit(dataset, stored, intent)
        check_recipe(dataset, stored, intent)
        _check_inputs_are_new(stored, intent.append, new.inputs)
        return True
    if lost:
        raise DataError(
            f"{locations.join(dataset, lost[0])} is missing or damaged; pass --append "
            f"{BASE_PARTITION} to write it again, or --overwrite to replace all partitions"
        )
    if not new.fingerprint:
        raise SpecError(f"{dataset} holds a dataset; pass overwrite=True to replace it")
    changes = _recipe_changes(stored, intent)
    changes += _input_changes(old.inputs, new.inputs) if old else ["it was written with --append"]
    cause = _list(
        changes
        or ["a joined table, the `fitted` dataset, the `preprocessing_fn` or shardmill changed"]
    )
    whole = f", with all {len(stored.partitions)} partitions" * (len(stored.partitions) > 1)
    raise SpecError(
        f"{dataset} holds another dataset:{cause}\nPass --overwrite to replace it{whole}"
    )


def check_recipe(dataset: str, stored: Manifest, intent: Intent) -> None:
    if changes := _recipe_changes(stored, intent):
        raise SpecError(
            f"to append to {dataset}, only the source files may differ, but:{_list(changes)}\n"
            "Undo that, or write a new dataset"
        )


def merge(stored: Manifest | None, intent: Intent, written: Manifest) -> Manifest:
    """The dataset once it holds `written`, which is what one run wrote."""
    partitions = {intent.partition: written.partitions[BASE_PARTITION]}
    if not (stored and intent.append):
        known = {"spec": intent.spec or written.spec, "program": intent.program}
        return written.model_copy(
            update={**known, "columns": intent.columns, "partitions": partitions}
        )
    for name in stored.features | written.features:
        if (old := stored.features.get(name)) != (new := written.features.get(name)):
            before, now = (one.type if one else "absent" for one in (old, new))
            raise DataError(f"feature {name!r} is {before} in the dataset, but {now} in this batch")
    partitions = dict(sorted((stored.partitions | partitions).items()))
    return stored.model_copy(update={"partitions": partitions})


def _check_fit(dataset: str, stored: Manifest | None, intent: Intent) -> None:
    if intent.append and intent.reused_fit != (stored.fitted if stored else None):
        raise ShardmillError(
            f"the fit in {dataset} changed while {intent.append!r} was being written; run it again"
        )


def _check_inputs_are_new(stored: Manifest, name: str, inputs: Sequence[File]) -> None:
    wanted = set(inputs)
    for other, partition in stored.partitions.items():
        if other != name and (shared := wanted.intersection(partition.inputs)):
            raise SpecError(
                f"{min(file.path for file in shared)} is already in partition {other!r}, so its "
                f"rows would be there twice; narrow the files, or drop {other!r}",
                ("source",),
            )


def _lost_files(dataset: str, stored: Manifest, partition: Partition) -> list[str]:
    """One listing a folder, so that it is quick on GCS too."""
    sizes = {shard.path: shard.bytes for one in partition.splits.values() for shard in one.shards}
    paths = [*partition.paths, *stored.fitted_files]
    found = {
        file.path: file.size
        for folder in set(map(posixpath.dirname, paths))
        for file in files.glob(locations.resolve_glob("*", locations.join(dataset, folder)))
    }
    return [
        path
        for path in paths
        if (size := found.get(locations.join(dataset, path))) is None
        or size != sizes.get(path, size)
    ]


def _recipe_changes(stored: Manifest, intent: Intent) -> list[str]:
    if changes := [*_differences(recipe_of(stored.spec), recipe_of(intent.spec or {}))]:
        return changes
    if not intent.program:  # It is not planned yet.
        return []
    changes = [*_differences(stored.columns, intent.columns, "input column ")]
    if not changes and stored.program != intent.program:
        return [
            "a `lookup` file or an own function changed, or an order that matters under `split`"
        ]
    return changes


def _differences(old: dict[str, Any], new: dict[str, Any], place: str = "") -> Iterator[str]:
    for key in old | new:
        before, now = old.get(key), new.get(key)
        if isinstance(before, dict) and isinstance(now, dict):
            yield from _differences(before, now, f"{place}{key}.")
        elif before != now:
            yield f"{place}{key} was {_show(before)}, and is now {_show(now)}"


def _input_changes(old: Sequence[File], new: Sequence[File]) -> list[str]:
    before, now = ({file.path: file for file in side} for side in (old, new))
    changes = [
        f"{path} {'is new' if path not in before else 'changed' if path in now else 'is left out'}"
        for path in sorted(before | now)
        if before.get(path) != now.get(path)
    ]
    return changes or ["the inputs have other splits or columns"] * (list(old) != list(new))


def _show(value: Any) -> str:
    text = "not set" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 120 else f"{text[:117]}..."


def _list(changes: list[str]) -> str:
    more = [f"and {len(changes) - _SHOWN:,} more"] * (len(changes) > _SHOWN)
    return "".join(f"\n  {line}" for line in [*changes[:_SHOWN], *more])
