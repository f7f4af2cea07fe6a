"""Beam's portable runner, in this process. A large job's tasks go to a pool of processes."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

from shardmill.core.errors import ShardmillError
from shardmill.etl.progress import monitor_of
from shardmill.runners.local import tuning as startup
from shardmill.runners.local.pool import Pool
from shardmill.runners.local.processes import cores, stop_spare, take_process

if TYPE_CHECKING:
    from shardmill.etl.launch import Build

_PROCESS_BYTES = 64 << 20  # How much input it takes to repay a process's start.


class LocalRunner:
    """Beam is imported only to run, which a rerun with nothing to do never does."""

    is_distributed = False
    piece_bytes = 32 << 20

    def __init__(self, workers: int | None = None, beam_args: Sequence[str] = ()) -> None:
        self.workers = workers or cores()
        self._flags = ["--no_pipeline_type_check"]
        if beam_args:
            from shardmill.runners.flags import FlagParser

            self._flags += FlagParser().checked(beam_args)

    def execute(self, build: "Build") -> bool:
        job = build.job
        # The launcher is a worker too. TensorFlow is too large to load into each process.
        others = 0 if job.plan.preprocessor else self.workers - 1
        if processes := min(others, job.input_bytes // _PROCESS_BYTES):
            self._run_in_pool(build, processes)
        else:
            stop_spare()
            self._pipeline(build, self.workers).run().wait_until_finish()
        return True

    def _run_in_pool(self, build: "Build", processes: int) -> None:
        from shardmill.etl.passes import start_early

        job, monitor = build.job, monitor_of(build.job.run)
        with ThreadPoolExecutor(1) as background, ExitStack() as stack:
            stack.callback(setattr, monitor, "pool", None)
            calls = []
            for _ in range(processes):
                process = take_process()
                stack.callback(process.kill)
                calls.append(partial(process.call, job.run))
            monitor.pool = pool = Pool(self.workers, calls, monitor)
            stack.callback(pool.close)
            stack.callback(monitor.stop)  # So that killing them does not count as a failure.
            started = background.submit(start_early, job, build.inputs, pool)
            pipeline = self._pipeline(build, threads=1)  # It only collects and merges results.
            pool.join_in()  # Not before: Beam's import hides modules that a task might need.
            started.result()
            pipeline.run().wait_until_finish()

    def _pipeline(self, build: "Build", threads: int) -> Any:
        startup.finish(needs_beam=True)
        import apache_beam as beam
        from apache_beam.options.pipeline_options import PipelineOptions
        from apache_beam.runners.portability.fn_api_runner import FnApiRunner

        for name in ("common", "portability.fn_api_runner.fn_runner"):
            logging.getLogger(f"apache_beam.runners.{name}").addFilter(_is_worth_showing)
        # DirectRunner would first try to download the Prism binary.
        options = PipelineOptions([f"--direct_num_workers={threads}", *self._flags])
        pipeline = beam.Pipeline(FnApiRunner(), options)
        build(pipeline | beam.Impulse())
        return pipeline


def _is_worth_showing(record: logging.LogRecord) -> bool:
    """Beam logs an error's traceback before raising it again, and warns that in-memory workers
    are not parallel, which ours are."""
    error = record.exc_info[1] if record.exc_info else None
    is_reported = isinstance(error, ShardmillError | OSError | KeyboardInterrupt)
    return not (is_reported or record.getMessage().startswith("If direct_num_workers"))
