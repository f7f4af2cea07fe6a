"""One run from start to end, whichever runner executes it."""

import errno
import logging
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Protocol

from shardmill.core.errors import ShardmillError, SpecError
from shardmill.dataset.commit.destination import Destination, new_run
from shardmill.dataset.commit.staging import Staging
from shardmill.dataset.commit.store import stored_manifest
from shardmill.dataset.held_out import absent_keys_text
from shardmill.dataset.manifest import Manifest, Partition
from shardmill.etl.exchange.exchange import Exchange
from shardmill.etl.fit.leaks import check_folds
from shardmill.etl.identity import check_partition_name, fingerprint, plan_run
from shardmill.etl.job import Job, StagedJob, forget_jobs
from shardmill.etl.plan import Plan
from shardmill.etl.progress import ProgressTracker
from shardmill.etl.steps.intake import stage_frames
from shardmill.etl.tasks import TaskSizes
from shardmill.io.formats.format import Input
from shardmill.spec.whole import Spec

_log = logging.getLogger(__name__)


class Runner(Protocol):
    """Where a job runs."""

    outlives_launcher: bool  # Whether a job may go on after its launcher has died.
    detaches: bool  # Whether `execute` leaves the job running.

    @property
    def task_sizes(self) -> TaskSizes: ...

    def check(self, spec: Spec) -> None:
        """Refuse a spec that cannot run here, before anything is read or written."""

    def exchange(self, destination: Destination) -> AbstractContextManager[Exchange]:
        """The exchange for one run."""

    def execute(self, staged: StagedJob, progress: ProgressTracker) -> bool:
        """Make a pipeline, add the job to it with `etl.beam.pipeline.build`, and run it.

        Returns whether the job has finished; False if it was left running. An error means that it
        has ended, unless the error's attribute `left_running` is true.
        """


@dataclass(frozen=True)
class Outcome:
    path: str
    manifest: Manifest | None  # None if the job was left running.
    unchanged: bool = False  # The dataset was already what this run would have written.


def launch(
    spec: Spec,
    runner: Runner,
    progress: ProgressTracker,
    *,
    overwrite: bool = False,
    append: str | None = None,
) -> Outcome:
    runner.check(spec)
    if append and spec.refit and runner.detaches:
        raise SpecError(
            "appends with `refit` take turns, so their launcher must wait for the job; "
            "run it without --detach, and not from a template",
            ("refit",),
        )
    dataset = spec.output.path
    with _naming_causes(dataset), _opening(dataset, append, bool(spec.refit)) as stored:
        plan, inputs, intent = plan_run(spec, stored, append, overwrite=overwrite)
        identity = fingerprint(plan, inputs, intent)
        destination = Destination(dataset, new_run(), overwrite, intent)
        input_files = [file for source in inputs for file in source.files]
        if not destination.admits(stored, identity, input_files):
            destination.discard()
            return Outcome(dataset, stored, unchanged=True)
        with destination.running(identity, outlives_launcher=runner.outlives_launcher):
            if not _execute(plan, inputs, identity, destination, runner, progress):
                return Outcome(dataset, None)
        manifest = Manifest.read(dataset)
    partition = manifest.partitions.get(intent.partition)
    if not partition or partition.fingerprint != identity:
        raise ShardmillError(f"the job finished, but {dataset} holds the output of another run")
    _warn_of(plan, partition)
    for split in manifest.absent_keys:
        _log.warning("Warning: %s so far", absent_keys_text(manifest, split))
    return Outcome(dataset, manifest)


@contextmanager
def _opening(dataset: str, append: str | None, refits: bool) -> Iterator[Manifest | None]:
    """The stored manifest. Appends that make or extend its fit take turns, to the block's end."""
    if append is not None:
        check_partition_name(append)
    stored = stored_manifest(dataset)
    if append and (refits or not stored):
        with Staging(dataset).lease("first").held(f"another run to fit {dataset}"):
            stored = stored_manifest(dataset)
            if refits or not stored:
                yield stored
                return
    yield stored


def _execute(
    plan: Plan,
    inputs: list[Input],
    identity: str,
    destination: Destination,
    runner: Runner,
    progress: ProgressTracker,
) -> bool:
    is_left_running = False
    with ExitStack() as stack:
        stack.callback(progress.end_stage)
        stack.callback(lambda: None if is_left_running else destination.discard())
        stack.callback(forget_jobs)
        exchange = stack.enter_context(runner.exchange(destination))
        size = sum(source.size for source in inputs)
        check_folds(plan, inputs, destination.intent)
        job = Job(plan, destination, identity, exchange, runner.task_sizes, size)
        stage_frames(job)
        staged = job.stage(inputs)
        try:
            is_left_running = not runner.execute(staged, progress)
        except Exception as error:
            is_left_running = getattr(error, "left_running", False)
            if is_left_running or not destination.is_committed():
                raise (plan.preprocessor.explain(error) if plan.preprocessor else error) from None
    return not is_left_running


def _warn_of(plan: Plan, partition: Partition) -> None:
    for warning in empty_splits(plan, partition.rows.written):
        _log.warning("Warning: %s", warning)
    for check in partition.checks:
        if not check.passed:
            _log.warning("Warning: the check `%s` failed: %s", check.check, check.failure)
    for name, rows in partition.joins.items():
        if any(rows.unmatched.values()) and not any(rows.matched.values()):
            _log.warning("Warning: the join %s matched no row; check its keys and times", name)


def empty_splits(plan: Plan, written: dict[str, int]) -> Iterator[str]:
    """A sentence for each split that was meant to get rows, and got none."""
    split = plan.spec.split
    for name in (name for name, rows in written.items() if not rows):
        if split and (share := split.fractions.get(name)):
            yield (
                f"{name} has a share of {share:g} but no rows; with few keys, set "
                "`split.exact: true` or list them under `split.groups`"
            )
        elif not split or name in {*split.where, *split.groups} or name not in split.fractions:
            yield f"{name} has no rows"


@contextmanager
def _naming_causes(dataset: str) -> Iterator[None]:
    """Turn an `OSError` into one line: a full disk or a denied write is no bug."""
    try:
        yield
    except OSError as error:
        path = str(error.filename or dataset)
        message = f"{path}: {error.strerror or error}"
        is_temporary = path.startswith(tempfile.gettempdir()) and not path.startswith(dataset)
        if error.errno in (errno.ENOSPC, errno.EDQUOT) and is_temporary:
            message += "; set TMPDIR to a folder with more room"
        raise ShardmillError(message) from error
