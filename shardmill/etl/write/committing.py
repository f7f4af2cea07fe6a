"""The end of a run: its fitted state, its manifest, and the commit."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import shardmill
from shardmill.core import locations
from shardmill.core.errors import ShardmillError
from shardmill.dataset.commit import Destination
from shardmill.dataset.fitted import Fitted
from shardmill.dataset.manifest import (
    BASE_PARTITION,
    Accounting,
    CheckResult,
    FitChange,
    InputProfile,
    JoinRows,
    Manifest,
    Partition,
    Shard,
    SplitFiles,
    StepRows,
)
from shardmill.dataset.upgrade import STATE
from shardmill.etl.counts import RowCounts
from shardmill.etl.job import Job
from shardmill.etl.plan import Plan
from shardmill.etl.write.checks import check_results
from shardmill.etl.write.served_joins import served_joins
from shardmill.etl.write.shards import Totals, layout_of, settled_totals
from shardmill.io.storage import files
from shardmill.io.storage.files import File
from shardmill.spec.output import OutputSpec
from shardmill.transforms.expressions.graph import Tables
from shardmill.transforms.refit import Refit


def commit_job(job: Job, written: Iterable[list[Shard]]) -> None:
    plan, totals = job.plan, settled_totals(job.exchange)
    if plan.earlier_fit and plan.preprocessor:
        _copy_preprocessor(plan.earlier_fit, job.fitted_folder)
    # The fit whose statistics, and so whose profile, are those of an earlier run's rows.
    kept = None if plan.spec.refit == "all" else plan.earlier_fit
    if profile := InputProfile.of_fit(kept) if kept else totals.counts.profile(for_fit=True):
        profile.save_with_fit(job.fitted_folder)
    tables, inputs, fitted = job.statistics.all(), job.inputs(), _fit_of(job, totals.counts)
    intent, earlier = job.destination.intent, job.statistics.earlier
    if intent.extends_fit and intent.reused_fit and earlier and plan.earlier_fit:
        fitted.save_history(job.fitted_folder, earlier, plan.earlier_fit)
    commit(
        job.destination,
        plan.spec.output,
        totals,
        written,
        fitted,
        spec=plan.spec.model_dump(mode="json", exclude_defaults=True),
        inputs=[file for source in inputs for file in source.files],
        passed_over=plan.table.files.passed_over,
        fingerprint=job.fingerprint or job.once("fingerprint"),
        checks=check_results(plan, tables, totals.counts, job.inputs(plan.table.result)),
        refit=fit_changes(job.statistics.refit, tables),
        joins=join_rows(job, totals),
        steps=step_rows(plan, _step_counts(job)),
        saved_tables=job.statistics.added_to_fit,
    )


def commit(
    destination: Destination,
    output: OutputSpec,
    totals: Totals,
    written: Iterable[list[Shard]],
    fitted: Fitted | None,
    *,
    spec: dict[str, Any],
    inputs: Sequence[File] = (),
    passed_over: dict[str, int] | None = None,
    fingerprint: str = "",
    checks: Sequence[CheckResult] = (),
    refit: dict[str, FitChange] | None = None,
    joins: dict[str, JoinRows] | None = None,
    steps: dict[str, StepRows] | None = None,
    saved_tables: Collection[int] = (),
) -> None:
    """Save the fit beside the staged shards, and make them the dataset."""
    shards = sorted(
        (shard for of_writer in written for shard in of_writer), key=lambda shard: shard.path
    )
    splits = {name: _split_files(totals, name, shards) for name in totals.census.splits}
    version = f"shardmill {shardmill.__version__}"
    partition = Partition(
        run=destination.run,
        written_by=version,
        fingerprint=fingerprint,
        inputs=list(inputs),
        passed_over=passed_over or {},
        rows=_accounting(totals.counts, splits),
        splits=splits,
        utf8=totals.census.utf8,
        joins=joins or {},
        steps=steps or {},
        quarantine=sorted(totals.counts.quarantine),
        profile=totals.counts.profile(),
        checks=list(checks),
        refit=refit or {},
        where=spec.get("split", {}).get("where", {}),
    )
    for (split, column), extent in sorted(totals.counts.extents.items()):
        partition.extents.setdefault(split, {})[column] = extent
    if fitted:
        fitted.save(locations.join(destination.staging, destination.fitted), saved_tables)
    dtypes = _computed_dtypes(totals, fitted)
    manifest = Manifest(
        written_by=version,
        spec=spec,
        features=totals.census.features,
        labels=list(fitted.program.labels if fitted else ()),
        times=[name for name, dtype in dtypes.items() if dtype == "timestamp"],
        booleans=[name for name, dtype in dtypes.items() if dtype == "bool"],
        compression="gzip" if output.compression == "gzip" else None,
        fitted=destination.fitted if fitted else None,
        absent_keys=totals.counts.absent_keys,
        partitions={BASE_PARTITION: partition},
    )
    destination.commit(manifest)


def fit_changes(refit: Refit | None, tables: Tables) -> dict[str, FitChange]:
    changes = refit.changes(tables) if refit else {}
    return {text: FitChange(**change._asdict()) for text, change in changes.items()}


def _computed_dtypes(totals: Totals, fitted: Fitted | None) -> dict[str, str]:
    """Each feature's dtype before it was written, which makes int64 of booleans and timestamps."""
    given = totals.census.given_dtypes
    written = (name for name, feature in totals.census.features.items() if feature.dtype == "int64")
    computed = fitted.program.computed_dtypes if fitted else {}
    return given | {name: computed[name] for name in written if name in computed}


def _split_files(totals: Totals, name: str, shards: list[Shard]) -> SplitFiles:
    split, unseen = totals.census.splits[name], sorted(totals.counts.unseen.items())
    return SplitFiles(
        shards=[shard for shard in shards if shard.path.startswith(f"{name}/")],
        layout=layout_of(totals.census, name),
        missing=dict(sorted(split.missing.items())),
        nan=dict(sorted(split.nan.items())),
        unseen={expression: rows for (where, expression), rows in unseen if where == name},
    )


def _accounting(counts: RowCounts, splits: dict[str, SplitFiles]) -> Accounting:
    rows = Accounting(
        read=counts.read,
        filtered=counts.filtered,
        rejected=dict(sorted(counts.rejected.items())),
        written={name: split.records for name, split in splits.items()},
    )
    if rows.added != counts.added:
        raise ShardmillError(f"the rows do not add up, so nothing was committed: {rows}")
    return rows


def _fit_of(job: Job, counts: RowCounts) -> Fitted:
    plan, earlier = job.plan, job.statistics.earlier
    program, known = plan.program.without_checks, job.statistics.all()
    tables = {at: known[at] for at in program.analyzers if program.graph[at].analyzer.is_stored}
    optional = frozenset(counts.missing_inputs)
    nan_inputs: frozenset[str] | None = frozenset(counts.nan_inputs)
    if earlier:
        optional |= earlier.optional
        before = earlier.nan_inputs  # An older fit did not record them.
        nan_inputs = None if before is None else before | counts.nan_inputs
    return Fitted(
        program,
        tables,
        plan.expressions,
        optional,
        nan_inputs,
        job.cut_points,
        earlier.misread if earlier else frozenset(),
        joins=served_joins(plan),
        steps=plan.fitted_steps,
        file_types=plan.stepped_columns,
    )


def _copy_preprocessor(source: str, target: str) -> None:
    for file in files.glob(locations.resolve_glob("**", source)):
        if (relative := file.path.removeprefix(source).lstrip("/")) != STATE:
            files.write_bytes(locations.join(target, relative), files.read_bytes(file.path))


def join_rows(job: Job, totals: Totals) -> dict[str, JoinRows]:
    """The manifest's account of each join. The rows of a step are in no split yet."""
    tally, accounts = _step_counts(job), {}
    for joining in job.plan.joinings:
        for join in joining.joins:
            if joining.name:
                rows, matched = (
                    {"all": tally[joining.name, "in"]},
                    {"all": tally[join.key, "matched"]},
                )
            else:
                rows = {name: split.rows for name, split in totals.census.splits.items()}
                matched = {name: totals.counts.matched[name, join.name] for name in rows}
            is_first = join.table.name == join.key
            own = job.scratch.load(f"table-counts-{join.key}") if is_first else RowCounts()
            inputs = job.inputs(join.key) if is_first and not join.table.is_source else []
            accounts[join.key] = JoinRows(
                matched=matched,
                unmatched={name: count - matched[name] for name, count in rows.items()},
                inputs=[file for item in inputs for file in item.files],
                rejected=dict(sorted(own.rejected.items())),
                quarantine=sorted(own.quarantine),
            )
    return accounts


def step_rows(plan: Plan, tally: Counter[tuple[str, str]]) -> dict[str, StepRows]:
    """The manifest's account of each step, from the `RowCounts.steps` of all tables."""
    return {
        step.name: StepRows(rows_in=tally[step.name, "in"], rows_out=tally[step.name, "out"])
        for stage in plan.stages
        for step in stage.steps
    }


def _step_counts(job: Job) -> Counter[tuple[str, str]]:
    tables = (job.with_steps(table, RowCounts()) for table in job.plan.tables)
    return sum((counts.steps for counts in tables), Counter())
