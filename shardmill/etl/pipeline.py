"""The job as a Beam graph.

It is one chain. Each phase starts from tasks, which are a few (file, range) descriptors, and reads
bulk data and statistics where they are needed. So memory stays flat on the local runner, and there
are no tagged outputs, which Dask gets wrong, or side inputs, which it computes again for each
task. The stages depend on the number of phases, never on the number of columns.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import apache_beam as beam

from shardmill.etl import steps
from shardmill.etl.job import Job, Task
from shardmill.etl.monitor import monitor_of
from shardmill.etl.sink import Visit, WriteShards
from shardmill.etl.stages import Gather, Spread
from shardmill.io import files
from shardmill.io.sources.format import Input
from shardmill.transforms.combine import MergeSummaries

_CUT_GROUPS = 1024
_COPIED_STATISTICS_BYTES = 64 << 20  # Larger ones are worth sharing, which only threads can.


def build(start: beam.PCollection, job: Job, inputs: list[Input], fingerprint: str) -> None:
    """Add the job to a pipeline. `start` holds one element, of any value."""
    groups = [inputs[first::_CUT_GROUPS] for first in range(min(len(inputs), _CUT_GROUPS))]
    ready = (
        start
        | "Inputs" >> Spread(lambda _: groups)
        | "Cut" >> beam.Map(partial(_work, job, steps.cut))
        | "Tasks" >> Gather(partial(steps.save_tasks, job))
    )
    for phase in range(len(job.plan.phases)):
        ready = ready | f"Fit {phase + 1}" >> _Fit(job, phase)
    if job.plan.preprocessor and not job.plan.earlier_fit:
        ready = ready | "Analyze" >> _FitPreprocessor(job)

    def scan(label: str, after: beam.PCollection | None, visit: Visit) -> beam.PCollection:
        return (
            (ready if after is None else after)
            | f"{label} tasks" >> Spread(partial(_begin, job, "apply", len(job.plan.phases)))
            | label
            >> beam.FlatMapTuple(
                lambda task, context: visit(partial(steps.pack, job, task), context)
            )
        )

    listed = [file for one in inputs for file in one.files]
    _ = (
        ready
        | WriteShards(job.sink, scan, partial(steps.check, job))
        | "Commit" >> beam.Map(partial(steps.commit, job, listed, fingerprint))
    )


def _work(job: Job, step: Callable[..., Any], *arguments: Any) -> Any:
    return monitor_of(job.run).work(step, job, *arguments)


def _begin(job: Job, stage: str, phases: int, ready: Any) -> Iterator[tuple[Task, Any]]:
    tasks, monitor = job.load_tasks(), monitor_of(job.run)
    monitor.begin(stage, sum(task.size for task in tasks))
    tables = job.tables(phases).values() if monitor.delegate else ()
    if sum(table.nbytes for table in tables) > _COPIED_STATISTICS_BYTES:
        monitor.delegate = None
    return ((task, ready) for task in tasks)


class _Fit(beam.PTransform):
    def __init__(self, job: Job, phase: int) -> None:
        super().__init__()
        self._job, self._phase = job, phase

    def expand(self, ready: beam.PCollection) -> beam.PCollection:
        job, phase = self._job, self._phase
        return (
            ready
            | Spread(partial(_begin, job, f"fit {phase + 1}", phase))
            | "Summarise"
            >> beam.FlatMapTuple(lambda task, _: _work(job, steps.summarise, phase, task))
            | "CombinePerKey" >> beam.CombinePerKey(MergeSummaries())
            | "Save" >> Gather(partial(steps.save_statistics, job, phase))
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
            | Spread(partial(_begin, job, "analyze", len(job.plan.phases)))
            | "Read train" >> beam.FlatMapTuple(lambda task, _: steps.train_batches(job, task))
        )
        scratch = files.join(job.sink.scratch or job.sink.destination.staging, "_tft")
        saved = job.plan.preprocessor.fit(train, job.fitted_folder, scratch) | beam.Map(
            lambda _: None
        )
        return (saved, ready) | beam.Flatten() | Gather(_nothing)


def _nothing(_: Iterable[Any]) -> None:
    return None
