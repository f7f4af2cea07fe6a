"""Whether a run may change a stored dataset, and what the dataset then is.

A *recipe* is a spec without the places of its files.
"""

import json
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from shardmill.core import locations
from shardmill.core.errors import DataError, ShardmillError, SpecError
from shardmill.dataset.manifest import BASE_PARTITION, Manifest, Partition
from shardmill.io.storage import files
from shardmill.io.storage.files import File
from shardmill.spec.data import is_data
from shardmill.spec.variables import NUMBER, STRING

PLACES = ("files", "arrays", "data")  # The keys that say where a table's rows are.
# The keys that say how one day's files are written. Only the resulting columns are compared.
_SPELLING = ("csv", "encoding", "time_format", "ignore", "schema")
_READING = ("format", "raw", "pattern", "window", "steps")  # The other keys of a source.
# The keys that decide whether a run lands and what it adds to the fit, but not what a row means.
_POLICIES = ("refit", "checks", "on_error", "max_bad_share")
_CONSTANT = re.compile(
    rf"{STRING.pattern}|\([-+][\d.]+([eE][-+]?\d+)?\)|(?<![\w.]){NUMBER.pattern}", re.DOTALL
)

_SHOWN = 4


def recipe_of(spec: dict[str, Any]) -> dict[str, Any]:
    return _with_joins(spec, _without_places) | {
        "source": _without(_without_places(spec.get("source", {})), *PLACES),
        "output": _without(spec.get("output", {}), "path"),
    }


def _without_places(table: dict[str, Any]) -> dict[str, Any]:
    """A table without the paths of its files, or its steps'. Whether it has files still counts."""
    table = table | dict.fromkeys(table.keys() & set(PLACES), "...")
    if "steps" in table:
        table["steps"] = [_with_joins(step, _without_places) for step in table["steps"]]
    return table


def _with_joins(
    section: dict[str, Any], change: Callable[[dict[str, Any]], dict[str, Any]]
) -> dict[str, Any]:
    """A spec or a step, with a change to each of its joins."""
    if "join" not in section:
        return section
    return section | {"join": {name: change(join) for name, join in section["join"].items()}}


def binding_steps(steps: list[dict[str, Any]], with_filters: bool = True) -> list[dict[str, Any]]:
    """Steps without the keys that say where their tables' files lie, or how they are written."""

    def binding(join: dict[str, Any]) -> dict[str, Any]:
        join = _without(join, *PLACES, *_SPELLING, *(() if with_filters else ["filter"]))
        inner = binding_steps(join.pop("steps", []), with_filters)
        return join | {"steps": inner} if inner else join

    return [_with_joins(step, binding) for step in steps if with_filters or "filter" not in step]


def binding_part(spec: dict[str, Any]) -> dict[str, Any]:
    """The part of a recipe that every append to its dataset must share."""
    part = _without(recipe_of(spec), *_POLICIES)
    source = part["source"] = _without(part["source"], *_SPELLING)
    part["join"] = {
        name: _binding_join(join, source) for name, join in part.get("join", {}).items()
    }
    for table in (source, *part["join"].values()):
        if steps := binding_steps(table.pop("steps", [])):
            table |= {f"steps[{number}]": step for number, step in enumerate(steps)}
    if isinstance(keys := part.get("deduplicate"), list):
        # An append may add the columns that its split reads, so that duplicates share a split.
        split = part.get("split", {})
        texts = [*split.get("by", ()), *split.get("where", {}).values()]
        read = {*texts, *re.findall(r"[\w.]+", " ".join(texts))}
        part["deduplicate"] = [key for key in keys if key not in read]
    if where := part.get("split", {}).get("where"):
        # A variable stands for a constant, such as the day on which the test period starts.
        forms = {name: _CONSTANT.sub("...", condition) for name, condition in where.items()}
        part["split"] = part["split"] | {"where": forms}
    return part


def _binding_join(join: dict[str, Any], source: dict[str, Any]) -> dict[str, Any]:
    """A self join is like one with `files` that are read as the source is, so it may gain those."""
    if join.keys().isdisjoint(PLACES):
        join = join | {key: source[key] for key in _READING if key in source}
    return _without(join, *PLACES, *_SPELLING)


def differences(old: dict[str, Any], new: dict[str, Any], place: str = "") -> Iterator[str]:
    for key in old | new:
        before, now = old.get(key), new.get(key)
        if isinstance(before, dict) and isinstance(now, dict):
            yield from differences(before, now, f"{place}{key}.")
        elif before != now:
            yield f"{place}{key} was {_show(before)}, and is now {_show(now)}"


def _without(section: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in section.items() if key not in keys}


def _show(value: Any) -> str:
    text = "not set" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 120 else f"{text[:117]}..."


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

    @property
    def extends_fit(self) -> bool:
        """True for an append whose fit becomes the dataset's when it lands."""
        return bool(self.append and self.spec and self.spec.get("refit"))


def admit(
    dataset: str, stored: Manifest | None, intent: Intent, overwrite: bool, new: Partition
) -> bool:
    """True if `new` is to be written, and False if it is there already. A conflict is an error."""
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
    changes = _changes(stored, intent, recipe_of)
    changes += _input_changes(old.inputs, new.inputs) if old else ["it was written with --append"]
    cause = _list(
        changes
        or ["a joined table, the `fitted` dataset, or your code or a file that it uses changed"]
    )
    count = len(stored.partitions)
    whole = f", with all {count} partitions" if count > 1 else ""
    raise SpecError(
        f"{dataset} holds another dataset:{cause}\nPass --overwrite to replace it{whole}"
    )


def check_recipe(dataset: str, stored: Manifest, intent: Intent) -> None:
    if changes := _changes(stored, intent, binding_part):
        raise SpecError(
            f"to append to {dataset}, its rows must be made in the same way, but:{_list(changes)}\n"
            "Undo that, or write a new dataset"
        )


def merge(stored: Manifest | None, intent: Intent, written: Manifest) -> Manifest:
    """The dataset once it holds `written`, which is what one run wrote."""
    fit = written.fitted
    if stored and intent.append and not intent.extends_fit:
        fit = intent.reused_fit
    new_partition = written.partitions[BASE_PARTITION].model_copy(update={"fit": fit})
    partitions = {intent.partition: new_partition}
    if not (stored and intent.append):
        known = {"spec": intent.spec or written.spec, "program": intent.program}
        return written.model_copy(
            update={**known, "columns": intent.columns, "partitions": partitions}
        )
    for name in stored.features | written.features:
        if (old := stored.features.get(name)) != (new := written.features.get(name)):
            before, now = (feature.type if feature else "absent" for feature in (old, new))
            raise DataError(f"feature {name!r} is {before} in the dataset, but {now} in this batch")
    absent = {
        split: [key for key in keys if key in written.absent_keys.get(split, ())]
        for split, keys in stored.absent_keys.items()
    }
    absent = {split: keys for split, keys in absent.items() if keys}
    stored = stored.model_copy(update={"absent_keys": absent})
    if intent.extends_fit:
        # The new fit's history stands in for the tables of the one that it grew from.
        kept = [path for path in stored.fitted_files if not _is_table_of(stored.fitted, path)]
        fitted_files = [*kept, *written.fitted_files]
        stored = stored.model_copy(update={"fitted": fit, "fitted_files": fitted_files})
    return with_partitions(stored, dict(sorted((stored.partitions | partitions).items())))


def with_partitions(stored: Manifest, partitions: dict[str, Partition]) -> Manifest:
    """The dataset with these partitions, its latest fit, and the fits that they name."""
    fits = {stored.fitted, *(partition.fit for partition in partitions.values())}
    fitted_files = [path for path in stored.fitted_files if _fit_holding(path) in fits]
    return stored.model_copy(update={"partitions": partitions, "fitted_files": fitted_files})


def _fit_holding(path: str) -> str:
    return "/".join(path.split("/")[:2])


def _is_table_of(fit: str | None, path: str) -> bool:
    return path.startswith((f"{fit}/statistic-", f"{fit}/history", f"{fit}/rows.json"))


def _check_fit(dataset: str, stored: Manifest | None, intent: Intent) -> None:
    """Refuse an append whose fit is gone, or which extends another fit than the latest."""
    usable = {stored.fitted if stored else None}
    if stored and not intent.extends_fit:
        usable.update(map(_fit_holding, stored.fitted_files))
    if intent.append and intent.reused_fit not in usable:
        raise ShardmillError(
            f"the fit in {dataset} changed while {intent.append!r} was being written; run it again"
        )


def _check_inputs_are_new(stored: Manifest, name: str, inputs: Sequence[File]) -> None:
    wanted = {file for file in inputs if not is_data(file.path)}
    contents = {file.path for file in inputs if is_data(file.path) and file.size}
    for other, partition in stored.partitions.items():
        if other != name and any(file.path in contents for file in partition.inputs):
            raise SpecError(
                f"these rows are already in partition {other!r}, so they would be there twice; "
                f"append them as {other!r} again, or drop {other!r}",
                ("source",),
            )
        if other != name and (shared := wanted.intersection(partition.inputs)):
            raise SpecError(
                f"{min(file.path for file in shared)} is already in partition {other!r}, so its "
                f"rows would be there twice; narrow the files, or drop {other!r}",
                ("source",),
            )


def _lost_files(dataset: str, stored: Manifest, partition: Partition) -> list[str]:
    """The files of a partition, and of the dataset's fit, that are gone or have another size."""
    shards = [shard for split in partition.splits.values() for shard in split.shards]
    sizes = {shard.path: shard.bytes for shard in shards}
    fitted_files = [path for path in stored.fitted_files if _fit_holding(path) == stored.fitted]
    paths = [*partition.paths, *fitted_files]
    # Listing each folder once is much quicker on GCS than asking for each file.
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


def _changes(
    stored: Manifest, intent: Intent, part_of: Callable[[dict[str, Any]], dict[str, Any]]
) -> list[str]:
    """How the run differs from the dataset's first: in a part of its spec, or in what that does."""
    if changes := [*differences(part_of(stored.spec), part_of(intent.spec or {}))]:
        return changes
    if not intent.program:  # The run is not planned yet.
        return []
    changes = [*differences(stored.columns, intent.columns, "input column ")]
    if not changes and stored.program != intent.program:
        return [
            "a `lookup` file or an own function changed, or an order that matters under `split`"
        ]
    return changes


def _input_changes(old: Sequence[File], new: Sequence[File]) -> list[str]:
    if list(old) != list(new) and any(is_data(file.path) for file in (*old, *new)):
        return ["the source has other rows, or has them in another order"]
    before, now = ({file.path: file for file in side} for side in (old, new))
    changes = [
        f"{path} {'is new' if path not in before else 'changed' if path in now else 'is left out'}"
        for path in sorted(before | now)
        if before.get(path) != now.get(path)
    ]
    if not changes and list(old) != list(new):
        return ["the inputs have other splits or columns"]
    return changes


def _list(changes: list[str]) -> str:
    lines = changes[:_SHOWN]
    if len(changes) > _SHOWN:
        lines.append(f"and {len(changes) - _SHOWN:,} more")
    return "".join(f"\n  {line}" for line in lines)
