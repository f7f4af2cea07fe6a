"""Runners whose workers are other processes, and perhaps other machines."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.runner import PipelineState, create_runner

from shardmill.core.errors import DataError, ShardmillError, SpecError
from shardmill.etl.launch import Build
from shardmill.spec.whole import Spec

_ERRORS = {error.__name__: error for error in (ShardmillError, SpecError, DataError)}
_OUR_ERROR = re.compile(
    rf"shardmill\.core\.errors\.({'|'.join(_ERRORS)}): (.*?)(?: \[while running .*)?$", re.MULTILINE
)


class RemoteRunner(ABC):
    is_distributed = True
    piece_bytes = 256 << 20  # Long requests suit object storage, and most shards need no cutting.

    def check(self, spec: Spec) -> None:  # noqa: B027
        """Refuse a spec that cannot run here, before anything is read or written."""

    def execute(self, build: Build) -> bool:
        try:
            return self._run(build)
        except ShardmillError:
            raise
        except Exception as error:
            raise worker_error(str(error)) or error from None

    @abstractmethod
    def _run(self, build: Build) -> bool: ...


class BeamRunner(RemoteRunner):
    """Any runner that Beam knows by name. It gets its flags untouched."""

    def __init__(self, name: str, workers: int | None, beam_args: Sequence[str]) -> None:
        self._runner, self._flags = create_runner(name), list(beam_args)
        if workers:
            raise SpecError(f"--workers does not apply to {name}; use that runner's own flag")

    def _run(self, build: Build) -> bool:
        pipeline = new_pipeline(self._runner, self._flags)
        build(pipeline | beam.Impulse())
        result = pipeline.run()
        try:
            result.wait_until_finish()
        except (KeyboardInterrupt, SystemExit):
            with suppress(NotImplementedError):
                result.cancel()
            raise
        if result.state != PipelineState.DONE:
            raise ShardmillError(f"the job ended in state {result.state}")
        return True


def new_pipeline(runner: Any, flags: Sequence[str]) -> beam.Pipeline:
    try:
        return beam.Pipeline(runner, PipelineOptions(["--no_pipeline_type_check", *flags]))
    except ValueError as error:
        raise SpecError(" ".join(str(error).split())) from None


def worker_error(report: str) -> ShardmillError | None:
    """The error that a worker raised for the user, if `report` holds its traceback."""
    found = _OUR_ERROR.findall(report)
    return _ERRORS[found[-1][0]](found[-1][1]) if found else None
