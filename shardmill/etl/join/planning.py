"""From a spec's `join` section to joins: their tables are opened, and their keys checked."""

from dataclasses import replace
from functools import partial

from shardmill.core.errors import SpecError
from shardmill.core.schema import Schema
from shardmill.etl.join.tables import (
    Join,
    JoinTable,
    PlanTable,
    in_table,
    open_table,
    reading_table,
)
from shardmill.etl.spec_files import read_lines
from shardmill.etl.steps.table import SteppedTable
from shardmill.io.formats.format import Input
from shardmill.io.formats.tfrecord.framing import MAX_RECORD_BYTES
from shardmill.spec.join import JoinSpec, place_text
from shardmill.spec.rows import RowsSpec
from shardmill.spec.variables import SpecKeys
from shardmill.spec.whole import Spec
from shardmill.transforms.compiler import compile_program
from shardmill.transforms.joined import JoinedColumn
from shardmill.transforms.matching.checking import as_kind, rules_of
from shardmill.transforms.matching.gathering import fixed_bytes
from shardmill.transforms.program import Program

# A table that every worker loads has at most so many bytes in its files, and once it is sorted.
LOADED_BYTES, _SORTED_BYTES = 32 << 20, 160 << 20
_ROW_BYTES, _WORD_BYTES = 56, 16  # Beside a row's values, and for each word of its totals.


def open_joins(
    spec: Spec,
    specs: dict[str, JoinSpec],
    step: SpecKeys,
    left: SteppedTable,
    inputs: list[Input],
    plan_table: PlanTable,
) -> list[Join]:
    """The joins of a step, or without one the spec's, as yet without the columns that are used."""
    tables: dict[str | None, JoinTable] = {}
    joins = []
    for name, join in specs.items():
        at = (*step, "join", name)
        try:
            for other in specs:
                if other != name and other.casefold() == name.casefold():
                    raise SpecError(f"it differs from {other} only in case; rename one")
            if join.table not in tables:
                sharing = [other for other in specs.values() if other.table == join.table]
                with reading_table(place_text(at)):
                    tables[join.table] = open_table(at, sharing, spec, left, inputs, plan_table)
            joins.append(_join(at, join, spec, left, tables[join.table]))
        except SpecError as error:
            if error.at[: len(at)] == at:  # A step of its table has said where.
                raise
            inner = error.at[1:] if error.at[:1] == ("source",) else error.at
            raise SpecError(in_table(str(error), place_text(at)), (*at, *inner)) from None
    return joins


def joined_durations(joins: list[Join]) -> frozenset[str]:
    """The joined columns that are known to be durations."""
    return frozenset(f"{join.name}.{name}" for join in joins for name in join.table.made.durations)


def joined_schema(joins: list[Join]) -> Schema:
    return {name: kind for join in joins for name, kind in join.offered.items()}


def joined_columns(joins: list[Join]) -> dict[str, JoinedColumn]:
    columns = {}
    for join in joins:
        spec = join.spec
        rows, is_future = spec.rows if isinstance(spec.rows, int) else None, spec.after is not None
        for name in join.offered:
            own = name.partition(".")[2]
            fill = as_kind(spec.fill[own], join.fills[own].type) if own in join.fills else None
            columns[name] = JoinedColumn(spec.rows is not None, rows, is_future, fill)
    return columns


def settle_joins(joins: list[Join], program: Program, used: list[str]) -> list[Join]:
    """The joins with their strategies, each giving those columns and totals that are `used`."""
    graph, settled = program.graph, []
    for join in joins:
        totals = {
            name: (graph[position].op, column.partition(".")[2])
            for position, name in graph.totals.items()
            if name in used and (column := graph.columns([position])[0]) in join.offered
        }
        columns = {name: name.partition(".")[2] for name in used if name in join.offered}
        settled.append(replace(join, columns=columns, totals=totals))
    tables = {
        table: _settled(table, [join for join in settled if join.table is table])
        for table in dict.fromkeys(join.table for join in settled)
    }
    return [replace(join, table=tables[join.table]) for join in settled]


def _settled(table: JoinTable, joins: list[Join]) -> JoinTable:
    used = [name for join in joins for name in join.right_columns]
    made = table.made if table.is_source else table.made.using(used)
    return replace(table, made=made, is_loaded=_fits_in_memory(table, joins), inputs=())


def _fits_in_memory(table: JoinTable, joins: list[Join]) -> bool:
    """Whether the table is small both in its files and once its joins have decoded it."""
    if table.size > LOADED_BYTES or table.made.steps:  # What steps make may have any size.
        return False
    source, inputs = table.source, list(table.inputs)
    # The size of a column of plain numbers tells the rows. That of text overestimates them.
    kinds = {
        name: source.schema[name] for name in joins[0].right_columns if name not in source.derived
    }
    kinds = kinds or source.schema
    counted = min(kinds, key=lambda name: (kinds[name].is_list, kinds[name].dtype == "bytes"))
    with reading_table(table.made.place):
        values = source.decoded_bytes(inputs, [counted]) // kinds[counted].numpy.itemsize
        size = sum(source.decoded_bytes(inputs, join.carried) for join in joins if join.carried)
    rows = values // kinds[counted].width
    # A missing tensor takes no room in its file, and all of it in a column.
    size = max(size, rows * sum(fixed_bytes(join.carried.values()) for join in joins))
    row_bytes = sum(_ROW_BYTES + _WORD_BYTES * sum(join.summed.values()) for join in joins)
    return size + rows * row_bytes <= _SORTED_BYTES


def _join(
    at: SpecKeys, spec: JoinSpec, whole: Spec, left_table: SteppedTable, table: JoinTable
) -> Join:
    name, left, right = str(at[-1]), left_table.source.schema, table.source.schema
    for column in (column for column in left if column.startswith(f"{name}.")):
        raise SpecError(f"the source has a column {column!r} already; rename the join")
    _check_direction(spec, table, whole)
    rules = rules_of(
        name,
        spec,
        left,
        right,
        holds_left_rows=_finds_left_rows(spec, left_table, table),
        right_filter=_filter(spec, whole, right),
        max_row_bytes=MAX_RECORD_BYTES,
    )
    return Join(**vars(rules), at=at, table=table)


def _finds_left_rows(spec: JoinSpec, left: SteppedTable, right: JoinTable) -> bool:
    """Whether matching can know a left row among the right ones, by its id."""
    if not right.holds_left_rows:
        return False
    tables = left, right.made
    has_same_ids = right.is_source or not any(table.is_renumbered for table in tables)
    is_exploded = any(table.is_exploded for table in tables)
    if spec.ties and (is_exploded or not has_same_ids):
        message = "after `explode` or `group`, a row has no place of its own in the files"
        raise SpecError(f"{message}; leave `ties` out", ("ties",))
    is_grouped_apart = not right.is_source and any(table.has("group") for table in tables)
    if is_exploded and not is_grouped_apart and spec.time and spec.time[0] != spec.time[1]:
        raise SpecError(
            "with two time columns, the parts of an exploded row could match each other; "
            "compare one time column with itself, or join in a step before `explode`",
            (str(spec.direction),),
        )
    return has_same_ids and not is_exploded


def _check_direction(spec: JoinSpec, table: JoinTable, whole: Spec) -> None:
    if spec.ties and not table.holds_left_rows:
        raise SpecError("only the source's own rows have a place in its input", ("ties",))
    if spec.after and whole.preprocessing_fn:
        raise SpecError(
            "a preprocessing_fn cannot be followed, so it could leak the future into a feature; "
            "write it as `features`",
            ("after",),
        )


def _filter(spec: JoinSpec, whole: Spec, schema: Schema) -> Program:
    # Without a feature, all columns would pass through, and so count in the program's digest.
    unused = {next((name for name in schema if "*" not in name), "_"): "0"}
    rows = RowsSpec(filter=spec.filter, features=unused, functions=whole.functions)
    lines = partial(read_lines, whole.folder)
    program = compile_program(rows, schema, read_lines=lines, folder=whole.folder)
    if program.analyzers:
        raise SpecError("this cannot use a statistic, since joins come first", ("filter",))
    return program
