"""The guards against leaks that need a run's inputs, its statistics or an earlier fit's rows."""

import math
from collections.abc import Callable, Collection, Sequence

import numpy as np

from shardmill.core.rows import TRAIN, Rows
from shardmill.core.schema import ROW_ID
from shardmill.dataset.commit.rules import Intent
from shardmill.dataset.commit.store import stored_manifest
from shardmill.dataset.fitted import Fitted
from shardmill.etl.counts import RowCounts
from shardmill.etl.fit.fitted_rows import FittedRows, RunRows
from shardmill.etl.job import Job
from shardmill.etl.plan import Plan
from shardmill.etl.steps.step import PARENT
from shardmill.io.formats.format import Input
from shardmill.transforms.expressions.graph import Tables
from shardmill.transforms.listed_values import absent_keys
from shardmill.transforms.review import (
    allows_scalers,
    check_rows_per_key,
    check_rows_per_new_key,
    label_statistics,
)
from shardmill.transforms.row_samples import SAMPLED_GROUPS, RowSamples, fold_sums

_APPENDED_GROUPS = 256  # A fit keeps a sample of each run that grew it, so those are smaller.


def check_folds(plan: Plan, inputs: Sequence[Input], intent: Intent) -> None:
    """Refuse a run that would encode rows of the fit that it reuses from their own labels."""
    if plan.earlier_fit and (reused := _reused_fold_sums(plan)):
        graph = plan.program.graph
        folds = graph.columns([graph[position].inputs[1] for position in reused], in_job=True)
        partition = intent.append if intent.reused_fit else None
        now = RunRows.of(plan.spec.source, plan.spec.split, inputs, partition)
        FittedRows.of_fit(plan.earlier_fit).check_folds_hold(now, bool({ROW_ID, PARENT} & {*folds}))


def check_rows_are_new(plan: Plan, intent: Intent, samples: RowSamples) -> None:
    """Refuse what `check_folds` does, where only the content shows that the rows are the fit's."""
    if plan.earlier_fit and _reused_fold_sums(plan):
        FittedRows.of_fit(plan.earlier_fit).check_rows_are_new(samples, bool(intent.reused_fit))


def note_for_guards(plan: Plan, rows: Rows, counts: RowCounts) -> None:
    """Add to the counts what the guards must know of a batch that is written."""
    if plan.sampler:
        plan.sampler.sample(rows, counts.samples, rows.columns.get(PARENT))
    for statistic in plan.traced_statistics:
        statistic.sample(rows, counts.samples)
    if PARENT in rows.columns:  # A row's parts are neighbours.
        parents = rows.columns[PARENT].values[rows.in_split(TRAIN)]
        counts.train_parents += int(np.count_nonzero(np.diff(parents))) + 1 if len(parents) else 0


def check_label_statistics(
    plan: Plan,
    intent: Intent,
    load_tables: Callable[[], Tables],
    train_rows: int,
    counts: RowCounts,
) -> None:
    """Refuse a statistic of a label that has few rows for each key."""
    statistics = label_statistics(plan.program, plan.origins)
    if not (statistics or plan.traced_statistics):
        return

    def share_of(keys: list[str]) -> float:
        """The parts of a row count as one, unless they differ in their key."""
        is_key_of_parts = any(plan.origins[name].items for name in keys)
        parents = counts.train_parents
        return parents / train_rows if parents and not is_key_of_parts else 1

    program, split, tables, known = plan.program, plan.spec.split, load_tables(), _known(plan)
    fitted_now = {position for phase in plan.phases for position in phase}
    # An append may bring only some of the dataset's splits.
    stored = stored_manifest(plan.spec.output.path) if intent.reused_fit else None
    split_names = {*plan.split_names, *(stored.split_names if stored else ())}
    is_forecast = allows_scalers(split, split_names != {TRAIN})
    # Such a run holds nothing out. It only applies a fit whose own split was judged.
    only_applies = not split and not intent.reused_fit
    for traced in plan.traced_statistics:
        if not (traced.is_scaler and is_forecast):
            traced.check(counts.samples, train_rows, share_of(traced.keys))
    for statistic in statistics:
        position = statistic.position
        if statistic.is_scaler and (is_forecast or (only_applies and position not in fitted_now)):
            continue
        rows: float = train_rows if position in fitted_now else 0
        if position in known and plan.earlier_fit:
            earlier_rows = FittedRows.of_fit(plan.earlier_fit).train_rows
            rows += math.inf if earlier_rows is None else earlier_rows
        node = program.graph[position]
        share = share_of(program.columns(node.analyzer.per(node.inputs)))
        check_rows_per_key(program, statistic, tables, rows * share)
        if position in known:
            check_rows_per_new_key(program, statistic, tables, known[position], train_rows * share)


def unmet_keys(plan: Plan, intent: Intent, marks: Collection[str]) -> dict[str, list[object]]:
    """The keys under `split.groups` that neither this run has met, nor the dataset in `fitted`."""
    absent = absent_keys(plan.program, marks)
    if not (absent and plan.spec.fitted) or intent.reused_fit:
        return absent
    met = []
    if manifest := stored_manifest(plan.spec.fitted):
        for split, keys in manifest.spec.get("split", {}).get("groups", {}).items():
            met += [key for key in keys if key not in manifest.absent_keys.get(split, ())]
    unmet = {split: [key for key in keys if key not in met] for split, keys in absent.items()}
    return {split: keys for split, keys in unmet.items() if keys}


def record_rows(job: Job, train_rows: int, samples: RowSamples) -> None:
    """Leave with the run's fit what the guards of later runs need."""
    plan, intent = job.plan, job.destination.intent
    sums, statistics = fold_sums(plan.program), label_statistics(plan.program, plan.origins)
    if not (sums or statistics) or (intent.reused_fit and not plan.spec.refit):
        return
    record = FittedRows()
    if plan.earlier_fit and plan.spec.refit != "all":
        record = FittedRows.of_fit(plan.earlier_fit)
        if not _reused_fold_sums(plan):
            record.runs = []
        for run in record.runs:
            run.partition = run.partition if intent.reused_fit else None
    if record.train_rows is not None and (plan.spec.refit or not plan.earlier_fit):
        record.train_rows += train_rows
    if _holds_new_labels(job):
        run = RunRows.of(plan.spec.source, plan.spec.split, job.inputs(), intent.partition)
        size = _APPENDED_GROUPS if record.runs else SAMPLED_GROUPS
        record.runs.append(run.with_content({way: samples[way].cut(size) for way in samples}))
    record.save_with_fit(job.fitted_folder)


def _holds_new_labels(job: Job) -> bool:
    """Whether the run has added to the sums of a `target_encode`. Known keys keep theirs."""
    known, tables = _known(job.plan), job.statistics.all()
    return any(
        at not in known or tables[at].values["count"].sum() != known[at].values["count"].sum()
        for at in fold_sums(job.plan.program)
    )


def _reused_fold_sums(plan: Plan) -> list[int]:
    sums = fold_sums(plan.program)
    known = _known(plan) if sums else {}
    return [position for position in sums if position in known]


def _known(plan: Plan) -> Tables:
    """The tables of the earlier fit that this run keeps or extends."""
    if not plan.earlier_fit or plan.spec.refit == "all":
        return {}
    return plan.refit(Fitted.load(plan.earlier_fit)).known
