"""`shardmill plan`: the job on a sample, in this process and without writing anything."""

import tempfile
import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial

from shardmill.cli.sampling import SampledTables
from shardmill.cli.summaries import (
    changes_table,
    checks_table,
    first_rows,
    row_accounting,
    steps_table,
)
from shardmill.core.errors import SpecError
from shardmill.core.rows import TRAIN, Rows
from shardmill.dataset.commit.rules import Intent
from shardmill.dataset.commit.store import stored_manifest
from shardmill.dataset.fitted import Fitted
from shardmill.dataset.manifest import Accounting
from shardmill.etl.counts import RowCounts
from shardmill.etl.fit.cut_points import keep_keyed, sample_cut_points
from shardmill.etl.fit.duplicates import digest_rows
from shardmill.etl.fit.leaks import (
    check_folds,
    check_label_statistics,
    check_rows_are_new,
    note_for_guards,
)
from shardmill.etl.identity import plan_run
from shardmill.etl.launch import empty_splits
from shardmill.etl.passes import passes
from shardmill.etl.plan import Plan
from shardmill.etl.read.bad_rows import naming_rows
from shardmill.etl.read.batches import Select, read_pieces, select_rows
from shardmill.etl.spec_files import open_spec
from shardmill.etl.write.checks import check_results
from shardmill.etl.write.committing import fit_changes, step_rows
from shardmill.io.formats.bad_records import fail
from shardmill.io.formats.format import Piece
from shardmill.io.sources.listing import describe_passed_over
from shardmill.io.storage.scratch import Scratch
from shardmill.report.sample import SourceSample
from shardmill.report.text import counted, printable, shorten, size, table
from shardmill.transforms.checks import add_failures, check_rows
from shardmill.transforms.expressions.analyzer import Accumulator
from shardmill.transforms.expressions.graph import Tables
from shardmill.transforms.expressions.table import Table
from shardmill.transforms.listed_values import check_listed_values, without_marks
from shardmill.transforms.refit import Refit

_LISTED, _MATCHES = 12, 100


def show_plan(spec: str, variables: Mapping[str, str], count: int, append: str | None) -> None:
    with (
        open_spec(spec, variables) as opened,
        tempfile.TemporaryDirectory(prefix="shardmill-") as folder,
    ):
        stored = stored_manifest(opened.output.path) if append else None
        plan, inputs, intent = plan_run(opened, stored, append)
        check_folds(plan, inputs, intent)
        refit = plan.refit(Fitted.load(plan.earlier_fit)) if plan.earlier_fit else None
        sampled, counts = SampledTables(plan, inputs, Scratch(folder)), RowCounts()
        sample = sampled.sample(plan.table)
        with naming_rows(plan.source, sample.inputs):
            batches = _read(plan, sample, sampled, counts)
            tables = _fit(plan, refit, batches)
            program = plan.program
            batches = [
                program.filter(rows, program.fitted_filters, tables, counts.filtered)
                for rows in batches
            ]
            preview, _ = program.apply(_preview_rows(plan, batches), tables)
            for rows in batches:
                add_failures(counts.failed_checks, check_rows(program, rows, tables))
                note_for_guards(plan, rows, counts)
        results = check_results(plan, tables, counts, sample.inputs)
        if (
            plan.table.steps and not sample.is_whole
        ):  # Not all that the steps left may have been read.
            accounting = _accounting(plan, batches, counts)
            counts = sampled.with_steps(plan.table, counts)
        else:
            counts = sampled.with_steps(plan.table, counts)
            accounting = _accounting(plan, batches, counts)
        refusal = _refusal(plan, intent, tables, counts, accounting)
        if refusal and sample.is_whole:
            raise refusal
    sizes = [file.size for given in inputs for file in given.files]
    columns = counted(len(plan.table.files.schema), "column")
    print(f"Input: {counted(len(sizes), 'file')}, {size(sum(sizes))}, {columns}")
    if plan.table.files.passed_over:
        print(describe_passed_over(plan.table.files.passed_over))
    print(f"Output: {printable(plan.spec.output.path)}")
    if plan.program.patterns:
        print(f"\nPatterns\n{_patterns(plan.program.patterns)}")
    if plan.all_joins:
        print(f"\nJoins\n{sampled.joins_table()}")
    print(f"\nPhases\n{_phases(plan)}")
    of_sample = "" if sample.is_whole else " on a sample"
    if changes := fit_changes(refit, tables):
        print(f"\nRefit{of_sample}, in tokens or keys\n{changes_table(changes)}")
    elif plan.spec.refit and not (refit or append):
        print("\nRefit: there is no fit to start from; --append NAME plans with the dataset's.")
    if results:
        print(f"\nChecks{of_sample}\n{checks_table(results)}")
    if steps := step_rows(plan, sampled.step_counts):
        print(f"\nSteps{of_sample}\n{steps_table(steps)}")
    print(f"\n{'Rows' if sample.is_whole else 'Rows of a sample'}")
    print(row_accounting(accounting))
    title = "Columns given to preprocessing_fn" if plan.preprocessor else "Output columns"
    if count and len(preview):
        title += " and first rows"
        if plan.phases and not sample.is_whole:
            title += " (statistics are fitted on the sample, so the run's values will differ)"
    print(f"\n{title}\n{first_rows(preview.columns, count)}")
    if plan.preprocessor:
        print(f"\nIt returns {printable(', '.join(plan.preprocessor.features))}")
    for name in sampled.unmatched():
        print(f"\nWarning: the join {name} matched none of these rows; check its keys and times.")
    if refusal:
        print(f"\nThe run is refused if all rows are like this sample: {printable(str(refusal))}.")
    if counts.first_rejected:
        print(f"\nThe first bad record: {printable(counts.first_rejected)}")
    if accounting.written.get(TRAIN) == 0 and plan.needs_train:
        outcome = "the run will fail" if sample.is_whole else "check `filter` and `split`"
        print(f"\nWarning: none of these rows is in train; {outcome}.")
    elif sample.is_whole:
        for warning in empty_splits(plan, accounting.written):
            print(f"\nWarning: {warning}.")


def _refusal(
    plan: Plan, intent: Intent, tables: Tables, counts: RowCounts, accounting: Accounting
) -> SpecError | None:
    """What a run of only these rows would be refused for."""
    try:
        train_rows = accounting.written.get(TRAIN, 0)
        check_label_statistics(plan, intent, lambda: tables, train_rows, counts)
        check_rows_are_new(plan, intent, counts.samples)
        if not plan.earlier_fit and any(accounting.written.values()):
            check_listed_values(plan.program, plan.spec, counts.filtered, bool(intent.append))
    except SpecError as error:
        return error
    return None


def _read(
    plan: Plan, sample: SourceSample, sampled: SampledTables, counts: RowCounts
) -> list[Rows]:
    """The sample's rows, joined, filtered and split."""
    program, cuts = plan.program, plan.cut_points

    def read(names: list[str], select: Select, own: RowCounts) -> list[Rows]:
        def rows_of(piece: Piece) -> Iterator[Rows]:
            reject = fail if plan.spec.on_error == "fail" else own.reject
            return read_pieces(
                plan,
                [piece],
                names,
                own,
                join=partial(sampled.add_joins, plan.joining),
                select=select,
                reject=reject,
                is_preview=True,
            )

        return list(sample.batches(rows_of))

    if plan.ranks_keys:
        names = [*program.selection_columns, *plan.columns]
        cuts = sample_cut_points(plan, read(names, partial(keep_keyed, program), RowCounts()))
    select = partial(select_rows, program, cuts)
    if not (windows := plan.windows):
        return read(plan.columns, select, counts)
    batches = read([*program.selection_columns, *plan.columns], select, counts)
    stretches = windows.settle(windows.stretches([rows]) for rows in batches)
    return [windows.apart(rows, stretches, counts.filtered) for rows in batches]


def _fit(plan: Plan, refit: Refit | None, batches: list[Rows]) -> dict[int, Table]:
    program = plan.program
    tables = dict(refit.kept) if refit else {}
    for phase in plan.phases:
        totals = {at: Accumulator(analyzer) for at, analyzer in program.analyzers_at(phase).items()}
        for rows in (program.no_rows(), *batches):
            if plan.spec.deduplicate and phase == plan.phases[0]:
                summaries = {phase[0]: digest_rows(plan, rows)}
            else:
                summaries = program.summarise(rows, phase, tables)
            for at, summary in summaries.items():
                totals[at].add(summary)
        fitted = {
            at: total.analyzer.arrange(total.analyzer.conclude(total.total()))
            for at, total in totals.items()
        }
        tables |= refit.merge(fitted) if refit else fitted
    return tables


def _preview_rows(plan: Plan, batches: list[Rows]) -> Rows:
    """A batch to show. Train rows come first, since a sample's fit lacks many keys of others."""
    train = (rows.keep(rows.in_split(TRAIN)) for rows in batches)
    return next(filter(len, train), None) or next(filter(len, batches), plan.program.no_rows())


def _patterns(matches: Mapping[str, list[str]]) -> str:
    lines = []
    for pattern, names in matches.items():
        shown = names if len(names) <= _MATCHES else [*names[: _MATCHES - 1], "...", names[-1]]
        first, *more = textwrap.wrap(printable(", ".join(shown)), 70, break_on_hyphens=False)
        lines.append((f"cols({pattern!r})", counted(len(names), "column"), first))
        lines += [("", "", line) for line in more]
    return table(lines, "<><")


def _phases(plan: Plan) -> str:
    lines = [("reuse", f"the statistics in {plan.earlier_fit}")] if plan.earlier_fit else []
    for rows_pass in passes(plan):
        texts = [*dict.fromkeys(shorten(subject, 80) for subject in rows_pass.subjects)]
        if len(texts) > _LISTED:
            texts[_LISTED - 1 :] = [f"and {len(texts) - _LISTED + 1:,} more"]
        lines += [("" if place else rows_pass.name, text) for place, text in enumerate(texts)]
    if plan.preprocessor and not plan.earlier_fit:
        lines.append(("analyze", f"{plan.spec.preprocessing_fn}"))
    lines.append(("apply", "compute the features of every row"))
    lines.append(("write", f"shuffle and write {', '.join(plan.split_names)}"))
    return table(lines, "<<")


def _accounting(plan: Plan, batches: list[Rows], counts: RowCounts) -> Accounting:
    written = Counter(dict.fromkeys(plan.split_names, 0))
    for rows in batches:
        written.update({name: int(rows.in_split(name).sum()) for name in plan.split_names})
    filtered = without_marks(counts.filtered)
    return Accounting(
        read=counts.read, filtered=filtered, rejected=counts.rejected, written=written
    )
