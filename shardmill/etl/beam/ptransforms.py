"""A job's parts as transforms for a pipeline of your own. They give Arrow record batches.

They also take dicts and `beam.Row`s, and a struct's fields become the columns `outer.inner`.
Two extra columns travel with the rows: `shardmill:row`, an id that seeds the shuffle, and
`shardmill:split`. Batches that never had them work too, and are then all train.
"""

import dataclasses
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import apache_beam as beam
import pyarrow as pa
from apache_beam.options.pipeline_options import GoogleCloudOptions
from apache_beam.pvalue import PBegin

from shardmill.core import locations
from shardmill.core.errors import DataError, SpecError
from shardmill.core.rows import TRAIN
from shardmill.core.schema import ROW_ID, SPLIT, ColumnType
from shardmill.dataset.commit.destination import Destination, new_run
from shardmill.dataset.commit.store import stored_manifest
from shardmill.dataset.fitted import Fitted
from shardmill.etl.beam.batch_dofns import (
    Apply,
    CountSplits,
    Filter,
    NoteInputs,
    Pack,
    Read,
    Split,
    Summarise,
    require_splits,
)
from shardmill.etl.beam.broadcast import Broadcast, Calling
from shardmill.etl.beam.dask_ends import run_every_end
from shardmill.etl.beam.dofns import WriteShards
from shardmill.etl.beam.elements import AsBatches
from shardmill.etl.beam.stages import ExchangeRows, Gather, MergeSummaries, Spread, Workers
from shardmill.etl.counts import RowCounts
from shardmill.etl.exchange.exchange import Exchange
from shardmill.etl.exchange.shuffle import ShuffleExchange
from shardmill.etl.fit.fitted_rows import FittedRows, RunRows
from shardmill.etl.spec_files import read_lines
from shardmill.etl.write.committing import commit
from shardmill.etl.write.shards import Totals, settle_writers, settled_totals
from shardmill.io.formats.arrow.records import flat_schema
from shardmill.io.sources.listing import list_inputs
from shardmill.io.sources.source import Source
from shardmill.io.storage.scratch import Scratch
from shardmill.spec.output import OutputSpec
from shardmill.spec.rows import RowsSpec, SplitSpec
from shardmill.spec.section import check_split_name
from shardmill.spec.source import SourceSpec
from shardmill.spec.whole import validate
from shardmill.transforms.analyzers.summaries import finish
from shardmill.transforms.compiler import check_labels, compile_program
from shardmill.transforms.program import Program
from shardmill.transforms.review import allows_scalers, check_rows_per_key, label_statistics
from shardmill.transforms.row_samples import RowSampler, RowSamples, fold_sums

_Transform = TypeVar("_Transform", bound=beam.PTransform)

_PIECE_BYTES = 64 << 20
_PACK_BYTES = 32 << 20
_DERIVED = b"shardmill:derived"


def upstream(collection: beam.PCollection, kind: type[_Transform]) -> list[_Transform]:
    """The transforms of this kind before a collection, the nearest first."""
    found: dict[int, _Transform] = {}
    visited, pending = set(), [collection.producer]
    for applied in pending:
        if applied is None or id(applied) in visited:
            continue
        visited.add(id(applied))
        pending += [given.producer for given in applied.inputs]
        while applied is not None:  # A transform is part of the composite transforms around it.
            if isinstance(applied.transform, kind):
                found[id(applied.transform)] = applied.transform
            applied = applied.parent
    return list(found.values())


class ReadSource(beam.PTransform):
    """A transform that reads files as batches. Its arguments are the keys of a spec's `source`.

    >>> import apache_beam as beam
    >>> with beam.Pipeline("FnApiRunner") as pipeline:
    ...     batches = pipeline | shardmill.ReadSource(files="rides.csv")
    ...     _ = batches | beam.Map(len) | beam.CombineGlobally(sum) | beam.Map(print)
    100
    """

    def __init__(self, **source: Any) -> None:
        super().__init__()
        if "data" in source:
            raise SpecError("ReadSource reads files; for a frame, use shardmill.run", ("data",))
        if "steps" in source:
            advice = "run them as a spec, or give the rows to MakeDataset"
            raise SpecError(f"ReadSource takes no `steps`; {advice}", ("steps",))
        self._spec = validate(SourceSpec, source).relative_to(os.getcwd())
        self._source, _ = Source.open(self._spec)

    @property
    def schema(self) -> pa.Schema:
        """The Arrow schema of the files' columns.

        >>> shardmill.ReadSource(files="rides.csv").schema.names
        ['ride', 'city', 'km', 'fare', 'tip']
        """
        derived = self._source.derived
        return pa.schema(
            pa.field(name, kind.arrow, metadata={_DERIVED: b"1"} if name in derived else None)
            for name, kind in self._source.schema.items()
        )

    def expand(self, pipeline: beam.Pipeline) -> beam.PCollection:
        spec, source = self._spec, self._source
        run_every_end(pipeline.pipeline if isinstance(pipeline, PBegin) else pipeline)
        return (
            pipeline
            | beam.Create([None])
            | "List" >> beam.Map(lambda _: list_inputs(spec)[1])  # The graph holds no file names.
            | Spread()
            | "Cut" >> beam.FlatMap(lambda given: source.cut(given, _PIECE_BYTES))
            | beam.Reshuffle()
            | beam.ParDo(Read(source))
        )


class SplitRows(beam.PTransform):
    """A transform that filters rows and gives each its split, in the column `shardmill:split`.

    The other arguments are the keys of a spec's `split`.

    >>> import apache_beam as beam
    >>> source = shardmill.ReadSource(files="rides.csv")
    >>> split = shardmill.SplitRows(source.schema, by="ride", fractions={"train": 0.8, "val": 0.2})
    >>> with beam.Pipeline("FnApiRunner") as pipeline:
    ...     _ = pipeline | source | split | shardmill.WriteDataset("out/split")
    >>> shardmill.Manifest.read("out/split").split_names
    ['train', 'val']
    """

    def __init__(
        self,
        schema: pa.Schema,
        *,
        filter: Sequence[str] = (),
        functions: str | os.PathLike[str] | None = None,
        **split: Any,
    ) -> None:
        super().__init__()
        spec = validate(
            RowsSpec, {"filter": filter, "split": split or None, "functions": functions}
        )
        self._schema, self._program, self._split = schema, _compile(spec, schema), spec.split
        if spec.split and spec.split.is_exact:
            raise SpecError(
                "`exact` and `stratify` store their cut points with a spec's fit; use shardmill.run"
            )
        if self._program.analyzers:
            raise SpecError("a filter on a statistic needs a fit, so give it to FitAndApply")

    def expand(self, elements: beam.PCollection) -> beam.PCollection:
        check_split_leaks_nothing(elements, self._program)
        batches = _as_batches(elements, self._schema)
        return batches | beam.ParDo(Filter(self._program)) | beam.ParDo(Split(self._program))


class Transformed(NamedTuple):
    """The result of `FitAndApply`: batches of features, and the fit.

    >>> import apache_beam as beam
    >>> source = shardmill.ReadSource(files="rides.csv")
    >>> scale = shardmill.FitAndApply(source.schema, {"km": "z_score(km)"})
    >>> transformed = beam.Pipeline("FnApiRunner") | source | scale
    >>> isinstance(transformed.rows, beam.PCollection)
    True
    """

    rows: beam.PCollection
    fitted: beam.PCollection  # One element, for `WriteDataset`.


class FitAndApply(beam.PTransform):
    """A transform that fits statistics on the train rows, and computes `features` for all rows.

    >>> import apache_beam as beam
    >>> source = shardmill.ReadSource(files="rides.csv")
    >>> scale = shardmill.FitAndApply(source.schema, {"km": "min_max(km, clip=True)"})
    >>> with beam.Pipeline("FnApiRunner") as pipeline:
    ...     rows, fitted = pipeline | source | scale
    ...     _ = rows | shardmill.WriteDataset("out/scaled", fitted=fitted)
    >>> shardmill.load_transform("out/scaled").apply({"km": [1e6]})["km"].tolist()
    [1.0]
    """

    def __init__(
        self,
        schema: pa.Schema,
        features: Mapping[str, str],
        *,
        labels: Sequence[str] = (),
        filter: Sequence[str] = (),
        functions: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__()
        spec = validate(
            RowsSpec,
            {"features": features, "labels": labels, "filter": filter, "functions": functions},
        )
        self._schema, self._program = schema, _compile(spec, schema)
        check_labels(self._program.labels, self._program.features)
        self._expressions = spec.model_dump(include={"features", "artifacts", "labels"})

    def expand(self, elements: beam.PCollection) -> Any:  # Beam warns about a tuple's annotation.
        batches = _as_batches(elements, self._schema)
        program, split = self._program, _split_before(batches)
        self._origin = [(source._spec, split) for source in upstream(batches, ReadSource)]
        batches = _with_splits(batches)
        kept = batches | beam.ParDo(Filter(program)) if program.filters else batches
        # Every analyzer gets a table, even if no row reaches it.
        no_rows = batches.pipeline | "No rows" >> beam.Create([program.no_rows().to_arrow()])
        fitted_on = (kept, no_rows) | beam.Flatten()
        tables = no_rows | "No statistics" >> beam.Map(lambda _: {})
        for number, positions in enumerate(program.phases(), 1):
            buckets = (
                fitted_on
                | f"Summarise {number}" >> Broadcast(Summarise(program, positions), tables)
                | f"CombinePerKey {number}" >> beam.CombinePerKey(MergeSummaries())
            )
            finishing = Calling(_finish, program, positions)
            tables |= f"Finish {number}" >> Broadcast(finishing, buckets, gathers=True)
        if label_statistics(program, {}):
            by_split = fitted_on | beam.ParDo(CountSplits()) | "Rows" >> _total(_add_splits)
            tables |= "Labels" >> Broadcast(Calling(_checked, program, split), by_split)
        sampler = RowSampler.of(program, program.inputs.keys() - _derived(self._schema))
        noted = fitted_on | beam.ParDo(NoteInputs(program, sampler))
        counts = noted | "Inputs" >> _total(_add_counts)
        fitted = tables | "State" >> Broadcast(Calling(_state, program, self._expressions), counts)
        return Transformed(kept | "Apply" >> Broadcast(Apply(program), tables), fitted)


class WriteDataset(beam.PTransform):
    """A transform that shuffles rows into a dataset, and gives its path once it is committed.

    Only dicts and `beam.Row`s need a `schema`. The other arguments are the keys of `output`.

    >>> import apache_beam as beam
    >>> with beam.Pipeline("FnApiRunner") as pipeline:
    ...     batches = pipeline | shardmill.ReadSource(files="rides.csv")
    ...     _ = batches | shardmill.WriteDataset("out/copy", shards=2)
    >>> shardmill.Manifest.read("out/copy").rows.written
    {'train': 100}
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        schema: pa.Schema | None = None,
        fitted: beam.PCollection | None = None,
        overwrite: bool = False,
        **output: Any,
    ) -> None:
        super().__init__()
        path = locations.resolve(os.fspath(path), os.getcwd())
        self._output, self._fitted = validate(OutputSpec, {"path": path, **output}), fitted
        self._schema, self._destination = schema, Destination(path, new_run(), overwrite)
        self._destination.admits(stored_manifest(path), "", [])

    def expand(self, elements: beam.PCollection) -> beam.PCollection:
        batches = _as_batches(elements, self._schema)
        output, destination = self._output, self._destination
        temporary = temporary_folder(elements.pipeline)
        scratch = destination.scratch_in(temporary) if temporary else destination.scratch
        exchange = ShuffleExchange(Scratch(scratch))
        # With no rows at all, the totals must still come to be, and be refused.
        no_rows = batches.pipeline | "No rows" >> beam.Create([[]])
        begun = no_rows | "Begin" >> beam.Map(lambda _: begin_run(destination, temporary))
        groups = _with_splits(batches) | beam.BatchElements(
            _PACK_BYTES, _PACK_BYTES, element_size_fn=lambda batch: max(batch.nbytes, 1)
        )
        fitted = self._fitted or no_rows | "No fit" >> beam.Map(lambda _: None)
        fitters = [] if self._fitted is None else upstream(self._fitted, FitAndApply)
        origin = fitters[0]._origin if fitters else []
        return (
            (groups, no_rows)
            | beam.Flatten()
            | "Pack" >> Broadcast(Pack(output, exchange), begun)
            | ExchangeRows(exchange, "rows", partial(_writer_ranges, output, destination, exchange))
            | beam.ParDo(WriteShards(exchange, Workers()))
            | Gather(list)
            | "Commit" >> Broadcast(Calling(_commit, output, destination, exchange, origin), fitted)
        )


def check_split_leaks_nothing(elements: beam.PCollection, program: Program) -> None:
    """Refuse to split rows that earlier transforms have fitted on, or cut into shared windows."""
    splitter = program.splitter
    if not splitter or len(splitter.spec.names) < 2:
        return
    if any(fitter._program.analyzers for fitter in upstream(elements, FitAndApply)):
        raise SpecError(
            "FitAndApply comes before this split, so its statistics would include the held-out "
            "rows; put SplitRows before it, or give its features to MakeDataset"
        )
    deciding = program.columns([*splitter.keys.values(), *(rule.node for rule in splitter.claims)])
    for read in upstream(elements, ReadSource):
        window, source = read._spec.window, read._source
        if not window or (window.stride or window.size) >= window.size:
            continue
        if splitter.hashes_content or (source.schema.keys() - source.derived) & set(deciding):
            raise SpecError(
                "overlapping windows share rows, so this split could put val's rows in train too; "
                "split by what tells the recordings apart, such as `subject` with "
                "`pattern='{subject}.csv'`, or leave `stride` out"
            )


def temporary_folder(pipeline: beam.Pipeline) -> str | None:
    """The pipeline's own folder on GCS. In the output's bucket, soft delete would bill spills."""
    folder = pipeline.options.view_as(GoogleCloudOptions).temp_location
    return folder if folder and folder.startswith("gs://") else None


def begin_run(destination: Destination, temporary: str | None) -> None:
    destination.begin()
    if temporary:
        destination.note_scratch(temporary)


def _as_batches(elements: beam.PCollection, schema: pa.Schema | None) -> beam.PCollection:
    run_every_end(elements.pipeline)
    return elements | beam.ParDo(AsBatches(schema))


def _compile(spec: RowsSpec, schema: pa.Schema) -> Program:
    fields = [field for field in flat_schema(schema) if field.name not in (ROW_ID, SPLIT)]
    types = {field.name: ColumnType.of(field.type) for field in fields}
    return compile_program(
        spec, types, derived=_derived(schema), read_lines=partial(read_lines, os.getcwd())
    )


def _derived(schema: pa.Schema) -> list[str]:
    """The columns that come from a file's name."""
    return [field.name for field in flat_schema(schema) if _DERIVED in (field.metadata or {})]


def _total(add: Callable[[Iterable[Any]], Any]) -> beam.PTransform:
    """The sum of one or more elements. A default for none would come as a side input."""
    return beam.CombineGlobally(add).without_defaults()


def _finish(program: Program, positions: list[int], tables: Any, buckets: Any) -> Any:
    return {**tables, **finish(program.analyzers_at(positions), buckets)}


def _split_before(collection: beam.PCollection) -> SplitSpec | None:
    """The split that the rows have been given. None if they keep those that they came in."""
    return next((rows._split for rows in upstream(collection, SplitRows) if rows._split), None)


def _with_splits(batches: beam.PCollection) -> beam.PCollection:
    """The batches, which must still have their splits if any rows have been held out."""
    split, sources = _split_before(batches), upstream(batches, ReadSource)
    names = split.names if split else [name for read in sources for name in read._spec.splits]
    return batches | "Has splits" >> beam.Map(require_splits) if set(names) - {TRAIN} else batches


def _add_splits(counts: Iterable[Any]) -> Any:
    return sum(counts, Counter())


def _checked(program: Program, split: Any, tables: Any, by_split: Any) -> Any:
    """The tables, unless a statistic of a label has few rows for each key."""
    is_forecast = allows_scalers(split, bool(by_split.keys() - {TRAIN}))
    for statistic in label_statistics(program, {}):
        if not (statistic.is_scaler and is_forecast):
            check_rows_per_key(program, statistic, tables, by_split[TRAIN])
    return tables


def _add_counts(counts: Iterable[Any]) -> Any:
    return sum(counts, RowCounts())


@dataclasses.dataclass(frozen=True, eq=False)
class _SampledFit(Fitted):
    """A fit on its way to `WriteDataset`, with the samples of its rows."""

    samples: RowSamples = dataclasses.field(default_factory=dict)


def _state(program: Program, expressions: dict[str, Any], tables: Any, counts: Any) -> Any:
    missing, with_nan = (
        frozenset(names & program.inputs.keys())
        for names in (counts.missing_inputs, counts.nan_inputs)
    )
    return _SampledFit(program, tables, expressions, missing, with_nan, samples=counts.samples)


def _writer_ranges(
    output: OutputSpec, destination: Destination, exchange: Exchange, totals: Totals
) -> Any:
    census = totals.census
    if not census.rows:
        raise DataError("there are no rows to write")
    try:
        census.splits = {
            check_split_name(name): split for name, split in sorted(census.splits.items())
        }
    except ValueError as error:
        raise DataError(str(error)) from None
    return settle_writers(totals, output, destination, exchange)


def _commit(
    output: OutputSpec,
    destination: Destination,
    exchange: Exchange,
    origin: Any,
    shards: Any,
    fitted: Any,
) -> str:
    """Commit the shards. `origin` has the source and split of the rows that made `fitted`."""
    if not destination.is_committed():  # A runner may repeat this, and staging is then gone.
        if fitted and fold_sums(fitted.program):
            runs = [
                RunRows.of(source, split, list_inputs(source)[1], None) for source, split in origin
            ]
            runs = runs or [RunRows(files=[], source={}, split=None)]  # The rows came from no file.
            runs = [run.with_content(fitted.samples) for run in runs]
            folder = locations.join(destination.staging, destination.fitted)
            FittedRows(train_rows=None, runs=runs).save_with_fit(folder)
        spec = {"output": output.model_dump(mode="json", exclude_defaults=True)}
        commit(destination, output, settled_totals(exchange), shards, fitted, spec=spec)
    return destination.dataset
