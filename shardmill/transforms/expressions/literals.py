"""Constants."""

from datetime import UTC, datetime, timedelta
from typing import Any

import numpy as np

from shardmill.core.columns import Column, Texts
from shardmill.core.errors import SpecError
from shardmill.core.schema import FLOATS, INTEGERS
from shardmill.transforms.expressions.backend import Backend
from shardmill.transforms.expressions.builder import Builder, Expression
from shardmill.transforms.expressions.registry import operation


def literal_column(values: list[Any], *, timestamps: bool = False) -> Column:
    """One row for each of the JSON values."""
    items = np.array(values, object)
    kinds = {type(item) for item in items.flat}
    try:
        if timestamps:
            stamps = np.array([_nanoseconds(item) for item in items.flat], np.int64)
            return Column("timestamp", stamps.reshape(items.shape))
        if kinds == {str}:
            strings = [item.encode(errors="surrogateescape") for item in items.flat]
            return Column("bytes", Texts.from_list(strings).reshape(items.shape))
        if kinds <= {bool, int, float}:
            dtype = "float64" if float in kinds else "bool" if kinds == {bool} else "int64"
            return Column(dtype, items.astype(dtype))
    except (OverflowError, UnicodeError) as error:
        raise SpecError(f"{str(values)[1:-1][:80]} is out of range: {error}") from None
    raise SpecError(f"{str(values)[:80]} must be all numbers or all text, of one shape")


def _nanoseconds(text: Any) -> int:
    try:
        moment = datetime.fromisoformat(text)
    except (ValueError, TypeError):
        example = '"2013-10-01" or "2013-10-01T05:00:00+02:00"'
        raise SpecError(f"{text!r} is not a time; write one in quotes, like {example}") from None
    since = moment.replace(tzinfo=moment.tzinfo or UTC) - datetime.fromtimestamp(0, UTC)
    return since // timedelta(microseconds=1) * 1000


@operation
def constant(xp: Backend, *, value: Any, timestamp: bool = False) -> Column:
    one = literal_column([value], timestamps=timestamp)
    return Column(one.dtype, xp.broadcast(xp.constant(one.values), (xp.rows, *one.item_shape)))


def rounded(literal: Any, other: Expression) -> Any:
    """Floats in the precision of what they are compared with, so that a float32 0.1 equals 0.1."""
    if isinstance(literal, list):
        return [rounded(item, other) for item in literal]
    if not isinstance(literal, float) or other.type.dtype not in FLOATS:
        return literal
    with np.errstate(over="ignore"):
        return other.type.numpy.type(literal).item()


def in_dtype_of(build: Builder, operand: Expression, other: Expression) -> Expression:
    """`operand` in the dtype of `other`, if it is an integer constant which that dtype holds."""
    value = operand.node.options["value"] if operand.node.op == "constant" else None
    dtype = other.type.dtype
    if type(value) is not int or dtype not in INTEGERS[1:] or dtype == operand.type.dtype:
        return operand
    holds = np.iinfo(dtype).min <= value <= np.iinfo(dtype).max
    return build.op("cast", operand, dtype=dtype) if holds else operand


def like(build: Builder, operand: Expression, other: Expression) -> Expression:
    """`operand`, read as a time or a narrow float if it is a constant that meets one."""
    if operand.node.op == "constant" and other.type.dtype in FLOATS:
        return build.constant(rounded(operand.node.options["value"], other))
    if other.type.dtype != "timestamp" or operand.type.dtype == "timestamp":
        return operand
    if operand.node.op == "constant":
        return build.op("constant", value=operand.node.options["value"], timestamp=True)
    if not build.graph.columns([operand.position]) and not build.graph.analyzers(
        [operand.position]
    ):
        raise SpecError(f'write the time in quotes: "{operand.node.text.replace(" ", "")}"')
    return operand
