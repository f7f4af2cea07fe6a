"""The `source` section of a spec."""

import codecs
import os
import re
from collections.abc import Callable
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, PrivateAttr, model_validator

from shardmill.core import locations
from shardmill.core.errors import SpecError
from shardmill.core.schema import ColumnType, Schema, is_within
from shardmill.core.times import layout_of
from shardmill.spec.csv import CsvSpec
from shardmill.spec.data import Data, DataBySplit
from shardmill.spec.section import OneOrMore, Section

_FILE_KEYS = ("files", "arrays", "format", "raw", "pattern", "encoding", "csv")


def _path_as_text(path: Any) -> Any:
    return os.fspath(path) if isinstance(path, os.PathLike) else path


def _check_type(text: str) -> str:
    try:
        kind = ColumnType.parse(text)
    except SpecError as error:
        raise ValueError(str(error)) from None
    if not kind.width:
        raise ValueError(f"{kind} holds no values")
    return str(kind)


def _check_encoding(name: str) -> str | None:
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError(f"unknown encoding {name!r}; try cp1252, latin-1 or utf-16") from None
    return None if codecs.lookup(name).name in ("utf-8", "utf-8-sig") else name


def _check_time_format(text: str) -> str:
    layout_of(text)
    return text


def _check_pattern(text: str) -> str:
    return NamePattern(text).text


PathText = Annotated[str, BeforeValidator(_path_as_text), Field(min_length=1)]


Globs = OneOrMore[PathText]


Files = dict[str, Globs] | Globs  # By split, for inputs that come already split.


class WindowSpec(Section):
    """Turns each run of `size` consecutive rows of one file into one row."""

    size: Annotated[int, Field(ge=1)]
    """The rows in a window."""
    stride: Annotated[int, Field(ge=1)] | None = None
    """The rows from one window's start to the next. By default `size`, so none overlap."""


class SourceSpec(Section):
    """Where the rows come from."""

    files: Files | None = None
    """A glob, a folder or a list of them; for inputs that are already split, one per split."""
    arrays: dict[str, Files] | None = None
    """Aligned files: one entry like `files` per column, paired in sorted order."""
    data: DataBySplit = None
    """In Python: a pandas or Polars frame or an Arrow stream, or one for each split."""
    format: str | None = None
    """Overrides the format that the suffix names."""
    types: dict[str, Annotated[str, AfterValidator(_check_type)]] = Field({}, alias="schema")
    """Types such as int64, float32[28, 28] or bytes[?]. Other columns are inferred."""
    ignore: OneOrMore[str] = Field(default=[])
    """Columns to leave out, as if the files lacked them, with all that is nested in them."""
    time_format: dict[str, Annotated[str, AfterValidator(_check_time_format)]] = {}
    """How a column of text writes its times, in strptime's codes, such as %d.%m.%Y %H:%M."""
    raw: OneOrMore[str] = Field(default=[])
    """TFRecord features that hold packed little-endian numbers of their declared type."""
    pattern: Annotated[str, AfterValidator(_check_pattern)] | None = None
    """Makes columns from the end of each file's path, as in `{subject}_{trial}.npy`."""
    window: WindowSpec | None = None
    """Cuts long recordings into windows."""
    encoding: Annotated[str, AfterValidator(_check_encoding)] | None = None
    """The encoding of CSV, JSON Lines and text files, if it is not UTF-8."""
    csv: CsvSpec = Field(default_factory=CsvSpec)
    """Options for CSV and TSV files."""

    _expected: frozenset[str] = PrivateAttr(frozenset())
    _output: str | None = PrivateAttr(None)
    _mentioned: frozenset[str] = PrivateAttr(frozenset())
    _quarantines: bool = PrivateAttr(False)

    @model_validator(mode="after")
    def _check(self) -> Self:
        return self._check_files()

    def _check_files(self) -> Self:
        given = self.model_dump(include=set(_FILE_KEYS), exclude_defaults=True) if self.data else {}
        if given:
            raise ValueError(f"`{min(given)}` is for files, so leave it out beside `data`")
        if not self.data and bool(self.files) == bool(self.arrays):
            raise ValueError("give either `files` or `arrays`, or in Python `data`")
        if len({frozenset(by_split) for by_split in self.globs.values()}) > 1:
            raise ValueError("every entry of `arrays` must name the same splits")
        for name in self.time_format.keys() & self.types.keys():
            if not self.types[name].startswith("timestamp"):
                raise ValueError(f"{name!r} has a `time_format`, so its type is timestamp")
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
        globs = next(iter(self.globs.values()))
        return [name for name in self.data_by_split or globs if name is not None]

    @property
    def data_by_split(self) -> dict[Any, Data]:
        """The table's `data`, under None if it does not come in splits. Empty for files."""
        return {None: self.data} if isinstance(self.data, Data) else dict(self.data or {})

    def as_declared(self, columns: Schema) -> dict[str, str]:
        """The types as `schema` would declare them, which is before any windows are cut."""
        skipped = 1 if self.window else 0
        return {
            name: str(ColumnType(kind.dtype, kind.shape[skipped:]))
            for name, kind in columns.items()
        }

    def expecting(self, types: dict[str, str]) -> Self:
        """The spec with the types that an earlier run found, wherever the user declared none."""
        spec = self.model_copy(update={"types": types | self.types})
        spec._expected = self._expected | (types.keys() - self.types.keys())
        return spec

    @property
    def output(self) -> str | None:
        """The folder of the dataset that the job writes, if it is known."""
        return self._output

    @property
    def quarantines(self) -> bool:
        """Whether the job goes on without its bad records."""
        return self._quarantines

    def writing_to(
        self, output: str, *, mentioned: frozenset[str] = frozenset(), quarantines: bool = False
    ) -> Self:
        """The spec for a job that writes this dataset, whose files are never among its inputs."""
        spec = self.model_copy()
        spec._output, spec._mentioned, spec._quarantines = output, mentioned, quarantines
        return spec

    def mentions(self, name: str) -> bool:
        """Whether the job, or an earlier fit, has this name for a column of some table."""
        return any(
            name in names for names in (self._mentioned, self.types, self.time_format, self.ignore)
        )

    def ignores(self, name: str) -> bool:
        """Whether `ignore` names this column, or one that it is nested in."""
        return any(is_within(name, outer) for outer in self.ignore)

    @property
    def expects_types(self) -> bool:
        """Whether an earlier run has settled how the columns are read."""
        return bool(self._expected)

    def declares(self, name: str) -> bool:
        """Whether the user gave a column's type. Only that may turn the id 007 into a number."""
        return name in self.types and name not in self._expected

    def relative_to(self, folder: str) -> Self:
        def resolve(pattern: str) -> str:
            return locations.resolve_glob(pattern, folder)

        return self.model_copy(
            update={"files": _map(resolve, self.files), "arrays": _map(resolve, self.arrays)}
        )


def _map(function: Callable[[str], str], globs: Any) -> Any:
    if isinstance(globs, dict):
        return {key: _map(function, entry) for key, entry in globs.items()}
    return globs and [function(pattern) for pattern in globs]


class NamePattern:
    """A pattern for the end of a path.

    `{name}` takes the shortest text that fits, and `*` skips any. Neither crosses a slash.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        parts = re.split(r"\{(\w+)\}", text)
        literals, self.names = parts[::2], parts[1::2]
        if not self.names or any(set("{}") & set(literal) for literal in literals):
            raise ValueError("name each column in braces, as in {subject}_{trial}.npy")
        if len(set(self.names)) < len(self.names) or "" in literals[1:-1]:
            raise ValueError("each {name} must appear once, with some text before the next")
        escaped = ["[^/]*".join(map(re.escape, literal.split("*"))) for literal in literals]
        self.regex = re.compile(f"(?:^|/){'([^/]+?)'.join(escaped)}\\Z")
