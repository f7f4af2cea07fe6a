"""Making a Beam pipeline for any runner."""

from collections.abc import Sequence
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions

from shardmill.core.errors import SpecError


def new_pipeline(runner: Any, flags: Sequence[str]) -> beam.Pipeline:
    try:
        return beam.Pipeline(runner, PipelineOptions(["--no_pipeline_type_check", *flags]))
    except ValueError as error:
        raise SpecError(" ".join(str(error).split())) from None
