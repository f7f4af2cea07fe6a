"""A user's `preprocessing_fn` as a part of a job."""

import hashlib
import re
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from traceback import extract_tb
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
from shardmill.tft import saved
from shardmill.tft.dependencies import follow
from shardmill.tft.feature_spec import read_feature_spec
from shardmill.tft.function import AT, PreprocessingFunction
from shardmill.tft.inputs import (
    TensorInputs,
    adapter_config,
    check_columns,
    list_batch,
    short_batches,
    type_specs,
)
from shardmill.transforms.own.digest import CodeFiles
from shardmill.transforms.traced_function import TracedFunction


@dataclass(frozen=True, eq=False)
class TftPreprocessor:
    """A preprocessor that fits the function with TFT, and applies the saved fit.

    Columns that the function ignores are never converted, so they may hold missing values.
    """

    features: tuple[str, ...]
    columns: frozenset[str]
    digest: str = ""
    _function: PreprocessingFunction | None = None
    _whole: TensorInputs = field(default_factory=dict)
    _analyzed: TensorInputs = field(default_factory=dict)
    _transformed: TensorInputs = field(default_factory=dict)
    _raw_schema: bytes = b""  # Serialized, so that workers need not see the user's file.
    files: CodeFiles | None = None
    traced: TracedFunction | None = None
    _run: str = field(default_factory=lambda: uuid.uuid4().hex)

    def batches(self, rows: Rows) -> Iterator[pa.RecordBatch]:
        for batch in short_batches(rows, self._analyzed) if self._analyzed else ():
            yield list_batch(batch, self._analyzed)

    def fit(self, train: beam.PCollection, folder: str, scratch: str) -> beam.PCollection:
        assert self._function and self.traced
        if "[" in folder or "\\" in folder:  # TensorFlow takes a SavedModel's path as a pattern.
            message = "TensorFlow cannot load a fit from a path with [ or \\ in it; choose another"
            raise SpecError(message, ("output", "path"))
        if re.match("s3://|gs://[^/]*@", scratch):  # TensorFlow opens these files by itself.
            raise SpecError(
                "TensorFlow Transform cannot keep its working files on S3 or in a Requester Pays "
                "bucket, where this runner puts them; fit with the local runner",
                ("output", "path"),
            )
        function, written = self._function, locations.join(scratch, "output")
        config = adapter_config(self._analyzed, self._whole)
        with function.tracing(), tft_beam.Context(scratch):
            transform_fn = (train, config) | tft_beam.AnalyzeDataset(function)
        publish = partial(
            saved.publish, written, folder, self._transformed, self._raw_schema, self.traced
        )
        return (
            transform_fn
            | tft_beam.WriteTransformFn(written)
            | "Publish" >> beam.Map(lambda _: publish())
        )

    def apply(self, rows: Rows, folder: str) -> dict[str, Column]:
        return saved.open_fit(folder, self._run).apply(rows)

    def explain(self, error: BaseException) -> BaseException:
        explained = error
        cause: BaseException | None = error
        while cause and not isinstance(cause, ShardmillError):
            if isinstance(cause, tf.errors.OpError):
                return DataError(f"preprocessing_fn failed on train rows: {saved.cause_of(cause)}")
            # TFT checks the outputs' shapes only once it has the statistics.
            if isinstance(cause, ValueError) and _is_raised_by_tft(cause):
                reason = str(cause).partition(" [while running")[0]
                explained = SpecError(f"TFT cannot use the function: {reason}", AT)
            cause = cause.__cause__ or cause.__context__
        return explained


def load(reference: str, schema: Schema, folder: str) -> TftPreprocessor:
    """Import the function from `folder` or else from anywhere, and trace it to find mistakes."""
    function = PreprocessingFunction(reference, folder)
    feature_spec = getattr(function.call, "feature_spec", None)
    whole, raw_schema = read_feature_spec(feature_spec, schema, folder)
    specs = type_specs(whole)
    features: list[str] = []
    traced: list[TracedFunction] = []

    def checked(tensors: dict[str, Any]) -> dict[str, Any]:
        outputs = function(_Tensors(tensors))
        features[:] = _names(outputs)
        traced[:] = [follow(tensors, outputs, whole)]
        return outputs

    with function.tracing():
        transformed = _only(whole, tft.get_transform_input_columns(checked, specs))
        analyzed = _only(whole, tft.get_analyze_input_columns(function, specs))
    check_columns(analyzed | transformed, schema, "feature_spec", AT)
    if not transformed:
        raise SpecError(f"no output of {reference} depends on its inputs", AT)
    digest = function.digest
    if not isinstance(feature_spec, Mapping | None):  # A schema is no part of the module's source.
        digest = hashlib.sha256(f"{digest}{whole}".encode()).hexdigest()
    serialized = raw_schema.SerializeToString()
    columns = _columns(analyzed | transformed)
    return TftPreprocessor(
        tuple(features),
        columns,
        digest,
        function,
        whole,
        analyzed,
        transformed,
        serialized,
        function.files,
        traced[0],
    )


def _is_raised_by_tft(error: BaseException) -> bool:
    return any(tft.__name__ in frame.filename for frame in extract_tb(error.__traceback__)[-1:])


def _columns(inputs: TensorInputs) -> frozenset[str]:
    return frozenset(name for wanted in inputs.values() for name in wanted.columns)


def _only(inputs: TensorInputs, names: list[str]) -> TensorInputs:
    return {name: inputs[name] for name in sorted(names)}


def reuse(folder: str, schema: Schema) -> TftPreprocessor:
    """A preprocessor that applies the fit in `folder`, and so needs no code."""
    run = uuid.uuid4().hex
    fit = saved.open_fit(folder, run)
    check_columns(fit.needed, schema, "the fit", ("fitted",))
    return TftPreprocessor(fit.features, _columns(fit.needed), traced=fit.traced, _run=run)


class _Tensors(dict[str, Any]):
    """The function's inputs, with advice for a misspelt name."""

    def __missing__(self, name: str) -> Any:
        raise KeyError(f"no column {name!r}; {did_you_mean(str(name), self)}")


@tf.autograph.experimental.do_not_convert
def _names(outputs: Any) -> list[str]:
    if not isinstance(outputs, dict) or not outputs:
        raise TypeError(f"it must return a dict of tensors, not {outputs!r}")
    return list(outputs)
