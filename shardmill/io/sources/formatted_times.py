"""`source.time_format` for columns that their format gives as text or integers."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import pyarrow as pa

from shardmill.core.columns import Column
from shardmill.core.errors import SpecError, did_you_mean
from shardmill.core.schema import FLOATS, ColumnType, Schema
from shardmill.io.formats.bad_records import BadRecord, Faults, Reject
from shardmill.io.formats.format import Chunk, sound_rows
from shardmill.io.formats.text.text_files import as_strings
from shardmill.io.formats.text.values import parse_times
from shardmill.spec.source import SourceSpec


def with_times(schema: Schema, spec: SourceSpec) -> Schema:
    """The schema in which each column that has a format holds timestamps."""
    for name in spec.time_format:
        place = ("source", "time_format", name)
        if name not in schema:
            raise SpecError(f"no input has a column {name!r}; {did_you_mean(name, schema)}", place)
        if schema[name].dtype in (*FLOATS, "bool"):
            raise SpecError(f"{name!r} is {schema[name]}, and not text", place)
    return schema | {name: ColumnType("timestamp", schema[name].shape) for name in spec.time_format}


def read_formatted_times(chunk: Chunk, spec: SourceSpec, path: str, reject: Reject) -> Chunk:
    """The chunk with those columns as timestamps, and without the rows that do not fit."""
    columns = dict(chunk.columns)
    faults: Faults = {}
    for name in _still_text(columns, spec.time_format):
        column = columns[name]
        owners = _owners(column)
        present = np.ones(len(owners), bool) if column.valid is None else column.valid[owners]
        strings = _strings(column).take(pa.array(np.arange(len(owners)), mask=~present))
        times, wrong = parse_times(name, strings, spec)
        faults = {int(owners[item]): fault for item, fault in wrong.items()} | faults
        values = times.values.reshape(column.values.shape)
        columns[name] = replace(column, dtype="timestamp", values=values)
    for row in sorted(faults):
        offset = None if chunk.offsets is None else int(chunk.offsets[row])
        reject(BadRecord(path, int(chunk.records[row]), offset, *faults[row]))
    return replace(chunk, columns=columns).take(sound_rows(len(chunk.records), faults))


def _still_text(columns: dict[str, Column], names: Collection[str]) -> list[str]:
    return [name for name in names if name in columns and columns[name].dtype != "timestamp"]


def _owners(column: Column) -> np.ndarray:
    """The row of each value."""
    items = 1 if column.offsets is None else np.diff(column.offsets)
    return np.repeat(np.arange(len(column)), items * column.type.width)


def _strings(column: Column) -> pa.Array:
    if column.dtype != "bytes":
        return pa.array(column.values.reshape(-1)).cast(pa.large_string())
    offsets, data = column.values.buffers()
    return as_strings(data, offsets)[0]
