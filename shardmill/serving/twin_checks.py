"""Runs each twin beside its own function on real rows, before any TensorFlow form serves it.

A fit stores no raw rows, which may be private. They come from the caller or the dataset's files.
"""

import logging
import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from shardmill.core import locations
from shardmill.core.columns import Column, Texts, to_batch
from shardmill.core.errors import ShardmillError, SpecError
from shardmill.core.rows import RowError
from shardmill.core.schema import FLOATS, Schema
from shardmill.io.formats.bad_records import ignore
from shardmill.io.sources.inference import spread
from shardmill.io.sources.source import Source
from shardmill.serving.arrays import read_batch
from shardmill.serving.served import Served
from shardmill.serving.tensor_backend import new_tensor
from shardmill.serving.twins import TwinBackend
from shardmill.spec.source import SourceSpec
from shardmill.transforms.expressions.alignment import all_of, is_present
from shardmill.transforms.expressions.numpy_backend import NumpyBackend
from shardmill.transforms.own.call import OWN, Call, call_python
from shardmill.transforms.own.function import OwnFunction

_log = logging.getLogger(__name__)
_FILES, _ROWS_A_FILE, _PIECE_BYTES = 4, 250, 4 << 20
_TOLERANCE = 1e-4  # By what share of the results' deviation a float may differ.
_GIVE_ROWS = (
    "give some real rows as load_transform(..., sample=rows), or with `export --sample FILE`"
)


def check_twins(served: Served, targets: Iterable[int], sample: Any) -> None:
    """Refuse a twin that gives other results than its function. `sample` may be None."""
    graph = served.fitted.program.graph
    for position in (at for at in graph.reach(targets) if graph[at].op == OWN):
        call = Call(**graph[position].options)
        function = call.find(graph.functions)
        call.twin(function)
        needed = served.inputs([position])
        try:
            rows = sample
            if isinstance(sample, str | os.PathLike):
                rows = _first_rows(
                    {"files": locations.resolve_glob(os.fspath(sample), os.getcwd())}, needed
                )
            elif sample is None:
                rows = _first_rows(served.source, needed)
            columns, count = read_batch(rows, needed, served.missing_if_nan, served.item_fills)
            *arguments, expected = _evaluate(served, position, columns, count)
        except (ShardmillError, OSError) as error:
            message = f"the twin of {call.name} cannot be compared with the function: {error}"
            if sample is not None:
                raise SpecError(message) from None
            # A copy of a fit must serve where the raw files cannot be seen.
            _log.warning("Warning: %s; %s", message, _GIVE_ROWS)
            continue
        with tf.init_scope():
            _compare(call, function, arguments, expected)


def _first_rows(stored: dict[str, Any] | None, needed: Schema) -> pa.Table:
    """Rows from the start of a few of the files that a spec's `source` names."""
    if not stored or "data" in stored:
        raise SpecError("this fit names no files to take rows from")
    options = {key: stored[key] for key in stored.keys() & SourceSpec.model_fields.keys()}
    spec = SourceSpec.model_validate(options)
    source, inputs = Source.open(spec)
    if made := needed.keys() - source.schema.keys():
        raise SpecError(f"{min(made)} is no column of the files")
    source, inputs = Source.open(spec.expecting(spec.as_declared(needed)))
    batches = []
    for listed in spread(inputs, _FILES):
        pieces = source.cut(listed, _PIECE_BYTES)
        chunks = (chunk for piece in pieces for chunk in source.read(piece, needed, reject=ignore))
        if chunk := next(chunks, None):
            count = len(chunk.records)
            rows = np.arange(0, count, max(count // _ROWS_A_FILE, 1))
            batches.append(to_batch({name: chunk.columns[name].take(rows) for name in needed}))
    if not batches:
        raise SpecError("the files have no rows")
    return pa.Table.from_batches(batches)


def _evaluate(served: Served, call: int, columns: dict[str, Column], count: int) -> list[Column]:
    """A call's arguments and result, in the rows that a twin would get and that do not fail."""
    targets = [*served.fitted.program.graph[call].inputs, call]
    kept = np.arange(count)
    while len(kept):
        rows = {name: column.take(kept) for name, column in columns.items()}
        try:
            results = served.compute(NumpyBackend(len(kept)), targets, rows)
        except RowError as error:
            kept = np.delete(kept, error.rows)
            continue
        present = all_of(*(column.valid for column in results[:-1] if column.offsets is None))
        if present is None:
            return results
        if present.any():
            return [column.take(np.flatnonzero(present)) for column in results]
        break
    raise SpecError("no row at hand gives the function a result")


def _compare(call: Call, function: OwnFunction, arguments: list[Column], expected: Column) -> None:
    # Two batches show a twin, or a function, whose result depends on the other rows.
    halves = np.array_split(np.arange(len(expected)), min(len(expected), 2))
    found = Column.concatenate(
        [_call_twin(call, function, [column.take(half) for column in arguments]) for half in halves]
    )
    if not len(wrong := _differing_rows(found, expected)):
        return
    again = call_python(call, function, [column.to_arrow() for column in arguments])
    if len(_differing_rows(again, expected)):
        return  # The function is random, so no twin could agree with it.
    given, twins, own = (
        ", ".join(repr(column.to_arrow()[int(wrong[0])].as_py())[:100] for column in columns)
        for columns in (arguments, [found], [expected])
    )
    raise SpecError(
        f"the twin of {call.name} in {function.file} differs from the function in {len(wrong)} of "
        f"{len(expected)} rows, so serving would not match training: for {given} it gives {twins}, "
        f"and the function {own}. Correct the twin, which leaves the dataset as it is"
    )


def _call_twin(call: Call, function: OwnFunction, arguments: list[Column]) -> Column:
    xp = TwinBackend(tf.constant(len(arguments[0]), tf.int64))
    tensors = [
        Column(part.dtype, new_tensor(part.values), None, _optional(tf.constant, part.offsets))
        for part in arguments
    ]
    result = xp.call_twin(call, function, tensors)
    values = result.values.numpy()
    if result.dtype == "bytes":
        values = Texts.from_list(values.ravel().tolist()).reshape(values.shape)
    valid, offsets = (_optional(np.asarray, part) for part in (result.valid, result.offsets))
    return Column(result.dtype, values, valid, offsets)


def _optional(convert: Any, array: Any) -> Any:
    return None if array is None else convert(array)


def _differing_rows(found: Column, expected: Column) -> np.ndarray:
    """The rows that differ by more than rounding. A missing list is an empty one."""
    tolerance = 0.0
    if expected.dtype in FLOATS and (finite := expected.values[np.isfinite(expected.values)]).size:
        tolerance = _TOLERANCE * (finite.std(dtype=np.float64) or abs(float(finite[0])))
    differs = []
    for a, b in zip(_rows_of(found), _rows_of(expected), strict=True):
        if a is None or b is None or a.shape != b.shape:
            differs.append(a is not b)
        elif expected.dtype in FLOATS:
            differs.append(not np.allclose(a, b, 8 * np.finfo(b.dtype).eps, tolerance, True))
        else:
            differs.append(not np.array_equal(a, b))
    return np.flatnonzero(differs)


def _rows_of(column: Column) -> list[Any]:
    present = is_present(NumpyBackend(len(column)), column)
    rows = replace(column, dtype=column.dtype.replace("timestamp", "int64")).to_arrow()
    dtype = object if column.dtype == "bytes" else column.type.numpy
    pairs = zip(rows.to_pylist(), present, strict=True)
    return [np.array(row, dtype) if is_there else None for row, is_there in pairs]
