"""One run from start to end, whichever runner executes it."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

from shardmill.core import locations
from shardmill.core.errors import ShardmillError
from shardmill.etl.identity import check_partition_name, fingerprint, plan_run
from shardmill.etl.job import Job, forget_statistics
from shardmill.etl.plan import Plan
from shardmill.etl.progress import Monitor
from shardmill.etl.steps.writing import Sink
from shardmill.io.dataset.commit.destination import Destination, new_run
from shardmill.io.dataset.commit.staging import Staging
from shardmill.io.dataset.commit.store import stored_manifest
from shardmill.io.dataset.manifest import Manifest
from shardmill.io.formats.format import Input
from shardmill.spec.whole import Spec

_ONE_LEVEL_BYTES = 8 << 30


@dataclass(frozen=True)
class Build:
    """Adds a job to a pipeline."""

    job: Job
    inputs: list[Input]
    fingerprint: str

    def __call__(self, start: Any) -> None:
        from shardmill.etl import pipeline  # The runner decides when Beam is imported.

        pipeline.build(start, job=self.job, inputs=self.inputs, fingerprint=self.fingerprint)


class Runner(Protocol):
    # Its workers share no disk, so rows go through Beam's shuffle, and may outlive the launcher.
    is_distributed: bool
    piece_bytes: int  # How much of the input one task reads, at least.
    workers: int  # Needed only if it is not distributed.

    def execute(self, build: Build) -> bool:
        """Make a pipeline, call `build(start)` with a PCollection of one element, and run it.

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
    monitor: Monitor,
    *,
    overwrite: bool = False,
    append: str | None = None,
) -> Outcome:
    dataset = spec.output.path
    with _naming_causes(dataset), _opening(dataset, append) as stored:
        plan, inputs, intent = plan_run(spec, stored, append)
        identity = fingerprint(plan, inputs, intent)
        destination = Destination(dataset, new_run(), overwrite, intent)
        if not destination.admits(stored, identity, [f for one in inputs for f in one.files]):
            destination.discard()
            return Outcome(dataset, stored, unchanged=True)
        with destination.running(identity, outlives_launcher=runner.is_distributed):
            if not _execute(plan, inputs, identity, destination, runner, monitor):
                return Outcome(dataset, None)
        manifest = Manifest.read(dataset)
    partition = manifest.partitions.get(intent.partition)
    if not partition or partition.fingerprint != identity:
        raise ShardmillError(f"the job finished, but {dataset} holds the output of another run")
    return Outcome(dataset, manifest)


@contextmanager
def _opening(dataset: str, append: str | None) -> Iterator[Manifest | None]:
    """The stored manifest. Of several appends that find none, one fits while the others wait."""
    if append is not None:
        check_partition_name(append)
    stored = stored_manifest(dataset)
    if append and not stored:
        with Staging(dataset).lease("first").held(f"another run to fit {dataset}"):
            if not (stored := stored_manifest(dataset)):
                yield None
                return
    yield stored


def _execute(
    plan: Plan,
    inputs: list[Input],
    identity: str,
    destination: Destination,
    runner: Runner,
    monitor: Monitor,
) -> bool:
    is_left_running = False
    with ExitStack() as stack:
        stack.callback(lambda: None if is_left_running else destination.discard())
        stack.callback(forget_statistics)
        scratch = None
        if not runner.is_distributed:
            scratch = locations.join(destination.staging, "_spill")
            if not locations.is_local(scratch):
                scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="shardmill-"))
        size = sum(one.size for one in inputs)
        sink = Sink(plan.spec.output, destination, scratch, 1 if size < _ONE_LEVEL_BYTES else 2)
        workers = None if runner.is_distributed else runner.workers
        job = Job(plan, sink, runner.piece_bytes, size, workers)
        try:
            with monitor.watching(job.run):
                is_left_running = not runner.execute(Build(job, inputs, identity))
        except Exception as error:
            is_left_running = getattr(error, "left_running", False)
            if is_left_running or not destination.is_committed():
                raise (monitor.failure or _cause(error, plan)) from None
    return not is_left_running


def _cause(error: Exception, plan: Plan) -> BaseException:
    wrapped = error.__context__
    if isinstance(error, RuntimeError) and isinstance(wrapped, OSError | KeyboardInterrupt):
        return wrapped  # Beam wraps what a step raises, and a step may run in the main thread.
    return plan.preprocessor.explain(error) if plan.preprocessor else error


@contextmanager
def _naming_causes(dataset: str) -> Iterator[None]:
    """A full disk or a denied write is no bug, and needs no traceback."""
    try:
        yield
    except OSError as error:
        raise ShardmillError(f"{error.filename or dataset}: {error.strerror or error}") from error
