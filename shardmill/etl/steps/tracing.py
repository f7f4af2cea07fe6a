"""Follows a job's columns through its steps and joins, and refuses the steps that would leak."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from shardmill.core.errors import SpecError
from shardmill.etl.join.tables import Join
from shardmill.etl.steps.join_step import JoinStep
from shardmill.etl.steps.step import PARENT
from shardmill.etl.steps.table import SteppedTable
from shardmill.io.formats.format import Input
from shardmill.io.storage import files
from shardmill.spec.whole import Spec
from shardmill.transforms.compiler import RowIdentity
from shardmill.transforms.join_guards import TracedJoin
from shardmill.transforms.lineage import SOURCE, FileColumn, Lineage
from shardmill.transforms.program import Program
from shardmill.transforms.splits import is_hashed
from shardmill.transforms.window_overlaps import WindowOverlaps

TableInputs = Mapping[str, Sequence[Input]]


def trace(spec: Spec, table: SteppedTable, joins: Sequence[Join], inputs: TableInputs) -> Lineage:
    """The lineage of the columns that a job's expressions can name. A leaking join is refused.

    Args:
        inputs: By name, the files of every table. Any of them may be the source's.
    """
    paths = {
        name: {files.real_file(item.path) for item in listed}
        for name, listed in inputs.items()
        if "steps." in name or name == SOURCE  # The spec's own joins have compared their files.
    }
    sharing = {name for name in paths if not paths[name].isdisjoint(paths[SOURCE])}
    tracer = _Tracer(spec, sharing)
    return tracer.joined(tracer.table(table, SOURCE), joins)


@dataclass(frozen=True)
class _Tracer:
    spec: Spec
    sharing: set[str]  # The tables of steps that read some of the source's files.

    def table(self, table: SteppedTable, files_name: str) -> Lineage:
        lineage = Lineage.of_files(files_name, table.files.schema)
        for step in table.steps:
            if isinstance(step, JoinStep):
                lineage = self.joined(lineage, step.joins)
            elif step.spec.group:
                lineage = lineage.grouped(step.spec.group, *step.programs)
            elif step.spec.explode:
                lineage = lineage.exploded(step.spec.explode)
            elif step.spec.filter:
                lineage = lineage.filtered(*step.programs)
            else:
                lineage = lineage.computing(*step.programs)
        return lineage

    def joined(self, left: Lineage, joins: Sequence[Join]) -> Lineage:
        """The lineage with the columns of joins that stand side by side."""
        lineage, spec = left, self.spec
        for join in joins:
            made, copy, right = join.table.made, join.table.source_copy, left
            if join.spec.has_table:
                files_name = left.files if join.table.holds_left_rows or copy else made.name
                right = self.table(made, SOURCE if made.name in self.sharing else files_name)
            traced = TracedJoin(join.at, join, left, right, copy)
            traced.check(has_labels=bool(spec.labels))
            lineage = lineage.adding(traced.origins())
        return lineage


def row_identity(spec: Spec, table: SteppedTable, lineage: Lineage) -> RowIdentity:
    """What tells the source's rows apart, for splits and folds."""
    if not (steps := spec.source.steps):
        return RowIdentity()
    names = [name for name in table.files.schema if name not in table.files.derived]
    content = {name: (name, 0) for name in names}
    is_grouped = False
    for number, step in enumerate(steps):
        if group := step.group:
            is_grouped = True
            content = {name: (name, number + 1) for name in [*group.by, group.time] if name}
    hashed = {}
    if not table.is_exploded:  # Such rows are never split by content.
        hashed = {name: table.name_of(*column) for name, column in content.items()}
    # A group's number changes with the other groups, but its keys and time do not.
    folded = [PARENT] if table.is_exploded else sorted(hashed.values()) if is_grouped else []
    readable = table.source.readable
    return RowIdentity(
        content=hashed,
        folded=folded,
        parts=[name for name, origin in lineage.columns.items() if origin.items],
        hidden={
            name: readable[name]
            for name in [*hashed.values(), *folded]
            if name not in lineage.columns
        },
    )


def window_overlaps(
    spec: Spec, table: SteppedTable, program: Program, lineage: Lineage
) -> WindowOverlaps | None:
    """The source's windows, if they overlap and the split may change within a file."""
    splitter, window = program.splitter, spec.source.window
    if not (splitter and window and (window.stride or window.size) < window.size):
        return None
    deciding = [*splitter.keys.values(), *(claim.node for claim in splitter.claims)]
    deciding += [] if splitter.stratum is None else [splitter.stratum]
    of_paths = {FileColumn(SOURCE, name) for name in table.files.derived}
    origins = [lineage.columns.get(name) for name in program.columns(deciding)]
    is_by_path = all(origin and origin.inputs <= of_paths for origin in origins)
    if is_by_path or len(splitter.spec.names) < 2:
        return None
    advice = (
        "set `split.by` to what tells the recordings apart, such as `subject` with "
        "`source.pattern: '{subject}.csv'`, or leave `stride` out"
    )
    if splitter.hashes_content:
        cause = "a split by content would put val's rows in train too"
        raise SpecError(f"overlapping windows share rows, so {cause}; {advice}", ("split",))
    if table.has("group"):
        cause = "after `group` only a column from the files' paths can split them"
        raise SpecError(f"overlapping windows share rows, so {cause}; {advice}", ("split",))
    return WindowOverlaps(program, window.size, PARENT if table.is_exploded else None)


def check_splits(spec: Spec, program: Program, inputs: Sequence[Input]) -> None:
    """Refuse a split that would put what came from one row, or one key, on both sides."""
    splitter = program.splitter
    is_by_content = splitter and is_hashed(splitter.spec) and not splitter.spec.by
    reshaping = [step for step in spec.source.steps if step.explode or step.group]
    if is_by_content and reshaping and reshaping[-1].explode:
        raise SpecError(
            "after `explode`, a split by hash would put the parts of one row in train and in val; "
            "set `split.by` to the columns that tell the rows apart before they are exploded",
            ("split",),
        )
    given = sorted({item.split for item in inputs if item.split})
    for number, step in enumerate(spec.source.steps):
        if step.group and given and not spec.split:
            raise SpecError(
                f"the files come in splits ({', '.join(given)}), and a group may hold rows of "
                "several; give the spec a `split`, which then takes their place",
                ("source", "steps", number, "group"),
            )
