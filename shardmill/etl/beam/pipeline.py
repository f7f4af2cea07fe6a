"""The job as a Beam graph.

It is one chain. Each phase starts from tasks, which are a few (file, range) descriptors, and reads
bulk data and statistics where they are needed. So memory stays flat on the local runner, and there
are no tagged outputs, which Dask gets wrong, or side inputs, which it computes again for each
task. The stages depend on the number of phases, never on the number of columns.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any

import apache_beam as beam

from shardmill.core import locations
from shardmill.etl import passes
from shardmill.etl.beam.by_file import ByFile
from shardmill.etl.beam.combine import MergeSummaries
from shardmill.etl.beam.stages import Gather, RunPass, Spread
from shardmill.etl.job import Job
from shardmill.etl.sink import WriteShards
from shardmill.etl.steps import fitting as steps
from shardmill.etl.steps.writing import Visit
from shardmill.io.formats.format import Input


def build(start: beam.PCollection, job: Job, inputs: list[Input], fingerprint: str) -> None:
    """Add the job to a pipeline. `start` holds one element, of any value."""
    ready = (
        start
        | RunPass(job.run, passes.cutting(job, inputs))
        | "Tasks" >> Gather(partial(steps.save_tasks, job))
    )
    for phase in range(len(job.plan.phases)):
        ready = ready | f"Fit {phase + 1}" >> _Fit(job, phase)
    if job.plan.preprocessor and not job.plan.earlier_fit:
        ready = ready | "Analyze" >> _FitPreprocessor(job)

    def scan(label: str, after: beam.PCollection | None, visit: Visit) -> beam.PCollection:
        work = passes.applying(job, label, visit)
        return (ready if after is None else after) | RunPass(job.run, work)

    listed = [file for one in inputs for file in one.files]
    _ = (
        ready
        | WriteShards(job.sink, scan, partial(steps.check, job))
        | "Commit" >> beam.Map(partial(steps.commit, job, listed, fingerprint))
    )


class _Fit(beam.PTransform):
    def __init__(self, job: Job, phase: int) -> None:
        super().__init__()
        self._job, self._phase = job, phase

    def expand(self, ready: beam.PCollection) -> beam.PCollection:
        job, phase, coder = self._job, self._phase, ByFile(self._job.sink.scratch)
        return (
            ready
            | RunPass(job.run, passes.fitting(job, phase))
            | "CombinePerKey" >> beam.CombinePerKey(MergeSummaries(coder))
            | "Encode" >> beam.Map(coder.encode)
            | "Save"
            >> Gather(lambda parts: steps.save_statistics(job, phase, map(coder.decode, parts)))
        )


class _FitPreprocessor(beam.PTransform):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self._job = job

    def expand(self, ready: beam.PCollection) -> beam.PCollection:
        job = self._job
        assert job.plan.preprocessor
        train = (
            ready
            | Spread(partial(passes.begin, job, "analyze", len(job.plan.phases)))
            | "Read train" >> beam.FlatMap(partial(steps.train_batches, job))
        )
        scratch = locations.join(job.sink.scratch or job.sink.destination.staging, "_tft")
        saved = job.plan.preprocessor.fit(train, job.fitted_folder, scratch) | beam.Map(
            lambda _: None
        )
        return (saved, ready) | beam.Flatten() | Gather(_nothing)


def _nothing(_: Iterable[Any]) -> None:
    return None
