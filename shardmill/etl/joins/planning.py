"""From a spec's `join` section to joins: their tables are opened, and their keys checked."""

import math
import re
from bisect import bisect
from dataclasses import replace
from functools import partial

import numpy as np

from shardmill.core.columns import Column
from shardmill.core.durations import read_duration
from shardmill.core.errors import DataError, SpecError, did_you_mean
from shardmill.core.kernels.compiler import Ints
from shardmill.core.schema import FLOATS, ColumnType, Schema
from shardmill.etl.joins.join import Join, JoinTable
from shardmill.etl.lookup_files import read_lines
from shardmill.io.formats.format import Input
from shardmill.io.formats.unify import conform
from shardmill.io.sources.globs import real_file
from shardmill.io.sources.source import Source
from shardmill.spec.join import JoinSpec
from shardmill.spec.rows import RowsSpec
from shardmill.spec.whole import Spec
from shardmill.transforms.compiler import compile_program
from shardmill.transforms.expressions.literals import literal_column
from shardmill.transforms.joined import JoinedColumn
from shardmill.transforms.program import Program

LOADED_BYTES = 32 << 20  # Of the files of a table that every worker loads.


def open_joins(
    spec: Spec, source: Source, inputs: list[Input]
) -> tuple[list[Join], dict[str, list[Input]]]:
    """The joins, as yet without the columns that are used, and each table's inputs by its name."""
    tables: dict[str | None, JoinTable] = {}
    listed: dict[str, list[Input]] = {}
    joins = []
    for name, join in spec.join.items():
        try:
            if join.table not in tables:
                tables[join.table], theirs = _open_table(name, spec, source, inputs)
                listed |= {name: theirs} if join.has_table else {}
            joins.append(_join(name, spec, source, tables[join.table]))
        except SpecError as error:
            inner = error.at[1:] if error.at[:1] == ("source",) else error.at
            raise SpecError(_in_join(str(error), name), ("join", name, *inner)) from None
        except DataError as error:
            raise DataError(_in_join(str(error), name)) from None
    return joins, listed


def joined_schema(joins: list[Join], source: Source) -> Schema:
    return {name: kind for join in joins for name, kind in _on(join, source).offered.items()}


def joined_columns(joins: list[Join], source: Source) -> dict[str, JoinedColumn]:
    columns = {}
    for join in joins:
        spec = join.spec
        rows, is_future = spec.rows if isinstance(spec.rows, int) else None, spec.after is not None
        for name in _on(join, source).offered:
            fill = spec.fill.get(own := name.partition(".")[2])
            fill = str(fill) if own in join.fills and join.fills[own].dtype == "bytes" else fill
            columns[name] = JoinedColumn(spec.rows is not None, rows, is_future, fill)
    return columns


def settle_joins(
    joins: list[Join], source: Source, program: Program, used: list[str]
) -> list[Join]:
    """The joins, each giving those of its columns and totals that are `used`."""
    graph, settled = program.graph, []
    for join in (_on(join, source) for join in joins):
        totals = {
            name: (graph[position].op, column.partition(".")[2])
            for position, name in graph.totals.items()
            if name in used and (column := graph.columns([position])[0]) in join.offered
        }
        columns = {name: name.partition(".")[2] for name in used if name in join.offered}
        settled.append(replace(join, columns=columns, totals=totals))
    return settled


def _on(join: Join, source: Source) -> Join:
    """The join, for the source in the types that the job finally reads."""
    return replace(join, table=replace(join.table, source=source)) if join.table.is_source else join


def _open_table(
    name: str, spec: Spec, source: Source, inputs: list[Input]
) -> tuple[JoinTable, list[Input]]:
    join, theirs, ordinals = spec.join[name], source, None
    if join.has_table:
        table = join.in_edition(spec.source.edition).writing_to(spec.output.path)
        theirs, listed = Source.open(table)
        ordinals = _ordinals(inputs, listed)
        if ordinals is not None and (
            source.format.row_is_file or join.window != spec.source.window
        ):
            raise SpecError(
                "it shares files with the source, but its rows cannot be told from ours; leave "
                "`files` out to join the source itself"
            )
        inputs = listed
    size = sum(one.size for one in inputs)
    return JoinTable(name, theirs, size, size <= LOADED_BYTES, not join.has_table, ordinals), inputs


def _ordinals(ours: list[Input], theirs: list[Input]) -> Ints | None:
    """What `JoinTable.ordinals` holds."""
    known = {real_file(file.path): one.ordinal for one in theirs for file in one.files}
    paths = [one.path for one in theirs]
    ordinals = np.array([known.get(real_file(one.path), ~bisect(paths, one.path)) for one in ours])
    return ordinals if (ordinals >= 0).any() else None


def _join(name: str, whole: Spec, source: Source, table: JoinTable) -> Join:
    spec, ours, theirs = whole.join[name], source.schema, table.source.schema
    for column in (column for column in ours if column.startswith(f"{name}.")):
        raise SpecError(f"the source has a column {column!r} already; rename the join")
    _check_direction(spec, table, whole)
    for pair in spec.keys.items():
        _check_pair(pair, ours, theirs, "by")
    has_float_times, reach = False, None
    if spec.time and spec.direction:
        kinds = _check_pair(spec.time, ours, theirs, spec.direction)
        if kinds[0].dtype == "bytes":
            advice = "declare it a timestamp under `schema`, or give its `time_format`"
            raise SpecError(f"{spec.time[0]} is text; {advice}", (spec.direction,))
        has_float_times = any(kind.dtype in FLOATS for kind in kinds)
        reach = _reach(spec, kinds[0], has_float_times)
    fills = {column: _fill(column, value, theirs) for column, value in spec.fill.items()}
    join = Join(name, spec, table, _filter(spec, whole, theirs), has_float_times, reach, fills)
    if join.own_time and spec.direction:
        _check_pair((join.own_time, join.own_time), ours, theirs, spec.direction)
    return join


def _check_direction(spec: JoinSpec, table: JoinTable, whole: Spec) -> None:
    if table.holds_our_rows and spec.direction not in ("before", "after"):
        why = "its files overlap the source's" if spec.has_table else "it has no `files`"
        raise SpecError(
            f"{why}, so a row could match itself and read its own label; use `before` or `after`"
        )
    if spec.ties and not table.holds_our_rows:
        raise SpecError("only the source's own rows have a place in its input", ("ties",))
    if spec.after and whole.preprocessing_fn:
        raise SpecError(
            "a preprocessing_fn cannot be followed, so it could leak the future into a feature; "
            "write it as `features`",
            ("after",),
        )


def _check_pair(pair: tuple[str, str], ours: Schema, theirs: Schema, key: str) -> list[ColumnType]:
    """The types of two columns that are compared."""
    kinds = []
    for name, schema, side in zip(pair, (ours, theirs), ("the source", "its table"), strict=True):
        if name not in schema:
            raise SpecError(f"{side} has no column {name!r}; {did_you_mean(name, schema)}", (key,))
        if schema[name].shape:
            raise SpecError(f"{name} is {schema[name]}, and one value a row is needed", (key,))
        kinds.append(schema[name])
    families = [
        {"bytes": "text", "timestamp": "a time"}.get(one.dtype, "a number") for one in kinds
    ]
    if families[0] != families[1]:
        raise SpecError(
            f"our {pair[0]} is {families[0]} and their {pair[1]} is {families[1]}, so none would "
            "match; declare one type for both under `schema`, here or in `source`",
            (key,),
        )
    return kinds


def _reach(spec: JoinSpec, kind: ColumnType, has_float_times: bool) -> int | float | None:
    if (reach := spec.within) is None:
        return None
    if kind.dtype == "timestamp" and reach and not isinstance(reach, str):
        raise SpecError(f"give it a unit, as in {reach}s, {reach}h or {reach}d", ("within",))
    if isinstance(reach, str):
        if kind.dtype != "timestamp":
            raise SpecError("the times are numbers, so give a number in their unit", ("within",))
        reach = read_duration(reach)
    return float(reach) if has_float_times else min(math.floor(reach), 2**63 - 1)


def _fill(name: str, value: object, schema: Schema) -> Column:
    at = ("fill", name)
    if name not in schema:
        raise SpecError(f"its table has no column {name!r}; {did_you_mean(name, schema)}", at)
    kind = schema[name]
    if kind.shape:
        raise SpecError(f"{name} is {kind}, and only single values can be filled", at)
    try:
        given = str(value) if kind.dtype == "bytes" else value
        column = literal_column([given], timestamps=kind.dtype == "timestamp")
        if kind.dtype in FLOATS and column.dtype != "bytes":
            return Column(kind.dtype, column.values.astype(kind.numpy))
        return conform(column, kind)
    except (ValueError, SpecError):
        raise SpecError(f"{name} is {kind}, so it cannot be {value!r}", at) from None


def _filter(spec: JoinSpec, whole: Spec, schema: Schema) -> Program:
    rows = RowsSpec(filter=spec.filter, features={"_": "0"}, functions=whole.functions)
    lines = partial(read_lines, whole.folder)
    program = compile_program(rows, schema, read_lines=lines, folder=whole.folder)
    if program.analyzers:
        raise SpecError("this cannot use a statistic, since joins come first", ("filter",))
    return program


def _in_join(message: str, name: str) -> str:
    """Advice about the keys of `source`, for those of a join."""
    return re.sub(r"\bsource\.(?=[a-z])", f"join.{name}.", message)
