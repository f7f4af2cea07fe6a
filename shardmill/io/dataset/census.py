"""What is known of the packed rows. Counts travel as data, so that retries keep them exact."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise, zip_longest

import numpy as np

from shardmill.core.columns import offsets_of
from shardmill.core.errors import DataError
from shardmill.core.kernels.compiler import Flags, Ints
from shardmill.core.kernels.xxh64 import scramble
from shardmill.core.rows import RowError, Rows
from shardmill.core.schema import FLOATS
from shardmill.io.exchange.blocks import Block
from shardmill.io.exchange.spills import Run
from shardmill.io.formats.tfrecord.encoder import ExampleEncoder
from shardmill.io.formats.tfrecord.features import Feature
from shardmill.io.formats.tfrecord.framing import MAX_RECORD_BYTES
from shardmill.io.formats.tfrecord.packing import feature_of, pack

HISTOGRAM_BITS = 14


@dataclass
class SplitTally:
    rows: int = 0
    record_bytes: int = 0  # With varints unpadded.
    histogram: Ints = field(default_factory=lambda: np.zeros(1 << HISTOGRAM_BITS, np.int64))
    missing: Counter[str] = field(default_factory=Counter)
    nan: Counter[str] = field(default_factory=Counter)
    unseen: Counter[str] = field(default_factory=Counter)
    runs: list[Run] = field(default_factory=list)


@dataclass
class Tally:
    read: int = 0
    filtered: Counter[str] = field(default_factory=Counter)
    rejected: Counter[str] = field(default_factory=Counter)
    first_rejected: str = ""
    quarantine: list[str] = field(default_factory=list)  # Names of files of bad records.
    optional: set[str] = field(default_factory=set)  # Inputs that a written row lacked.
    features: dict[str, Feature] = field(default_factory=dict)
    varint_bytes: Counter[str] = field(default_factory=Counter)  # Each feature's longest.
    splits: dict[str, SplitTally] = field(default_factory=dict)

    def split(self, name: str) -> SplitTally:
        if name not in self.splits:
            self.splits[name] = SplitTally()
        return self.splits[name]

    def merge(self, other: "Tally") -> "Tally":
        self.read += other.read
        self.filtered.update(other.filtered)
        self.rejected.update(other.rejected)
        self.first_rejected = min(
            filter(None, (self.first_rejected, other.first_rejected)), default=""
        )
        self.quarantine += other.quarantine
        self.optional |= other.optional
        self.varint_bytes |= other.varint_bytes
        self._expect(other.features)
        for name, theirs in other.splits.items():
            ours = self.split(name)
            for key, value in vars(theirs).items():
                setattr(ours, key, getattr(ours, key) + value)
        return self

    def count(self, rows: Rows, counter: str, name: str, flags: Flags) -> None:
        """Add flagged rows to `missing`, `nan` or `unseen`."""
        for split, count in rows.count_by_split(flags).items() if flags.any() else ():
            if count:
                getattr(self.split(split), counter)[name] += count

    def pack(self, batches: Iterable[Rows], seed: int) -> Iterator[tuple[str, Block]]:
        """Count the rows, and give them as blocks by split, each row with its shuffle key."""
        encoder = None
        for rows in batches:
            self._expect({name: feature_of(column.type) for name, column in rows.columns.items()})
            self._inspect(rows)
            encoder = encoder or ExampleEncoder(self.features)
            order = np.argsort(rows.splits.astype(np.uint16), kind="stable")
            ids = rows.ids[order]
            block = Block(scramble(ids, seed), *pack(rows.columns, self.features, order))
            sizes = encoder.sizes(block.data, block.offsets[:-1])
            if sizes.max(initial=0) > MAX_RECORD_BYTES:
                detail = f"its output has {sizes.max()} bytes, and the limit is {MAX_RECORD_BYTES}"
                raise RowError("record too large", detail, ids[[sizes.argmax()]])
            bounds = offsets_of(np.bincount(rows.splits, minlength=len(rows.split_names))).tolist()
            for name, (start, stop) in zip(rows.split_names, pairwise(bounds), strict=True):
                split, part = self.split(name), block.part(start, stop)
                if len(part):
                    split.rows += len(part)
                    split.record_bytes += int(sizes[start:stop].sum())
                    np.add.at(split.histogram, (part.keys >> 64 - HISTOGRAM_BITS).view(np.int64), 1)
                    yield name, part

    def _expect(self, features: dict[str, Feature]) -> None:
        """Packed rows do not name their features, so even the order must agree."""
        pairs = zip_longest(self.features.items(), features.items())
        for pair in pairs if features and self.features else ():
            if pair[0] != pair[1]:
                ours, theirs = (f"{one[0]!r} ({one[1].type})" if one else "nothing" for one in pair)
                raise DataError(f"one batch has the column {ours} where another has {theirs}")
        self.features = self.features or dict(features)

    def _inspect(self, rows: Rows) -> None:
        for name, column in rows.columns.items():
            if column.valid is not None:
                self.count(rows, "missing", name, ~column.valid)
            if column.dtype == "bytes" or not column.values.size:
                continue
            if column.dtype in FLOATS and np.isnan(column.values.min()):
                flags = np.isnan(column.values).reshape(len(column.values), -1).any(axis=1)
                if column.offsets is not None:
                    flags = np.diff(np.r_[0, np.cumsum(flags)][column.offsets]) > 0
                self.count(
                    rows, "nan", name, flags if column.valid is None else flags & column.valid
                )
            elif self.features[name].encoding == "int64_list":
                values = column.values
                if column.valid is not None and column.offsets is None:
                    values = values[column.valid]
                bits = 64 if values.min(initial=0) < 0 else int(values.max(initial=0)).bit_length()
                self.varint_bytes[name] = max(self.varint_bytes[name], 1, -(-bits // 7))
