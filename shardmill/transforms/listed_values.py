"""Whether the values that `downsample.keep` and `split.groups` list are among the rows.

A misspelt one would match nothing, and its rows would silently be treated as all others are. A
*mark* says that a value was met. Marks travel with the counts, as rules that dropped no row.
"""

from collections.abc import Collection, Mapping
from typing import cast

import numpy as np

from shardmill.core.errors import SpecError
from shardmill.core.rows import Rows
from shardmill.spec.rows import RowsSpec
from shardmill.transforms.expressions.alignment import as_float, as_key, is_present
from shardmill.transforms.expressions.table import Table
from shardmill.transforms.program import Program

_MARK = "shardmill:listed:"


def marks_before_filters(program: Program, rows: Rows) -> dict[str, int]:
    """The marks of `split.groups`, which may rightly list a key that the filters drop.

    A key that is computed may need the filters to guard it, and so waits for them.
    """
    graph, lookups = program.graph, _group_lookups(program).values()
    plain = [at for at in lookups if graph[graph[at].inputs[0]].op == "input"]
    return _marks(program, rows, plain if program.filters else [])


def marks_after_filters(program: Program, rows: Rows) -> dict[str, int]:
    return _marks(program, rows, [*_group_lookups(program).values(), *_class_lookups(program)])


def without_marks(dropped: Mapping[str, int]) -> dict[str, int]:
    return {rule: count for rule, count in dropped.items() if not rule.startswith(_MARK)}


def check_listed_values(
    program: Program, spec: RowsSpec, marks: Collection[str], is_append: bool
) -> None:
    """Refuse, in a first fit, a listed value that none of the `marks` stands for."""
    for lookup in _class_lookups(program):
        assert spec.downsample
        for value in _absent(program, lookup, marks):
            raise SpecError(
                f"`downsample.keep` lists {value!r}, but {spec.downsample.by} is that in none of "
                "the rows that pass the filters; correct its spelling, or leave it out",
                ("downsample", "keep"),
            )
    if is_append:  # A partition need not hold every key, so the manifest keeps track of them.
        return
    for name, keys in absent_keys(program, marks).items():
        assert spec.split
        raise SpecError(
            f"`split.groups` lists {keys[0]!r} for {name}, but {spec.split.by[0]} is that in no "
            "row; correct its spelling, or leave it out. If its rows come with a later append, "
            "write this run with --append too",
            ("split", "groups", name),
        )


def absent_keys(program: Program, marks: Collection[str]) -> dict[str, list[object]]:
    """By split, the keys under `split.groups` that none of the `marks` stands for."""
    lookups = _group_lookups(program).items()
    return {name: keys for name, lookup in lookups if (keys := _absent(program, lookup, marks))}


def _marks(program: Program, rows: Rows, lookups: list[int]) -> dict[str, int]:
    marks = {}
    for lookup in lookups:
        xp, (values, table) = program.evaluate(rows, list(program.graph[lookup].inputs), {})
        listed = cast(Table, table)
        keys = (as_float if listed.keys[0].dtype == "float64" else as_key)(xp, values)
        places = xp.find(listed, [keys])[is_present(xp, values)]
        for place in np.flatnonzero(np.bincount(places + 1)[1:]):
            marks[f"{_MARK}{lookup}:{place}"] = 0
    return marks


def _absent(program: Program, lookup: int, marks: Collection[str]) -> list[object]:
    listed = program.graph[program.graph[lookup].inputs[1]].options["keys"]
    return [value for place, value in enumerate(listed) if f"{_MARK}{lookup}:{place}" not in marks]


def _group_lookups(program: Program) -> dict[str, int]:
    """By split, the node that looks a row's key up in its group."""
    if not (splitter := program.splitter):
        return {}
    return {claim.name: claim.node for claim in splitter.claims[len(splitter.spec.where) :]}


def _class_lookups(program: Program) -> list[int]:
    """The node that looks a row's class up in `downsample.keep`, if there is one."""
    if not program.split_filters:
        return []
    graph = program.graph
    _, share = graph[program.split_filters[0].node].inputs
    return [at for at in graph.reach([share]) if graph[at].op == "pick"][-1:]
