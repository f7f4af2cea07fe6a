"""The `DoFn`s of the public transforms. Their elements are Arrow record batches."""

import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import apache_beam as beam
import numpy as np
import pyarrow as pa

from shardmill.core.errors import DataError
from shardmill.core.kernels.xxh64 import scramble
from shardmill.core.rows import Rows
from shardmill.core.schema import ROW_ID, SPLIT, Schema
from shardmill.etl.beam import metrics
from shardmill.etl.counts import RowCounts
from shardmill.etl.exchange.exchange import Exchange
from shardmill.etl.read.batches import filter_rows, in_slices, read_chunks, split_rows, to_rows
from shardmill.etl.write.features import apply_features, note_inputs, pack_rows
from shardmill.io.sources.source import Source
from shardmill.spec.output import OutputSpec
from shardmill.transforms.analyzers.summaries import keyed_summaries
from shardmill.transforms.expressions.canonical import hash_rows
from shardmill.transforms.program import Program
from shardmill.transforms.row_samples import RowSampler

_SENDERS = 1 << 16
_IDS_BY_CONTENT = b"shardmill:ids_by_content"  # In a batch's metadata.


class Read(beam.DoFn):
    """Decodes a piece of a file into batches, with row ids and given splits."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def process(self, piece: Any) -> Iterator[Any]:
        for group in read_chunks(self._source, [piece], self._source.schema, strict=True):
            metrics.ROWS_READ.inc(len(rows := to_rows(group)))
            yield rows.to_arrow()


class _ProgramDoFn(beam.DoFn):
    """A `DoFn` that runs a part of a program on slices of each batch."""

    def __init__(self, program: Program) -> None:
        self._program = program

    def _slices(self, batch: pa.RecordBatch) -> Iterator[Rows]:
        if self._program.needs_row_places and _has_ids_by_content(batch):
            raise DataError(
                f"target_encode draws its folds from the column {ROW_ID}, which these batches "
                "lack; read them with ReadSource, or add it before SplitRows, as a uint64 that "
                "no two rows share"
            )
        return in_slices(self._program, _rows(batch, self._program.inputs))


class Filter(_ProgramDoFn):
    """Drops the rows that fail a filter without statistics."""

    def process(self, batch: Any) -> Iterator[Any]:
        for rows in self._slices(batch):
            kept = filter_rows(self._program, rows, Counter())
            metrics.ROWS_DROPPED.inc(len(rows) - len(kept))
            yield _passed_on(kept, batch)


class Split(_ProgramDoFn):
    """Gives each row its split."""

    def process(self, batch: Any) -> Iterator[Any]:
        for rows in self._slices(batch):
            yield _passed_on(split_rows(self._program, rows, Counter()), batch)


class Summarise(_ProgramDoFn):
    """Reduces a batch to summaries for one phase, keyed by analyzer and bucket."""

    def __init__(self, program: Program, positions: list[int]) -> None:
        super().__init__(program)
        self._positions = positions

    def process(self, batch: Any, tables: Any) -> Iterator[Any]:
        program, positions = self._program, self._positions
        summaries = (program.summarise(rows, positions, tables) for rows in self._slices(batch))
        yield from keyed_summaries(program.analyzers_at(positions), summaries)


class NoteInputs(_ProgramDoFn):
    """Finds the inputs that are ever missing or NaN, and samples the rows for `target_encode`."""

    def __init__(self, program: Program, sampler: RowSampler | None) -> None:
        super().__init__(program)
        self._sampler = sampler

    def process(self, batch: Any) -> Iterator[Any]:
        note_inputs(rows := _rows(batch, self._program.inputs), counts := RowCounts())
        if self._sampler:
            self._sampler.sample(rows, counts.samples)
        yield counts


class CountSplits(beam.DoFn):
    """Counts a batch's rows in each split."""

    def process(self, batch: Any) -> Iterator[Any]:
        rows = Rows.from_arrow(batch)
        yield Counter(rows.count_by_split(np.ones(len(rows), bool)))


class Apply(_ProgramDoFn):
    """Computes the features of the rows that pass the filters on statistics."""

    def process(self, batch: Any, tables: Any) -> Iterator[Any]:
        for rows in self._slices(batch):
            kept = self._program.filter(rows, self._program.fitted_filters, tables, Counter())
            features = apply_features(self._program, kept, tables, RowCounts())
            metrics.ROWS_DROPPED.inc(len(rows) - len(features))
            yield features.to_arrow()


class Pack(beam.DoFn):
    """Packs the rows of a list of batches, and sends them into the shuffle."""

    def __init__(self, output: OutputSpec, exchange: Exchange) -> None:
        self._output, self._exchange = output, exchange

    def process(self, batches: Any, begun: Any) -> Iterator[Any]:
        counts = RowCounts(read=sum(map(len, batches)))
        sent = pack_rows(map(_rows, batches), counts, self._output, self._exchange)
        # The number only spreads the adding up, and the host's generator is not ours to draw from.
        yield random.SystemRandom().randrange(_SENDERS), sent


def require_splits(batch: Any) -> Any:
    """The batch, unless a transform of the user's has dropped its splits."""
    if SPLIT not in batch.schema.names:
        raise DataError(
            f"these rows were split, but a batch lacks the column {SPLIT}, so its held-out rows "
            "would become train; keep that column in your own transforms"
        )
    return batch


def _has_ids_by_content(batch: pa.RecordBatch) -> bool:
    """Whether a batch's row ids are, or will be, hashes of its content.

    Such ids would put equal rows in one fold, so that a row's fold would tell its label.
    """
    return ROW_ID not in batch.schema.names or _IDS_BY_CONTENT in (batch.schema.metadata or {})


def _passed_on(rows: Rows, origin: pa.RecordBatch) -> pa.RecordBatch:
    marks = {_IDS_BY_CONTENT: b"1"} if _has_ids_by_content(origin) else None
    return rows.to_arrow().replace_schema_metadata(marks)


def _rows(batch: pa.RecordBatch, schema: Schema | None = None) -> Rows:
    rows = Rows.from_arrow(batch)
    for name, kind in (schema or {}).items():
        if (found := rows.columns[name].type if name in rows.columns else "absent") != kind:
            raise DataError(f"column {name!r} is {kind} in the schema, but {found} in a batch")
    if ROW_ID in batch.schema.names:
        return rows
    return replace(rows, ids=hash_rows(list(rows.columns.values()), 0) ^ scramble(rows.ids, 0))
