"""Columns from the end of a file's path, by a pattern such as `{subject}_{trial}.npy`."""

import re

import numpy as np
import pyarrow as pa

from shardmill.core.columns import Column
from shardmill.core.errors import SpecError
from shardmill.core.schema import ColumnType, Schema
from shardmill.io.formats.shaping import text_column
from shardmill.spec.name_pattern import NamePattern

_PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_AT = ("source", "pattern")


class NameColumns:
    """The columns that a `source.pattern` takes from paths."""

    def __init__(self, pattern: str) -> None:
        self._pattern = NamePattern(pattern)

    def schema(self, paths: list[str], declared: Schema) -> Schema:
        """A column is text unless all its values are plain integers: 007 is not 7."""
        schema = {}
        for name, texts in self._fields(paths).items():
            distinct = sorted(set(texts))
            is_integer = all(map(_PLAIN_INTEGER.fullmatch, distinct))
            kind = schema[name] = declared.get(name, ColumnType("int64" if is_integer else "bytes"))
            seen: dict[object, str] = {}
            values = _parse(name, distinct, kind).to_arrow().to_pylist()
            for text, value in zip(distinct, values, strict=True):
                if seen.setdefault(value, text) != text:
                    message = f"as {kind}, the {name} {seen[value]!r} would equal {text!r}"
                    raise SpecError(message, ("source", "schema", name))
        return schema

    def columns(self, paths: list[str], schema: Schema) -> dict[str, Column]:
        """A row for each path."""
        fields = self._fields(paths).items()
        return {name: _parse(name, texts, schema[name]) for name, texts in fields}

    def _fields(self, paths: list[str]) -> dict[str, tuple[str, ...]]:
        rows = []
        for path in paths:
            if not (match := self._pattern.regex.search(path)):
                raise SpecError(f"the path {path} does not end with {self._pattern.text}", _AT)
            rows.append(match.groups())
        return dict(zip(self._pattern.names, zip(*rows, strict=True), strict=True))


def _parse(name: str, texts: list[str] | tuple[str, ...], kind: ColumnType) -> Column:
    try:
        if kind.shape:
            raise ValueError("it is one value")
        if kind.dtype == "bytes":
            return text_column(texts)
        target = pa.timestamp("ns") if kind.dtype == "timestamp" else kind.arrow
        return Column.from_arrow(pa.array(np.array(texts)).cast(target))
    except ValueError as error:
        message = f"{name!r} comes from file names, and is not {kind}: {error}"
        raise SpecError(message, ("source", "schema", name)) from None
