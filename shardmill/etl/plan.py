"""A spec checked against its inputs: all that is known before any row is processed."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from importlib import import_module
from typing import Any, Protocol

from shardmill.core.columns import Column
from shardmill.core.errors import DataError, SpecError, did_you_mean
from shardmill.core.rows import TRAIN, Rows
from shardmill.core.schema import Schema
from shardmill.dataset.commit.store import stored_manifest
from shardmill.dataset.fitted import Fitted, FittedStep, fitted_folder
from shardmill.dataset.held_out import check_held_out
from shardmill.etl.earlier_fit import guard_keys, moved_keys, retyped_columns, with_earlier_fit
from shardmill.etl.fitted_steps import check_named_in_steps, check_written_steps, fitted_steps
from shardmill.etl.join.planning import (
    joined_columns,
    joined_durations,
    joined_schema,
    settle_joins,
)
from shardmill.etl.join.tables import Join, Joining, using_tables
from shardmill.etl.spec_files import read_lines
from shardmill.etl.steps.data import open_source
from shardmill.etl.steps.planning import (
    Stage,
    TablePlanner,
    check_names_are_new,
    stages_of,
    with_joined_tables,
)
from shardmill.etl.steps.step import PARENT
from shardmill.etl.steps.table import SOURCE, SteppedTable
from shardmill.etl.steps.tracing import check_splits, row_identity, trace, window_overlaps
from shardmill.io.formats.format import Input
from shardmill.io.formats.tfrecord.framing import MAX_RECORD_BYTES
from shardmill.io.sources.source import Source
from shardmill.spec.section import check_split_name
from shardmill.spec.whole import Spec
from shardmill.transforms.compiler import check_labels, compile_program
from shardmill.transforms.join_guards import check_labels_stay_out
from shardmill.transforms.lineage import ColumnOrigin
from shardmill.transforms.matching.rules import MATCHED
from shardmill.transforms.own.digest import CodeFiles
from shardmill.transforms.program import Program
from shardmill.transforms.refit import Refit, check_widths_stay
from shardmill.transforms.row_samples import RowSampler
from shardmill.transforms.splits import CutPoints
from shardmill.transforms.traced_function import TracedFunction, TracedLabelStatistic
from shardmill.transforms.window_overlaps import WindowOverlaps

_TASKS_PER_TABLE = 10**7  # So that the quarantine files of each pass have numbers of their own.

_EXPRESSIONS = {"features", "artifacts", "labels", "preprocessing_fn"}


class Preprocessor(Protocol):
    """A transform with a fit of its own, applied to the program's features. Workers get a copy."""

    @property
    def digest(self) -> str:
        """A digest of the preprocessor's own code."""

    @property
    def files(self) -> CodeFiles | None:
        """The modules and data that the code depends on."""

    @property
    def features(self) -> tuple[str, ...]: ...

    @property
    def columns(self) -> frozenset[str]:
        """The input columns that the preprocessor reads."""

    @property
    def traced(self) -> TracedFunction | None:
        """What each output is computed from. An old fit does not tell."""

    def batches(self, rows: Rows) -> Iterator[Any]:
        """The rows as `fit` takes them."""

    def fit(self, train: Any, folder: str, scratch: str) -> Any:
        """Fit on a PCollection of batches, and save into `folder`.

        Returns a PCollection that is complete once all is saved.
        """

    def apply(self, rows: Rows, folder: str) -> dict[str, Column]:
        """Transform a batch, which may have no rows, with the fit in `folder`."""

    def explain(self, error: BaseException) -> BaseException:
        """A pipeline's failure, in the user's terms if it came from `fit`."""


@dataclass(frozen=True, eq=False)
class Plan:
    """A spec, its source and its program.

    Workers get a copy, so a plan holds neither the list of inputs nor any statistic.
    """

    spec: Spec
    table: SteppedTable  # The source.
    program: Program
    split_names: tuple[str, ...]
    phases: list[list[int]]  # The analyzers that each pass over the data fits.
    earlier_fit: str | None = None  # The folder of the fitted state that is reused.
    preprocessor: Preprocessor | None = None
    needs_train: bool = True  # False if an earlier fit stands even when train is empty.
    joins: list[Join] = field(default_factory=list)
    join_inputs: dict[str, list[Input]] = field(default_factory=dict)  # Workers' copies lack them.
    cut_points: CutPoints | None = None  # The earlier fit's, if its split is the same.
    moved_keys: dict[str, str] = field(default_factory=dict)  # See `earlier_fit.moved_keys`.
    origins: Mapping[str, ColumnOrigin] = field(
        default_factory=dict
    )  # Where each column comes from.
    fitted_steps: list[FittedStep] = field(default_factory=list)
    sampler: RowSampler | None = None  # For a job with `target_encode`.
    windows: WindowOverlaps | None = None
    # Those of a `preprocessing_fn` that this run fits.
    traced_statistics: list[TracedLabelStatistic] = field(default_factory=list)

    @property
    def ranks_keys(self) -> bool:
        """True if this run must find the cut points of an exact split."""
        return bool(self.program.ranking_digest) and not self.cut_points

    @property
    def source(self) -> Source:
        """The source, as its steps leave it."""
        return self.table.source

    @cached_property
    def tables(self) -> list[SteppedTable]:
        """Every table that has files, after those that its steps join."""
        return list(with_joined_tables(self.table, self.joins))

    @cached_property
    def stages(self) -> list[Stage]:
        """The passes that run the steps of all tables, in order."""
        is_whole = self.program.uses_whole_rows
        return [
            stage
            for table in self.tables
            for stage in stages_of(table, uses_whole_rows=is_whole and table is self.table)
        ]

    @cached_property
    def joining(self) -> Joining:
        """The spec's own joins."""
        return Joining("", self.table, self.joins, self.source_columns(self.columns))

    @cached_property
    def joinings(self) -> list[Joining]:
        """The joins of each step, and then the spec's own, in the order in which they run."""
        return [step.joining for stage in self.stages for step in stage.join_steps] + [self.joining]

    @property
    def all_joins(self) -> list[Join]:
        return [join for joining in self.joinings for join in joining.joins]

    @property
    def step_programs(self) -> list[Program]:
        steps = (step for stage in self.stages for step in stage.steps)
        return [program for step in steps for program in step.programs]

    @property
    def stepped_columns(self) -> dict[str, str]:
        """The types of the files' columns that steps read, as `Spec.expecting` takes them."""
        reads = [(table, table.steps[0].reads) for table in self.tables if table.steps]
        for join in (join for joining in self.joinings[:-1] for join in joining.joins):
            if not join.table.made.steps:
                reads.append((join.table.made, join.right_columns))
        declared = {}
        for table, names in reads:
            kinds = {name: table.files.schema[name] for name in sorted(names)}
            for name, kind in table.files.format.spec.as_declared(kinds).items():
                declared[f"{table.name}.{name}" if table.name else name] = kind
        return declared

    def quarantine_number(self, reader: str, task: int) -> int:
        """The number of a task's file of bad records. `reader` is a join or a staged table."""
        readers = [join.key for join in (*self.joins, *self.all_joins)]
        readers += [stage.made.result for stage in self.stages]
        return (1 + readers.index(reader)) * _TASKS_PER_TABLE + task

    @property
    def apply_columns(self) -> list[str]:
        matched = [MATCHED + join.name for join in self.joins]
        return [
            *self.program.apply_columns,
            *matched,
            *(self.sampler.columns if self.sampler else []),
            *([PARENT] if self.table.is_exploded else []),
        ]

    @property
    def columns(self) -> list[str]:
        """The input columns that any pass needs, once rows are filtered and split."""
        analyzers = [position for phase in self.phases for position in phase]
        return list(dict.fromkeys([*self.apply_columns, *self.program.fit_columns(analyzers)]))

    def source_columns(self, names: Iterable[str]) -> list[str]:
        """The source columns that joining, filtering and splitting rows need, and `names`."""
        wanted = [*self.program.selection_columns, *names]
        for join in self.joins:
            wanted += join.left_columns
            if join.table.is_source and self.spec.on_error == "quarantine":
                wanted += join.right_columns  # A record is good or bad on both sides of the join.
        readable = self.source.readable
        return [name for name in dict.fromkeys(wanted) if name in readable]

    def refit(self, earlier: Fitted) -> Refit:
        """The statistics that this run keeps, extends or replaces of the fit in `earlier_fit`."""
        return Refit(self.program, earlier.program, earlier.tables, self.spec.refit)

    @property
    def expressions(self) -> dict[str, Any]:
        """The keys that a later run with `fitted` inherits, and the joins that it must repeat."""
        joins = {"joins": list(self.spec.join)} if self.spec.join else {}
        return self.spec.model_dump(include=_EXPRESSIONS) | joins


def make_plan(spec: Spec, own_fit: Fitted | None = None) -> tuple[Plan, list[Input]]:
    """Check a spec, which has absolute paths, against its inputs.

    Args:
        own_fit: The fit that an earlier run of this very spec made. Only its graph is reused.
    """
    folder = earlier = None
    if spec.fitted:
        try:
            earlier = Fitted.load(folder := fitted_folder(spec.fitted))
        except DataError as error:
            raise SpecError(str(error), ("fitted",)) from None
        spec = with_earlier_fit(spec, earlier)
        check_written_steps(spec, earlier.steps)
    stored = own_fit or earlier
    table, inputs, joins, join_inputs = _open_tables(spec, stored)
    schema = table.source.schema | joined_schema(joins)
    if stored and (retyped := retyped_columns(stored.program.inputs, schema)):
        spec = spec.expecting(spec.as_declared(retyped))
        table, inputs, joins, join_inputs = _open_tables(spec, stored)
        schema = table.source.schema | joined_schema(joins)
    source, steps = table.source, fitted_steps(spec, table, joins)
    lineage = trace(spec, table, joins, {SOURCE: inputs, **join_inputs})
    if earlier:
        check_named_in_steps(steps, earlier.steps)
    with using_tables(spec):
        program = compile_program(
            spec,
            schema,
            read_lines=partial(read_lines, spec.folder),
            folder=spec.folder,
            derived=source.derived,
            durations=table.durations | joined_durations(joins),
            joined=joined_columns(joins),
            identity=row_identity(spec, table, lineage),
            earlier=stored.program if stored else None,
            earlier_features=stored.expressions.get("features") if stored else None,
            max_row_bytes=None if spec.preprocessing_fn else MAX_RECORD_BYTES,
        )
    if stored:
        readers = [(f"{join.name}.", join.table.made.files.format) for join in joins]
        guard_keys(program, stored, [("", table.files.format), *readers])
    if spec.refit:
        check_widths_stay(program)
    refit = earlier and Refit(program, earlier.program, earlier.tables, spec.refit)
    phases = program.phases(refit.kept if refit else ())
    check_splits(spec, program, inputs)
    names = spec.split.names if spec.split else _given_splits(spec, inputs)
    seen = (program.graph[at].sees for at in (refit.afresh if refit else program.analyzers))
    fits_on_train = any(sees and sees.splits == TRAIN for sees in seen)
    if TRAIN not in names and (fits_on_train or (spec.preprocessing_fn and not earlier)):
        message = f"statistics are fitted on a split named train, and there are only {names}"
        raise SpecError(message, ("split",) if spec.split else ("source",))
    for name in spec.output.shards if isinstance(spec.output.shards, dict) else ():
        if name not in names:
            message = f"no such split; {did_you_mean(name, names)}"
            raise SpecError(message, ("output", "shards", name))
    preprocessor = _load_preprocessor(spec, schema, folder)
    features, traced = list(program.features), preprocessor.traced if preprocessor else None
    if preprocessor:
        check_names_are_new(table, preprocessor.columns)
        unread = joined_schema(joins).keys() - preprocessor.columns
        kept = {name: at for name, at in program.features.items() if name not in unread}
        copies = traced.copies if traced else {}
        dtypes = {name: schema[column].dtype for name, column in copies.items()}
        program = replace(program, features=kept, computed_dtypes=dtypes)
        features = [*preprocessor.features, *(program.features.keys() - program.inputs.keys())]
    check_labels(program.labels, features)
    check_labels_stay_out(traced.as_program(program) if traced else program, lineage.columns)
    needs_train = fits_on_train or not earlier
    cuts = earlier.cut_points if earlier else None
    plan = Plan(
        spec,
        table,
        program,
        names,
        phases,
        folder,
        preprocessor,
        needs_train,
        join_inputs=join_inputs,
        origins=lineage.columns,
        fitted_steps=steps,
        traced_statistics=(
            traced.label_statistics(program, lineage.columns) if traced and not earlier else []
        ),
        windows=window_overlaps(spec, table, program, lineage),
        sampler=RowSampler.of(
            program,
            source.schema.keys() - table.files.derived,
            earlier.program if earlier and spec.refit != "all" else None,
        ),
        cut_points=cuts if cuts and cuts.split == program.ranking_digest else None,
        moved_keys=moved_keys(program, stored, _conversions(source, joins)) if stored else {},
    )
    used = [*program.selection_columns, *plan.columns]
    plan = replace(plan, joins=settle_joins(joins, program, used))
    as_right = [name for join in plan.joins if join.table.is_source for name in join.right_columns]
    return replace(plan, table=table.using([*plan.source_columns(used), *as_right])), inputs


def _open_tables(
    spec: Spec, stored: Fitted | None
) -> tuple[SteppedTable, list[Input], list[Join], dict[str, list[Input]]]:
    """The source and its inputs, the spec's joins, and the inputs of all other tables."""
    planner = TablePlanner(spec, stored.steps if stored else ())
    at = ("source",)
    table = planner.table(at, *open_source(spec.in_job(spec.source), at))
    joins = planner.joins(spec.join, (), table)
    return table, planner.inputs.pop(SOURCE), joins, planner.inputs


def _conversions(source: Source, joins: list[Join]) -> dict[str, str]:
    """`Source.conversions` of all tables, by the names that expressions use."""
    joined = {
        f"{join.name}.{name}": kind
        for join in joins
        for name, kind in join.table.source.conversions.items()
    }
    return {**source.conversions, **joined}


def _load_preprocessor(spec: Spec, schema: Schema, earlier_fit: str | None) -> Preprocessor | None:
    if not spec.preprocessing_fn:
        return None
    try:
        bridge = import_module("shardmill.tft.preprocessor")
    except ModuleNotFoundError as error:
        message = f"it needs {error.name}; install shardmill with its `tft` extra"
        raise SpecError(message, ("preprocessing_fn",)) from None
    if earlier_fit:
        return bridge.reuse(earlier_fit, schema)
    return bridge.load(spec.preprocessing_fn, schema, spec.folder)


def _given_splits(spec: Spec, inputs: list[Input]) -> tuple[str, ...]:
    of_inputs = (source.split or TRAIN for source in inputs)
    names = tuple(dict.fromkeys([*spec.source.splits, *of_inputs]))
    # A dataset that is the source hands on its splits.
    shards = (source.path for source in inputs if source.stored and source.split)
    for dataset in () if spec.source.splits else {path.rsplit("/", 2)[0] for path in shards}:
        if manifest := stored_manifest(dataset):
            for name in names:
                check_held_out(manifest, name, "give this spec a `split` of its own")
    try:
        return tuple(map(check_split_name, names))
    except ValueError as error:
        raise SpecError(str(error), ("source",)) from None
