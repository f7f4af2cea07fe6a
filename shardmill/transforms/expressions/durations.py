"""Which numbers are known to count nanoseconds, and so may move a time or meet a duration.

No value tells a delay of 5 minutes from one of 5 nanoseconds, so the expression has to.
"""

from shardmill.core.durations import SECOND
from shardmill.core.errors import SpecError
from shardmill.transforms.expressions.builder import Builder, Expression
from shardmill.transforms.expressions.literals import is_time, sources_of
from shardmill.transforms.expressions.numpy_backend import NumpyBackend

# Operations whose result is in the unit of their first input, and those that choose among several.
_IN_UNIT_OF_FIRST = {
    "abs", "cast", "ceil", "floor", "round", "index", "items_where", "fill_items", "reshape", "pad",
    "row_sum", "row_mean", "row_min", "row_max", "row_std", "row_median", "fill_missing",
    "statistic", "extreme", "moments", "quantiles", "extremes", "pooled",
}  # fmt: skip
_IN_UNIT_OF_ALL = {"bound", "stack", "concat", "where"}


def require_nanoseconds(build: Builder, x: Expression, beside: Expression) -> None:
    """Refuse a number of unknown unit, if it stands beside a time or a duration."""
    if not _is_timed(build, beside) or x.type.dtype == "bytes" or _counts_nanoseconds(build, x):
        return
    text, values = x.node.text, _constants(build, x)
    if len(values) == 1 and values[0] % 1 == 0 and values[0] > 0:
        advice = f'write duration("{int(values[0])}s"), or with another unit, such as d or ns'
    else:
        factor = f"({text})" if x.node.op == "arithmetic" else text
        advice = f'multiply it by its unit, as in {factor} * duration("1s"), or "1ns"'
    raise SpecError(f"{beside.node.text} counts nanoseconds, and {text} has no unit; {advice}")


def check_divisor(build: Builder, dividend: Expression, divisor: Expression) -> None:
    """Refuse to divide nanoseconds by a constant such as 3600, which must mean seconds."""
    if _is_timed(build, dividend) and any(value % 60 == 0 for value in _constants(build, divisor)):
        require_nanoseconds(build, divisor, dividend)


def check_comparable(build: Builder, a: Expression, b: Expression) -> None:
    """Refuse to compare a duration with a number of unknown unit."""
    for side, other in ((a, b), (b, a)):
        if is_duration(build, other):
            require_nanoseconds(build, side, other)


def _is_timed(build: Builder, x: Expression) -> bool:
    return is_time(build, x) or is_duration(build, x)


def is_duration(build: Builder, x: Expression) -> bool:
    """Whether `x` is surely a length of time, in nanoseconds."""
    node, inputs = x.node, [build[at] for at in x.node.inputs]
    if node.op == "input":
        return node.options["name"] in build.durations
    if (unit_of := _same_unit(build, x)) is not None:
        return node.op != "cast" and is_duration(build, unit_of)
    symbol = node.options["symbol"] if node.op == "arithmetic" else None
    if symbol == "*":  # Any other factor may be a change of unit.
        return any(side.node.op == "duration" for side in inputs)
    if symbol in ("+", "-") or node.op in _IN_UNIT_OF_ALL:
        are_times = [is_time(build, part) for part in inputs[node.op == "where" :]]
        if any(are_times):
            return symbol == "-" and all(are_times)
        return any(is_duration(build, part) for part in inputs)
    return node.op == "duration"


def _counts_nanoseconds(build: Builder, x: Expression) -> bool:
    node, inputs = x.node, [build[at] for at in x.node.inputs]
    if node.op == "duration" or (not node.sees and is_time(build, x)):
        return True
    if node.op == "input":
        return node.options["name"] in build.durations
    if values := _constants(build, x):
        return all(value == 0 or abs(value) >= SECOND for value in values)
    if (unit_of := _same_unit(build, x)) is not None:
        return _counts_nanoseconds(build, unit_of)
    if node.op in _IN_UNIT_OF_ALL:
        return all(_counts_nanoseconds(build, part) for part in inputs[node.op == "where" :])
    if node.op != "arithmetic":
        return False
    left, right = (_counts_nanoseconds(build, side) for side in inputs)
    by_symbol = {"+": left and right, "-": left and right, "*": left or right, "%": left or right}
    return by_symbol.get(node.options["symbol"], left and not right)


def _same_unit(build: Builder, x: Expression) -> Expression | None:
    """The input whose unit `x` has, if there is just one."""
    keeps_unit = x.node.op in _IN_UNIT_OF_FIRST and x.node.options.get("field") not in (
        "count",
        "var",
    )
    return build[x.node.inputs[0]] if keeps_unit else None


def _constants(build: Builder, x: Expression) -> list[float]:
    """The numbers of an expression such as `24 * 3600`. There are none if it is anything else."""
    sources = sources_of(build, x)
    if x.node.sees or any(source.node.op not in ("constant", "arithmetic") for source in sources):
        return []
    (column,) = build.graph.evaluate(NumpyBackend(1), [x.position], {}, {})
    return [] if column.dtype == "bytes" else column.values.ravel().tolist()
