"""Beam's portable runner, in this process. Kernels release the GIL, so its workers are threads."""

import logging
import os
from collections.abc import Callable, Sequence
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from shardmill.etl.job import Job
from shardmill.runners.flags import FlagParser


class LocalRunner:
    is_distributed = False
    piece_bytes = 32 << 20

    def __init__(self, workers: int | None = None, beam_args: Sequence[str] = ()) -> None:
        self._flags = [
            f"--direct_num_workers={workers or _cores()}",
            "--no_pipeline_type_check",
            *(FlagParser().checked(beam_args) if beam_args else ()),
        ]

    def execute(self, job: Job, fingerprint: str, build: Callable[[Any], None]) -> bool:
        # DirectRunner would first try to download the Prism binary.
        pipeline = beam.Pipeline(FnApiRunner(), PipelineOptions(self._flags))
        build(pipeline | beam.Impulse())
        # Beam logs a worker's exception with its traceback before raising it again.
        log = logging.getLogger("apache_beam.runners.common")
        log.disabled, was_disabled = True, log.disabled
        try:
            pipeline.run().wait_until_finish()
        finally:
            log.disabled = was_disabled
        return True


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
