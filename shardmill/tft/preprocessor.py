"""A user's `preprocessing_fn` as a step of a job."""

import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import apache_beam as beam
import pyarrow as pa
import tensorflow as tf
import tensorflow_transform as tft
import tensorflow_transform.beam as tft_beam

from shardmill.core import locations
from shardmill.core.columns import Column
from shardmill.core.errors import DataError, ShardmillError, SpecError, did_you_mean
from shardmill.core.rows import Rows
from shardmill.core.schema import Schema
from shardmill.tft import inputs, saved
from shardmill.tft.function import AT, Function


@dataclass(frozen=True, eq=False)
class TftPreprocessor:
    """Columns that the function ignores are never converted, so they may hold missing values."""

    features: tuple[str, ...]
    digest: str = ""
    _source: tuple[str, str] | None = None  # The function's reference, and the spec's folder.
    _whole: Schema = field(default_factory=dict)
    _analyzed: Schema = field(default_factory=dict)
    _transformed: Schema = field(default_factory=dict)
    _run: str = field(default_factory=lambda: uuid.uuid4().hex)

    def batches(self, rows: Rows) -> Iterator[pa.RecordBatch]:
        for run in inputs.short_runs(rows, self._analyzed) if self._analyzed else ():
            yield inputs.list_batch(run, self._analyzed)

    def fit(self, train: beam.PCollection, folder: str, scratch: str) -> beam.PCollection:
        assert self._source
        if "[" in folder or "\\" in folder:  # TensorFlow takes a SavedModel's path as a pattern.
            message = "TensorFlow cannot load a fit from a path with [ or \\ in it; choose another"
            raise SpecError(message, ("output", "path"))
        function, written = Function(*self._source), locations.join(scratch, "output")
        config = inputs.adapter_config(self._analyzed, self._whole)
        with function.tracing(), tft_beam.Context(scratch):
            fitted = (train, config) | tft_beam.AnalyzeDataset(function)
        publish = partial(saved.publish, written, folder, self._transformed, self._whole)
        return (
            fitted | tft_beam.WriteTransformFn(written) | "Publish" >> beam.Map(lambda _: publish())
        )

    def apply(self, rows: Rows, folder: str) -> dict[str, Column]:
        return saved.open_fit(folder, self._run).apply(rows)

    def explain(self, error: BaseException) -> BaseException:
        cause: BaseException | None = error
        while cause and not isinstance(cause, ShardmillError):
            if isinstance(cause, tf.errors.OpError):
                return DataError(f"preprocessing_fn failed on train rows: {saved.cause_of(cause)}")
            cause = cause.__cause__ or cause.__context__
        return error


def load(reference: str, schema: Schema, folder: str) -> TftPreprocessor:
    """Import the function from `folder` or else from anywhere, and trace it to find mistakes."""
    function = Function.fresh(reference, folder)
    whole = inputs.input_types(getattr(function.call, "feature_spec", None), schema)
    specs = inputs.type_specs(whole)
    features: list[str] = []

    def checked(tensors: dict[str, Any]) -> dict[str, Any]:
        outputs = function(_Inputs(tensors))
        features[:] = _names(outputs)
        return outputs

    with function.tracing():
        transformed = tft.get_transform_input_columns(checked, specs)
        analyzed = tft.get_analyze_input_columns(function, specs)
    if not transformed:
        raise SpecError(f"no output of {reference} depends on its inputs", AT)
    return TftPreprocessor(
        tuple(features),
        function.digest,
        (reference, folder),
        whole,
        {name: kind for name, kind in whole.items() if name in analyzed},
        {name: kind for name, kind in whole.items() if name in transformed},
    )


def reuse(folder: str, schema: Schema) -> TftPreprocessor:
    """For the fit in `folder`, which holds all of the function that is still needed."""
    run = uuid.uuid4().hex
    fit = saved.open_fit(folder, run)
    inputs.check_types(fit.needed, schema, "the fit", ("fitted",))
    return TftPreprocessor(fit.features, _run=run)


class _Inputs(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        raise KeyError(f"no column {name!r}; {did_you_mean(str(name), self)}")


@tf.autograph.experimental.do_not_convert
def _names(outputs: Any) -> list[str]:
    if not isinstance(outputs, dict) or not outputs:
        raise TypeError(f"it must return a dict of tensors, not {outputs!r}")
    return list(outputs)
