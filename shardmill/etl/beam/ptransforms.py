"""The job's steps as transforms for a pipeline of your own. Elements are Arrow record batches.

Two extra columns travel with the rows: `shardmill:row`, an id that seeds the shuffle, and
`shardmill:split`. Batches without them work too, and are then all train.
"""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import apache_beam as beam
import numpy as np
import pyarrow as pa

from shardmill.core import locations
from shardmill.core.errors import DataError, SpecError
from shardmill.core.kernels.xxh64 import scramble
from shardmill.core.rows import TRAIN, Rows
from shardmill.core.schema import ROW_ID, SPLIT, ColumnType, Schema
from shardmill.etl.beam.combine import MergeSummaries
from shardmill.etl.beam.stages import Spread
from shardmill.etl.lookup_files import read_lines
from shardmill.etl.sink import Visit, WriteShards
from shardmill.etl.steps.committing import describe
from shardmill.etl.steps.writing import Sink
from shardmill.io.dataset.census import Tally
from shardmill.io.dataset.commit.destination import Destination, new_run
from shardmill.io.dataset.fitted import Fitted
from shardmill.io.dataset.manifest import Shard
from shardmill.io.formats.format import Piece
from shardmill.io.sources.source import Source, row_ids
from shardmill.spec.output import OutputSpec
from shardmill.spec.rows import RowsSpec
from shardmill.spec.section import check_split_name
from shardmill.spec.source import SourceSpec
from shardmill.spec.whole import validate
from shardmill.transforms.analyzers.summaries import finish, keyed_summaries
from shardmill.transforms.compiler import check_labels, compile_program
from shardmill.transforms.expressions.canonical import hash_rows
from shardmill.transforms.expressions.graph import Tables
from shardmill.transforms.program import Program

_PIECE_BYTES = 64 << 20
_BATCH_BYTES = 4 << 20
_DERIVED = b"shardmill:derived"


class ReadSource(beam.PTransform):
    """Read files. The arguments are the keys of a spec's `source`."""

    def __init__(self, **source: Any) -> None:
        super().__init__()
        self._source, self._inputs = Source.open(
            validate(SourceSpec, source).relative_to(os.getcwd())
        )

    @property
    def schema(self) -> pa.Schema:
        """The columns that were found."""
        derived = self._source.derived
        return pa.schema(
            pa.field(name, kind.arrow, metadata={_DERIVED: b"1"} if name in derived else None)
            for name, kind in self._source.schema.items()
        )

    def expand(self, pipeline: beam.Pipeline) -> beam.PCollection:
        source = self._source

        def read(piece: Piece) -> Iterator[pa.RecordBatch]:
            for chunk in source.read(piece, source.schema, strict=True):
                ids, split = row_ids(piece.input, chunk), (piece.input.split or TRAIN,)
                yield Rows(chunk.columns, ids, np.zeros(len(ids), np.int64), split).to_arrow()

        pieces = partial(source.cut, piece_bytes=_PIECE_BYTES)
        return pipeline | beam.Create(self._inputs) | Spread(pieces) | beam.FlatMap(read)


class SplitRows(beam.PTransform):
    """Filter rows, and give each its split. Other arguments are the keys of a spec's `split`."""

    def __init__(self, schema: pa.Schema, *, filter: Sequence[str] = (), **split: Any) -> None:
        super().__init__()
        spec = validate(RowsSpec, {"filter": filter, "split": split or None})
        self._program = _compile(spec, schema)
        if self._program.analyzers:
            raise SpecError("a filter on a statistic needs a fit, so give it to FitAndApply")

    def expand(self, batches: beam.PCollection) -> beam.PCollection:
        program = self._program

        def split(batch: pa.RecordBatch) -> pa.RecordBatch:
            rows = _rows(batch, program.inputs)
            return program.split(program.filter(rows, program.filters, {}, Counter())).to_arrow()

        return batches | beam.Map(split)


class Transformed(NamedTuple):
    rows: beam.PCollection
    fitted: beam.PCollection  # One element, for `WriteDataset`.


class FitAndApply(beam.PTransform):
    """Fit statistics on the train rows, and compute `features` for all. Gives `Transformed`."""

    def __init__(
        self,
        schema: pa.Schema,
        features: Mapping[str, str],
        *,
        labels: Sequence[str] = (),
        filter: Sequence[str] = (),
    ) -> None:
        super().__init__()
        spec = validate(RowsSpec, {"features": features, "labels": labels, "filter": filter})
        self._program = _compile(spec, schema)
        check_labels(spec.labels, self._program.features)
        self._expressions = spec.model_dump(include={"features", "artifacts", "labels"})

    def expand(self, batches: beam.PCollection) -> Any:  # Beam warns about a tuple's annotation.
        program, expressions = self._program, self._expressions
        no_rows = batches.pipeline | "No rows" >> beam.Create([program.no_rows().to_arrow()])
        fitted_on = (batches, no_rows) | beam.Flatten()
        tables = no_rows | "No statistics" >> beam.Map(lambda _: {})
        for number, positions in enumerate(program.phases(), 1):
            known = beam.pvalue.AsSingleton(tables)
            buckets = (
                fitted_on
                | f"Summarise {number}" >> beam.FlatMap(_summarise, program, positions, known)
                | f"Combine {number}" >> beam.CombinePerKey(MergeSummaries())
            )
            tables |= f"Finish {number}" >> beam.Map(
                _finish, program, positions, beam.pvalue.AsIter(buckets)
            )
        optional = (
            fitted_on
            | "Missing"
            >> beam.Map(lambda batch: {n for n in program.inputs if batch[n].null_count})
            | beam.CombineGlobally(lambda names: set().union(*names))
        )
        fitted = tables | "State" >> beam.Map(
            lambda known, names: Fitted(program, known, expressions, frozenset(names)),
            beam.pvalue.AsSingleton(optional),
        )
        rows = batches | "Apply" >> beam.Map(_apply, program, beam.pvalue.AsSingleton(tables))
        return Transformed(rows, fitted)


class WriteDataset(beam.PTransform):
    """Shuffle rows into a dataset. The other arguments are the keys of a spec's `output`."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        fitted: beam.PCollection | None = None,
        overwrite: bool = False,
        **output: Any,
    ) -> None:
        super().__init__()
        path = locations.resolve(os.fspath(path), os.getcwd())
        destination = Destination(path, new_run(), overwrite)
        destination.check()
        self._sink = Sink(
            validate(OutputSpec, {"path": path, **output}), destination, None, levels=2
        )
        self._fitted = fitted

    def expand(self, batches: beam.PCollection) -> beam.PCollection:
        sink = self._sink
        groups = batches | beam.BatchElements(
            _BATCH_BYTES, _BATCH_BYTES, element_size_fn=lambda batch: max(batch.nbytes, 1)
        )
        # With no rows at all, the tally must still come to be, and be refused.
        groups = (groups, batches.pipeline | "No rows" >> beam.Create([[]])) | beam.Flatten()

        def scan(label: str, after: beam.PCollection | None, visit: Visit) -> beam.PCollection:
            def pack_group(group: list[pa.RecordBatch], context: Any) -> Any:
                return visit(lambda tally: tally.pack(map(_rows, group), sink.output.seed), context)

            context = None if after is None else beam.pvalue.AsSingleton(after)
            return groups | label >> beam.FlatMap(pack_group, context)

        fitted = None if self._fitted is None else beam.pvalue.AsSingleton(self._fitted)
        return (
            groups | WriteShards(sink, scan, _check) | "Commit" >> beam.Map(_commit, sink, fitted)
        )


def _compile(spec: RowsSpec, schema: pa.Schema) -> Program:
    fields = [field for field in schema if field.name not in (ROW_ID, SPLIT)]
    types = {field.name: ColumnType.of(field.type) for field in fields}
    derived = [field.name for field in fields if _DERIVED in (field.metadata or {})]
    return compile_program(
        spec, types, derived=derived, read_lines=partial(read_lines, os.getcwd())
    )


def _rows(batch: pa.RecordBatch, schema: Schema | None = None) -> Rows:
    rows = Rows.from_arrow(batch)
    for name, kind in (schema or {}).items():
        if (found := rows.columns[name].type if name in rows.columns else "absent") != kind:
            raise DataError(f"column {name!r} is {kind} in the schema, but {found} in a batch")
    if ROW_ID in batch.schema.names:
        return rows
    return replace(rows, ids=hash_rows(list(rows.columns.values()), 0) ^ scramble(rows.ids, 0))


def _summarise(
    batch: pa.RecordBatch, program: Program, positions: list[int], tables: Tables
) -> Any:
    rows = program.filter(_rows(batch, program.inputs), program.filters, {}, Counter())
    summaries = program.summarise(rows, positions, tables)
    return keyed_summaries(program.analyzers_at(positions), [summaries])


def _finish(tables: Tables, program: Program, positions: list[int], buckets: Any) -> Tables:
    return {**tables, **finish(program.analyzers_at(positions), buckets)}


def _apply(batch: pa.RecordBatch, program: Program, tables: Tables) -> pa.RecordBatch:
    rules = [*program.filters, *program.fitted_filters]
    rows = program.filter(_rows(batch, program.inputs), rules, tables, Counter())
    return program.apply(rows, tables)[0].to_arrow()


def _check(tally: Tally) -> Tally:
    tally.read = sum(split.rows for split in tally.splits.values())
    tally.splits = dict(sorted(tally.splits.items()))
    if not tally.read:
        raise DataError("there are no rows to write")
    for name in tally.splits:
        try:
            check_split_name(name)
        except ValueError as error:
            raise DataError(str(error)) from None
    return tally


def _commit(written: tuple[Tally, list[Shard]], sink: Sink, fitted: Fitted | None) -> str:
    destination = sink.destination
    if fitted:
        fitted.save(locations.join(destination.staging, destination.fitted))
    manifest = describe(
        sink,
        *written,
        spec={"output": sink.output.model_dump(mode="json", exclude_defaults=True)},
        labels=fitted.program.labels if fitted else (),
        fitted=destination.fitted if fitted else None,
    )
    destination.commit(manifest)
    return destination.dataset
