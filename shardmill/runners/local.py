"""Beam's portable runner, in this process. Its threads hand a large job's tasks to processes."""

import logging
import os
from collections.abc import Callable, Sequence
from typing import Any

from shardmill.errors import ShardmillError
from shardmill.etl.job import Job
from shardmill.etl.monitor import monitor_of
from shardmill.runners import startup
from shardmill.runners.processes import worker_processes

_PROCESS_BYTES = 64 << 20  # How much input it takes to repay a process's start.


class LocalRunner:
    """Beam is imported only to run, which a rerun with nothing to do never does."""

    is_distributed = False
    piece_bytes = 32 << 20

    def __init__(self, workers: int | None = None, beam_args: Sequence[str] = ()) -> None:
        self.workers = workers or _cores()
        self._flags = [f"--direct_num_workers={self.workers}", "--no_pipeline_type_check"]
        if beam_args:
            from shardmill.runners.flags import FlagParser

            self._flags += FlagParser().checked(beam_args)

    def execute(self, job: Job, fingerprint: str, build: Callable[[Any], None]) -> bool:
        # The launcher is a worker too. TensorFlow is too large to load into each process.
        others = 0 if job.plan.preprocessor else self.workers - 1
        count, monitor = min(others, job.input_bytes // _PROCESS_BYTES), monitor_of(job.run)
        with worker_processes(count, job.run, monitor) as delegate:
            monitor.delegate = delegate if count else None
            self._run(build)
        return True

    def _run(self, build: Callable[[Any], None]) -> None:
        startup.finish(needs_beam=True)
        import apache_beam as beam
        from apache_beam.options.pipeline_options import PipelineOptions
        from apache_beam.runners.portability.fn_api_runner import FnApiRunner

        for name in ("common", "portability.fn_api_runner.fn_runner"):
            logging.getLogger(f"apache_beam.runners.{name}").addFilter(_is_worth_showing)
        # DirectRunner would first try to download the Prism binary.
        pipeline = beam.Pipeline(FnApiRunner(), PipelineOptions(self._flags))
        build(pipeline | beam.Impulse())
        pipeline.run().wait_until_finish()


def _is_worth_showing(record: logging.LogRecord) -> bool:
    """Beam logs an error's traceback before raising it again, and warns that in-memory workers
    are not parallel, which ours are."""
    error = record.exc_info[1] if record.exc_info else None
    is_reported = isinstance(error, ShardmillError | OSError)
    return not (is_reported or record.getMessage().startswith("If direct_num_workers"))


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
