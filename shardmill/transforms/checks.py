"""`checks`: conditions that must hold before a run commits anything."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardmill.core.columns import Column
from shardmill.core.rows import Rows
from shardmill.transforms.expressions.alignment import rows_with
from shardmill.transforms.expressions.builder import Builder
from shardmill.transforms.expressions.graph import Tables
from shardmill.transforms.program import Check, Program

_SHOWN = 80  # The most characters of a value that a message shows.


@dataclass(frozen=True)
class FailedRows:
    """The rows that failed one check. Adding two gives the failures of both."""

    count: int
    first: int  # The lowest row id, so that it is the same however the rows were cut.
    values: str  # The values in that row.

    def __add__(self, other: "FailedRows") -> "FailedRows":
        earlier = min(self, other, key=lambda failed: failed.first)
        return FailedRows(self.count + other.count, earlier.first, earlier.values)


def operands_of(build: Builder, condition: int, features: Mapping[int, str]) -> dict[str, int]:
    """The values, other than constants, that a condition compares. Fitted features go by name."""
    operands, pending = {}, [condition]
    while pending:
        operand = build[pending.pop()]
        if not isinstance(operand.sample, Column) or operand.node.op == "constant":
            continue
        if operand.type.dtype == "bool" and operand.node.inputs:
            has_rests = operand.node.op == "compare_exactly"
            pending += reversed(operand.node.inputs[: 2 if has_rests else None])
        elif operand.position in features and build.graph.analyzers([operand.position]):
            operands[features[operand.position]] = operand.position
        else:
            operands[operand.node.text] = operand.position
    return operands


def add_failures(total: dict[int, FailedRows], more: Mapping[int, FailedRows]) -> None:
    for number, failed in more.items():
        total[number] = total[number] + failed if number in total else failed


def check_rows(program: Program, rows: Rows, tables: Tables) -> dict[int, FailedRows]:
    """The rows of a batch that fail each check, by the check's number."""
    failures = {}
    for number, check in enumerate(program.checks):
        if not check.is_on_rows:
            continue
        xp, (condition,) = program.evaluate(rows, [check.node], tables)
        if len(ids := rows.ids[~rows_with(xp, condition)]):
            first = rows.keep(rows.ids == ids.min())
            values = _values(program, first, check.operands, tables)
            failures[number] = FailedRows(len(ids), int(ids.min()), described(values))
    return failures


def check_statistics(program: Program, check: Check, tables: Tables) -> tuple[bool, dict[str, Any]]:
    """Whether a check of statistics alone holds, and the values of any check's statistics."""
    one_row = Rows({}, np.zeros(1, np.uint64), np.zeros(1, np.int64))
    columns = program.graph.columns
    operands = {text: at for text, at in check.operands.items() if not columns([at], in_job=True)}
    values = _values(program, one_row, operands, tables)
    if check.is_on_rows:
        return True, values
    xp, (condition,) = program.evaluate(one_row, [check.node], tables)
    return bool(rows_with(xp, condition)[0]), values


def described(values: Mapping[str, Any]) -> str:
    return " and ".join(f"{name} is {_shown(value)}" for name, value in values.items())


def _shown(value: Any) -> str:
    if value is None:
        return "missing"
    text = f"{value:.12g}" if isinstance(value, float) else repr(value)
    return text if len(text) <= _SHOWN else f"{text[: _SHOWN - 3]}..."


def for_json(value: Any) -> Any:
    """A value as JSON can hold it, with null for NaN and the infinities."""
    if isinstance(value, list):
        return [for_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _values(program: Program, row: Rows, nodes: dict[str, int], tables: Tables) -> dict[str, Any]:
    _, columns = program.evaluate(row, list(nodes.values()), tables)
    return dict(zip(nodes, map(_plain, columns), strict=True))


def _plain(column: Column) -> Any:
    """The value of a column of one row, as numbers and text."""
    if column.valid is not None and not column.valid[0]:
        return None
    values = column.values
    if column.dtype == "bytes":
        texts = [text.decode(errors="backslashreplace") for text in values.flat().to_pylist()]
        values = np.array(texts, object).reshape(values.shape)
    elif column.dtype == "timestamp":
        values = np.datetime_as_string(values.astype("M8[ns]"), "auto")
    return values.tolist()[0] if column.offsets is None else values.tolist()
