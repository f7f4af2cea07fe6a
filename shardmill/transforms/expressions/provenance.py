"""Properties of a column that follow from how it is computed, and do not show in its type."""

import re
from collections import Counter

import numpy as np

from shardmill.core.columns import Column
from shardmill.core.errors import SpecError
from shardmill.core.schema import FLOATS
from shardmill.transforms.expressions.builder import Builder, Expression

# The operations through which ids stay ids.
MOVING = ("stack", "concat", "pad", "chunks", "index", "items_where", "reshape")
CHOOSING = ("where", "fill_missing", "bound", "cast")
_PADDING_TOKEN = re.compile(r"([\W_]*pad(ding)?[\W_]*)?", re.IGNORECASE)  # As in [PAD], or empty.

MAX_COPIES = 256
_LARGE_OFFSET = 1000


def relative_rounding(build: Builder, x: Expression) -> float:
    """The share of its size by which rounding may have moved a value: 0 for an integer.

    A quotient of float32 columns is computed in float64, but is no more precise than they are.
    """
    roundings: dict[int, float] = {}
    for position in build.graph.reach([x.position]):
        column = build[position]
        if not isinstance(column.sample, Column) or column.type.dtype not in FLOATS:
            continue
        operands, choose = [build[at] for at in column.node.inputs], max
        if column.node.options.get("symbol") in ("+", "-"):
            # The precise side may be far the larger, as when a float32 delay is added to a time.
            operands, choose = [side for side in operands if not _is_small_constant(side)], min
        inherited = choose((roundings.get(side.position, 0.0) for side in operands), default=0.0)
        roundings[position] = max(inherited, float(np.finfo(column.type.numpy).eps))
    return roundings.get(x.position, 0.0)


def _is_small_constant(x: Expression) -> bool:
    is_number = x.node.op == "constant" and x.type.dtype in ("int64", "float64")
    return is_number and np.abs(x.node.options["value"]).max() < _LARGE_OFFSET


def maker_of_id_zero(build: Builder | dict[int, Expression], x: Expression) -> Expression | None:
    """The operation whose id 0 stands for real values, if `x` can hold that id."""
    node, inputs = x.node, [build[at] for at in x.node.inputs]
    if node.op in ("hash_bucket", "bucket") or (
        node.op == "token_id" and "reserve" not in node.options
    ):
        return x
    if node.op == "pick":
        keys, ids = inputs[1].node.options["keys"], node.options["values"][1:]
        is_numbered = x.type.dtype == "int64" and ids[:1] == [0] and ids == list(range(len(ids)))
        return x if is_numbered and not _PADDING_TOKEN.fullmatch(str(keys[0])) else None
    if node.op not in (*MOVING, *CHOOSING):
        return None
    return next(filter(None, (maker_of_id_zero(build, part) for part in inputs)), None)


def with_few_copies(build: Builder, x: Expression) -> Expression:
    """`x`, unless it holds very many copies of one column.

    Features that each join a list or text to itself would double its size every time.
    """
    copies: dict[int, Counter[str]] = {}
    for position in build.graph.reach([x.position]):
        node, own = build.graph[position], Counter[str]()
        if node.op in ("input", "constant"):
            own[node.text if node.op == "input" else repr(node.options["value"])] = 1
        elif isinstance(build[position].sample, Column):
            kind = build[position].type
            sources = node.inputs * node.options["n"] if node.op == "ngrams" else node.inputs
            for source in sources if kind.dtype == "bytes" or kind.is_list else ():
                is_joined = node.op in ("concat", "join", "ngrams")
                own = own + copies[source] if is_joined else own | copies[source]
        copies[position] = own
    for name, count in copies[x.position].most_common(1):
        if count > MAX_COPIES:
            raise SpecError(
                f"this makes a row of {count:,} copies of {name[:80]}, "
                f"and the limit is {MAX_COPIES}"
            )
    return x
