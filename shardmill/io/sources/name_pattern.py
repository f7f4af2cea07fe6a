"""Columns from the end of a file's path, by a pattern such as `{subject}_{trial}.npy`."""

import re

import numpy as np
import pyarrow as pa

from shardmill.columns import Column, Texts
from shardmill.errors import SpecError
from shardmill.schema import ColumnType, Schema

_PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_AT = ("source", "pattern")


class NamePattern:
    """`{name}` takes the shortest text that fits, and `*` skips any. Neither crosses a slash."""

    def __init__(self, text: str) -> None:
        self.text = text
        parts = re.split(r"\{(\w+)\}", text)
        literals, self.names = parts[::2], parts[1::2]
        if not self.names or any(set("{}") & set(literal) for literal in literals):
            raise ValueError("name each column in braces, as in {subject}_{trial}.npy")
        if len(set(self.names)) < len(self.names) or "" in literals[1:-1]:
            raise ValueError("each {name} must appear once, with some text before the next")
        escaped = ["[^/]*".join(map(re.escape, literal.split("*"))) for literal in literals]
        self._regex = re.compile(f"(?:^|/){'([^/]+?)'.join(escaped)}\\Z")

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
            if not (match := self._regex.search(path)):
                raise SpecError(f"the path {path} does not end with {self.text}", _AT)
            rows.append(match.groups())
        return dict(zip(self.names, zip(*rows, strict=True), strict=True))


def text_column(texts: list[str] | tuple[str, ...]) -> Column:
    """Parts of paths, which need not be valid Unicode."""
    return Column("bytes", Texts.from_list([t.encode(errors="surrogateescape") for t in texts]))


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
