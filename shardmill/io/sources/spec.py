"""The `source` section of a spec."""

import os
from collections.abc import Callable
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from shardmill.errors import SpecError
from shardmill.io import files
from shardmill.schema import ColumnType
from shardmill.spec_section import OneOrMore, Section


def _path_as_text(path: Any) -> Any:
    return os.fspath(path) if isinstance(path, os.PathLike) else path


def _check_type(text: str) -> str:
    try:
        return str(ColumnType.parse(text))
    except SpecError as error:
        raise ValueError(str(error)) from None


PathText = Annotated[str, BeforeValidator(_path_as_text), Field(min_length=1)]
Globs = OneOrMore[PathText]
Files = dict[str, Globs] | Globs  # By split, for inputs that come already split.


class SourceSpec(Section):
    """Where the rows come from."""

    files: Files | None = None
    """A glob or a list of them; for inputs that are already split, one such entry per split."""
    arrays: dict[str, Files] | None = None
    """Aligned files: one entry like `files` per column, paired in sorted order."""
    format: str | None = None
    """Overrides the format that the suffix names."""
    types: dict[str, Annotated[str, AfterValidator(_check_type)]] = Field({}, alias="schema")
    """Types such as int64, float32[28, 28] or bytes[?]. Other columns are inferred."""
    raw: OneOrMore[str] = []
    """TFRecord features that hold packed little-endian numbers of their declared type."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if bool(self.files) == bool(self.arrays):
            raise ValueError("give either `files` or `arrays`")
        if len({frozenset(by_split) for by_split in self.globs.values()}) > 1:
            raise ValueError("every entry of `arrays` must name the same splits")
        for name in self.raw:
            if name not in self.types or self.types[name].startswith("bytes"):
                raise ValueError(f"raw feature {name!r} needs a numeric type under `schema`")
        return self

    @property
    def globs(self) -> dict[str | None, dict[str | None, list[str]]]:
        """The globs by column and by split. Either key is None where the spec has no such level."""
        by_column: dict[Any, Any] = self.arrays or {None: self.files}
        return {
            column: entry if isinstance(entry, dict) else {None: entry}
            for column, entry in by_column.items()
        }

    @property
    def splits(self) -> list[str]:
        """The splits that the inputs come in, if they do."""
        return [name for name in next(iter(self.globs.values())) if name is not None]

    def relative_to(self, folder: str) -> Self:
        def resolve(pattern: str) -> str:
            return files.resolve_glob(pattern, folder)

        return self.model_copy(
            update={"files": _map(resolve, self.files), "arrays": _map(resolve, self.arrays)}
        )


def _map(function: Callable[[str], str], globs: Any) -> Any:
    if isinstance(globs, dict):
        return {key: _map(function, entry) for key, entry in globs.items()}
    return globs and [function(pattern) for pattern in globs]
