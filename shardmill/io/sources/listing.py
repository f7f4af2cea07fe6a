"""From a source's globs to its inputs."""

from shardmill.errors import DataError, SpecError
from shardmill.io import files
from shardmill.io.files import File
from shardmill.io.sources.format import Input
from shardmill.io.sources.spec import SourceSpec


def list_inputs(spec: SourceSpec) -> list[Input]:
    """Sorted by split and path, so the order in which globs are written does not matter."""
    inputs: list[Input] = []
    owners: dict[str, str | None] = {}
    splits: list[str | None] = [*sorted(spec.splits)] or [None]
    for split in splits:
        matches = {column: _match(globs[split], column) for column, globs in spec.globs.items()}
        if len({len(found) for found in matches.values()}) > 1:
            counts = ", ".join(f"{len(found)} for {name!r}" for name, found in matches.items())
            raise DataError(f"aligned arrays need equally many files, but there are {counts}")
        for aligned in zip(*matches.values(), strict=True):
            path = aligned[0].path
            if owners.setdefault(path, split) != split:
                message = f"{path} is in both {owners[path]!r} and {split!r}"
                raise SpecError(message, ("source",))
            inputs.append(Input(len(inputs), aligned, split))
    return inputs


def _match(patterns: list[str], column: str | None) -> list[File]:
    found: dict[str, File] = {}
    for pattern in patterns:
        matches = files.glob(pattern)
        if not matches:
            at = ("source", "files") if column is None else ("source", "arrays", column)
            raise SpecError(f"no file matches {pattern}", at)
        found.update((file.path, file) for file in matches)
    return [found[path] for path in sorted(found)]
