"""Inversion of a feature's values to what they were computed from, one operation at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmill.core.columns import Column
from shardmill.core.errors import DataError, SpecError, did_you_mean
from shardmill.core.rows import RowError
from shardmill.core.schema import FLOATS, ColumnType
from shardmill.serving.arrays import read_column, write_column
from shardmill.serving.requests import Requests
from shardmill.serving.served import Served, in_row
from shardmill.transforms.analyzers.grouping import find_keys, locate, per_value
from shardmill.transforms.analyzers.vocabulary import ids_of
from shardmill.transforms.expressions.alignment import (
    align,
    all_of,
    as_float,
    as_key,
    as_list,
    rows_with,
)
from shardmill.transforms.expressions.graph import Graph, Node
from shardmill.transforms.expressions.literals import literal_column
from shardmill.transforms.expressions.numpy_backend import NumpyBackend
from shardmill.transforms.expressions.table import Table
from shardmill.transforms.operations.arithmetic import arithmetic
from shardmill.transforms.operations.scaling import coefficients
from shardmill.transforms.operations.shapes import index, pad_, reshape

_Unknown = tuple[Node, int]  # An operation, and which of its inputs to solve for.

_OPPOSITES = {"+": "-", "-": "+", "*": "/", "/": "*"}
_FITTED = {"scale", "token_id", "pick"}


@dataclass
class Slices:
    """The slices and paddings that an inversion has passed, outermost first.

    Part of a tensor is widened to the whole, so that it meets the right statistics, and is cut out
    again at the end. A list has no fixed length to widen to, so what lies beside it is cut instead.
    """

    _for_lists_beside: list[Callable[[Column], Column]] = field(default_factory=list)
    _for_result: list[Callable[[Column], Column]] = field(default_factory=list)

    def widen(self, y: Column, whole: ColumnType, parts: list[Any]) -> Column:
        if whole.is_list:
            first, *parts = parts
            self._for_lists_beside.append(partial(_cut, part=first))
        everything = Column("int64", np.arange(whole.width).reshape(1, *whole.item_shape))
        positions = index(NumpyBackend(1), everything, parts=parts).values[0]
        self._for_result.append(partial(_gather, positions=positions))
        sources = np.zeros(whole.width, np.int64)  # What was cut away repeats the first value.
        sources[positions.ravel()] = np.arange(positions.size)
        return _gather(y, sources.reshape(whole.item_shape))

    def unpad(self, y: Column, length: int, side: str) -> Column:
        """A padded tensor as a list. It keeps its padding, which no value tells from an item."""
        self._for_lists_beside.append(partial(_padded, length=length, side=side))
        self._for_result.append(partial(_as_tensor, length=length, valid=y.valid))
        return as_list(NumpyBackend(len(y)), replace(y, valid=None))

    def beside(self, other: Any) -> Any:
        """An operation's other input, such as a parallel list of keys, cut as the values were."""
        for change in reversed(self._for_lists_beside):
            if isinstance(other, Column) and other.offsets is not None:
                other = change(other)
        return other

    def narrow(self, x: Column) -> Column:
        for change in reversed(self._for_result):
            x = change(x)
        return x


def _cut(lists: Column, part: Any) -> Column:
    return index(NumpyBackend(len(lists)), lists, parts=[part])


def _padded(lists: Column, length: int, side: str) -> Column:
    xp = NumpyBackend(len(lists))
    blank = replace(Column.missing(ColumnType(lists.dtype), len(lists)), valid=None)
    return as_list(xp, pad_(xp, lists, blank, length=length, side=side))


def _as_tensor(lists: Column, length: int, valid: Any) -> Column:
    """Lists of one length as a tensor. A row that lost its list, for want of a key, is missing."""
    tensor = _padded(lists, length, "end").values.reshape((len(lists), length, *lists.item_shape))
    return Column(lists.dtype, tensor, all_of(valid, lists.valid))


def _gather(column: Column, positions: NDArray[np.int64]) -> Column:
    flat = column.values.reshape((len(column.values), column.type.width))
    return replace(column, values=flat[:, positions])


def invert(requests: Requests, feature: str, values: Any, keys: Any) -> Any:
    served = requests.served
    features = served.features(labels=True)
    if feature not in features:
        raise SpecError(f"no feature {feature!r}; {did_you_mean(feature, features)}")
    way_back = _way_back(served, feature)
    kind = _type_at(served, features[feature])
    numeric = ColumnType("float64", kind.shape)
    column = read_column(feature, values, numeric if way_back and kind.dtype != "bytes" else kind)
    others = [at for node, place in way_back for at in _others(node, place)]
    xp = NumpyBackend(len(column))
    if served.inputs(others):
        results, rows = requests.evaluate(keys, others, {}, None)
        if rows != len(column):
            raise DataError(f"there are {len(column)} values, but keys for {rows} rows")
    else:
        results = served.evaluate(xp, others, {})
    known = dict(zip(others, results, strict=True))
    slices = Slices()
    for node, place in way_back:
        xp.expression, wanted = node.text, _type_at(served, node.inputs[place])
        if node.op == "index":
            column = slices.widen(column, wanted, node.options["parts"])
            continue
        if node.op == "pad":
            column = slices.unpad(column, node.options["length"], node.options["side"])
            continue
        beside = [slices.beside(known[at]) for at in _others(node, place)]
        options = node.options | {"wanted": wanted, "place": place}
        try:
            with np.errstate(all="ignore"):
                column = _UNDO[node.op](xp, column, *beside, **options)
        except RowError as error:
            raise in_row(error) from None
    return write_column(slices.narrow(column), values)


def _type_at(served: Served, position: int) -> ColumnType:
    return served.types({"": position})[""]


def _others(node: Node, place: int) -> tuple[int, ...]:
    if node.op in ("bound", "fill_missing", "pad"):
        return ()
    return node.inputs[:place] + node.inputs[place + 1 :]


def _way_back(served: Served, feature: str) -> list[_Unknown]:
    """The operations down to a column, or to the plain expression inside a scaler or vocabulary."""
    graph = served.fitted.program.graph
    position = served.fitted.program.features[feature]
    way_back: list[_Unknown] = []
    while graph[position].op != "input" and position not in served.step_columns:
        node = graph[position]
        passed = {outer.op for outer, _ in way_back}
        place = None if _is_cut_off(served, position, passed) else _unknown(served, node)
        if (
            (place is None or node.op == "pad")
            and passed & _FITTED
            and not graph.analyzers([position])
        ):
            break
        if place is None:
            raise SpecError(f"{feature!r} cannot be inverted, since {node.text} has no inverse")
        way_back.append((node, place))
        position = node.inputs[place]
    return way_back


def _is_cut_off(served: Served, position: int, passed: set[str]) -> bool:
    """Whether the way back needs all of a row's values, and a slice or padding has changed them."""
    op = served.fitted.program.graph[position].op
    if op == "reshape" and _type_at(served, position).is_list:
        return bool(passed & {"index", "pad"})
    return op == "indicator" and "index" in passed


def _unknown(served: Served, node: Node) -> int | None:
    """The input that the node can be solved for, if there is one."""
    if node.op == "arithmetic":
        varying = [_varies(served.fitted.program.graph, at) for at in node.inputs]
        solvable = node.options["symbol"] in _OPPOSITES and sum(varying) == 1
        return varying.index(True) if solvable else None
    if node.op == "bound":  # As in maximum(0, x).
        return int(not _varies(served.fitted.program.graph, node.inputs[0]))
    if node.op == "pad":
        return 0 if _type_at(served, node.inputs[0]).is_list else None
    if node.op == "cast":
        source, target = _type_at(served, node.inputs[0]).dtype, node.options["dtype"]
        return None if target == "bool" or (source in FLOATS and target not in FLOATS) else 0
    if node.op == "pick":
        choices = node.options["values"][1:]
        distinct = len(set(map(repr, choices))) == len(choices)
        return 0 if distinct and not isinstance(node.options["values"][0], bool | list) else None
    return 0 if node.op in (*_UNDO, "index") else None


def _varies(graph: Graph, position: int) -> bool:
    """Whether a node depends on the row, other than through the keys of a statistic."""
    pending = {position}
    for at in reversed(graph.reach([position])):
        if at in pending and graph[at].op not in ("statistic", "extreme") and not graph[at].sees:
            pending.update(graph[at].inputs)
    return any(graph[at].op == "input" for at in pending)


def _scale(
    xp: NumpyBackend, y: Column, table: Table, overall: Table, *keys: Column, **options: Any
) -> Column:
    """Undo a scaler. An unseen key that was given a constant has no way back, and gives NaN."""
    unseen: Any = options["unseen"] if isinstance(options["unseen"], str) else math.nan
    aligned, rows = locate(xp, table, keys, unseen, as_float(xp, y))
    by, bounds, rounding = options["by"], options["bounds"], options.get("rounding", 0)
    centre, factor, offset = (
        per_value(xp, part, rows, len(aligned.item_shape))
        for part in coefficients(table, overall, by, unseen, bounds, rounding)
    )
    divisor = np.where(factor == 0, np.inf, factor)
    return aligned.column("float64", (aligned.values[0] - offset) / divisor + centre)


def _arithmetic(xp: NumpyBackend, y: Column, other: Column, **options: Any) -> Column:
    symbol = options["symbol"]
    if options["place"] == 1 and symbol in "-/":
        return arithmetic(xp, other, y, symbol=symbol)
    return arithmetic(xp, y, other, symbol=_OPPOSITES[symbol])


def _token_id(xp: NumpyBackend, y: Column, table: Table, *keys: Column, **options: Any) -> Column:
    ids = as_float(xp, y)
    xp.fail_if(rows_with(xp, replace(ids, values=ids.values % 1 != 0)), "an id is not an integer")
    id_keys = Column("float64", ids_of(table, options["oov_buckets"]).astype(np.float64))
    by_id = table.derive(
        ("by id", options["oov_buckets"]), lambda: Table([*table.keys[:-1], id_keys], table.values)
    )
    tokens = _keys_at(xp, by_id, [*(as_key(xp, key) for key in keys), ids], table.keys[-1])
    return _as_wanted(tokens, options["wanted"])


def _pick(xp: NumpyBackend, y: Column, table: Table, **options: Any) -> Column:
    choices = literal_column(options["values"]).take(np.arange(len(table)) + 1)
    if choices.dtype in FLOATS:  # Features are served as float32.
        choices = replace(choices, values=choices.values.astype(np.float32))
        y = replace(y, values=y.values.astype(np.float32))
    elif choices.dtype != "bytes":
        choices, y = as_float(xp, choices), as_float(xp, y)
    keys = _keys_at(xp, Table([choices], table.values), [y], table.keys[0])
    return _as_wanted(keys, options["wanted"])


def _as_wanted(keys: Column, wanted: ColumnType) -> Column:
    """Keys from a table, which holds the bits of uint64 as int64."""
    if (keys.dtype, wanted.dtype) != ("int64", "uint64"):
        return keys
    return replace(keys, dtype="uint64", values=keys.values.view(np.uint64))


def _keys_at(xp: NumpyBackend, table: Table, columns: list[Column], keys: Column) -> Column:
    """The `keys` at the rows of the table that `columns` find.

    Where no row is found, the result is missing. A list or tensor has no holes, and gets "" or -1.
    """
    aligned = align(xp, *columns)
    rows = find_keys(xp, table, columns, aligned.values)
    blank = literal_column(["" if keys.dtype == "bytes" else -1]).values
    found = aligned.column(keys.dtype, xp.take(xp.concatenate(blank, keys.values), rows + 1))
    return found if found.type.shape else replace(found, valid=all_of(found.valid, rows >= 0))


def _indicator(xp: NumpyBackend, y: Column, *_: Table, **options: Any) -> Column:
    """The place with the highest score, so that a model's probabilities or logits will do."""
    ids = np.where(y.values.any(axis=-1), y.values.argmax(axis=-1), -1)
    return replace(y, dtype="int64", values=ids)


def _reshape(xp: NumpyBackend, y: Column, *, wanted: ColumnType, **options: Any) -> Column:
    return reshape(xp, y, [-1 if size is None else size for size in wanted.shape])


def _elementwise(undo: Callable[[Any, ColumnType], Any]) -> Callable[..., Column]:
    def undo_column(xp: NumpyBackend, y: Column, *, wanted: ColumnType, **options: Any) -> Column:
        return replace(y, dtype="float64", values=undo(as_float(xp, y).values, wanted))

    return undo_column


def _same_units(xp: NumpyBackend, y: Column, **options: Any) -> Column:
    return y


# The inverse of each operation. An inverse takes the operation's result, other inputs and options,
# the type that is `wanted`, and the `place` of the input to solve for.
_UNDO: dict[str, Callable[..., Column]] = {
    "scale": _scale,
    "token_id": _token_id,
    "pick": _pick,
    "indicator": _indicator,
    "arithmetic": _arithmetic,
    "reshape": _reshape,
    "log1p": _elementwise(lambda y, _: np.expm1(y)),
    "log": _elementwise(lambda y, _: np.exp(y)),
    "exp": _elementwise(lambda y, _: np.log(y)),
    "sqrt": _elementwise(lambda y, _: y * y),
    "rescale": _elementwise(lambda y, wanted: y * float(np.iinfo(wanted.dtype).max)),
    "cast": _same_units,
    "as_time": _same_units,
    "bound": _same_units,
    "fill_missing": _same_units,
}
