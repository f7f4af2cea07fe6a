"""One run from start to end, whichever runner executes it."""

import hashlib
import json
import tempfile
import uuid
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from shardmill.etl import pipeline
from shardmill.etl.job import Job, forget_statistics
from shardmill.etl.monitor import Monitor
from shardmill.etl.plan import Plan, make_plan
from shardmill.etl.sink import Sink
from shardmill.etl.spec import Spec
from shardmill.io import files
from shardmill.io.commit import Destination
from shardmill.io.manifest import Manifest
from shardmill.io.sources.format import Input

_ONE_LEVEL_BYTES = 8 << 30


class Runner(Protocol):
    is_distributed: bool  # Its workers share no disk, so rows go through Beam's shuffle.
    piece_bytes: int

    def execute(self, job: Job, fingerprint: str, build: Any) -> bool:
        """Make a pipeline, call `build(start)` with a PCollection of one element, and run it.

        Returns whether the job has finished; False if it was left running.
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
    plan, inputs = make_plan(spec)
    destination = Destination(spec.output.path, uuid.uuid4().hex[:12], overwrite)
    destination.check()
    with ExitStack() as stack:
        stack.callback(forget_statistics)
        scratch = None
        if not runner.is_distributed:
            scratch = files.join(destination.staging, "_spill")
            if not files.is_local(scratch):
                scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="shardmill-"))
        levels = 1 if sum(one.size for one in inputs) < _ONE_LEVEL_BYTES else 2
        job = Job(plan, Sink(spec.output, destination, scratch, levels), runner.piece_bytes)
        identity = fingerprint(plan, inputs)
        build = partial(pipeline.build, job=job, inputs=inputs, fingerprint=identity)
        try:
            with monitor.watching(job.run):
                finished = runner.execute(job, identity, build)
        except BaseException as error:
            destination.discard()
            raise (
                monitor.failure if isinstance(error, Exception) and monitor.failure else error
            ) from None
    return Outcome(spec.output.path, Manifest.read(spec.output.path) if finished else None)


def fingerprint(plan: Plan, inputs: list[Input]) -> str:
    """Equal for runs that would write the same dataset."""
    spec = plan.spec.model_dump(mode="json", exclude_defaults=True, exclude={"output": {"path"}})
    listed = [vars(file) for one in inputs for file in one.files]
    identity = [spec, plan.program.graph.digests, plan.earlier_fit, listed]
    return hashlib.sha256(json.dumps(identity).encode()).hexdigest()
