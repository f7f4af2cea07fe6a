"""From a source's globs to its format and its inputs."""

import posixpath
from dataclasses import replace
from itertools import groupby

from shardmill.core import locations
from shardmill.core.errors import DataError, SpecError
from shardmill.io.formats.format import Format, Input
from shardmill.io.sources import registry
from shardmill.io.storage import files
from shardmill.spec.source import SourceSpec

_FILES_PER_INPUT = 256  # Where a file is one row, so that batches are not single rows.
_MARKERS = ("_SUCCESS", "_metadata", "_common_metadata")  # Left by Spark and Hadoop.


def list_inputs(spec: SourceSpec) -> tuple[Format, list[Input]]:
    """Sorted by split and path, so the order in which globs are written does not matter."""
    inputs: list[Input] = []
    owners: dict[str, str | None] = {}
    splits: list[str | None] = [*sorted(spec.splits)] or [None]
    for split in splits:
        matches = {
            column: _match(globs[split], column, spec) for column, globs in spec.globs.items()
        }
        if len({len(found) for found in matches.values()}) > 1:
            counts = ", ".join(f"{len(found)} for {name!r}" for name, found in matches.items())
            raise DataError(f"aligned arrays need equally many files, but there are {counts}")
        for aligned in zip(*matches.values(), strict=True):
            first = aligned[0]
            if owners.setdefault(first.path, split) != split:
                message = f"{first.path} is in both {owners[first.path]!r} and {split!r}"
                raise SpecError(message, ("source",))
            together = tuple(one.files[0] for one in aligned)
            inputs.append(replace(first, files=together, split=split or first.split))
    if len({source.split is None for source in inputs}) > 1:
        inputs = [replace(source, split=None) for source in inputs]
    everything = [file for source in inputs for file in source.files]
    filled = [file for file in everything if file.size] or everything
    reader = registry.choose_format(spec, [file.path for file in filled])
    if reader.row_is_file:
        inputs = _bundle(inputs)
    return reader, [replace(source, ordinal=ordinal) for ordinal, source in enumerate(inputs)]


def _match(patterns: list[str], column: str | None, spec: SourceSpec) -> list[Input]:
    found: dict[str, Input] = {}
    for pattern in patterns:
        matches = _match_one(pattern, spec.format)
        if not matches:
            at = ("source", "files") if column is None else ("source", "arrays", column)
            kind = f"{spec.format} folder" if spec.format in registry.CATALOGS else "file"
            raise SpecError(f"no {kind} matches {pattern}", at)
        found.update((source.path, source) for source in matches)
    return [found[path] for path in sorted(found)]


def _match_one(pattern: str, format_name: str | None) -> list[Input]:
    """A pattern that matches only folders stands for all that they hold."""
    matches = files.glob(pattern)
    if is_folder := not matches:
        matches = files.glob(locations.join(pattern, "**", "*"))
    for name, (module, marker) in registry.CATALOGS.items():
        marked = [file.path for file in matches if posixpath.basename(file.path) == marker]
        # A folder of raw files may also hold an earlier run's output, which must not stand for it.
        homes = tuple(path.removesuffix(marker) for path in marked)
        is_catalog = (is_folder or len(matches) == 1) and all(
            f.path.startswith(homes) for f in matches
        )
        if format_name == name or (format_name is None and marked and is_catalog):
            return registry.load(module).list_shards(marked) if marked else []
    matches = [file for file in matches if posixpath.basename(file.path) not in _MARKERS]
    images = [file for file in matches if registry.format_name(file.path) == "images"]
    if format_name in (None, "images") and 2 * len(images) > len(matches):
        matches = images  # Such folders also hold a licence, or thumbnail caches.
    return [Input(0, (file,)) for file in matches]


def _bundle(inputs: list[Input]) -> list[Input]:
    bundles = []
    for (split, _), group in groupby(inputs, lambda one: (one.split, posixpath.dirname(one.path))):
        members = tuple(source.files[0] for source in group)
        for start in range(0, len(members), _FILES_PER_INPUT):
            bundles.append(Input(0, members[start : start + _FILES_PER_INPUT], split))
    return bundles
