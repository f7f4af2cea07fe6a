"""The exchange on one machine, where each receiver reads its range straight from the spills.

A slice of the keys is deleted as soon as all its ranges are read, so the spills and the dataset are
never both on disk whole.
"""

import os
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from shardmill.core.blocks import Block
from shardmill.etl.exchange.exchange import (
    MIN_RANGE_BYTES,
    Delivery,
    Exchange,
    KeyRange,
    even_ranges,
)
from shardmill.etl.exchange.spills import Spill, read_range, sort_on_disk
from shardmill.io.storage import files

MAX_SPILLS = 256  # With more than this in a slice, a receiver first merges its range of them.
_MAX_RANGES = 256


class LocalExchange(Exchange):
    """The exchange whose receivers read the spills from a disk that they share."""

    buffer_bytes = 32 << 20
    slices = 8
    keeps_rows = True

    def range_count(self, size: int) -> int:
        return min(size // MIN_RANGE_BYTES + 1, _MAX_RANGES)

    def dispatch(self, spills: list[Spill], ranges: list[KeyRange[Any]]) -> list[Any]:
        deliveries = [_SpilledRange(keys, [], self.scratch.new_path("read")) for keys in ranges]
        for lane in dict.fromkeys(keys.lane for keys in ranges):
            in_lane = [spill for spill in spills if spill.lane == lane]
            for first, last in even_ranges(self.slices):
                readers = [reader for reader in deliveries if reader.needs(lane, first, last)]
                own = [spill for spill in in_lane if first <= spill.first_key <= last]
                shared = _Slice(own, [reader.receipt for reader in readers])
                for reader in readers:
                    reader.slices.append(shared)
        # Beam would pickle each range several times, with all the spills of its slices.
        return self.scratch.shelve([deliveries])

    def route(self, item: Any) -> Iterator[tuple[Hashable, Any]]:
        yield 0, item  # As one element, from which the pool takes a range at a time.

    def collect(self, key: Any, values: Iterable[Any]) -> list[Delivery[Any]]:
        return [delivery for shelved in values for delivery in shelved.load()]


@dataclass(frozen=True)
class _Slice:
    """The spills of one slice of a lane's keys."""

    spills: list[Spill]
    receipts: list[str]  # Of all ranges that need it.

    @property
    def is_read(self) -> bool:
        return all(map(os.path.exists, reversed(self.receipts)))


@dataclass(frozen=True)
class _SpilledRange:
    keys: KeyRange[Any]
    slices: list[_Slice]
    receipt: str  # A file that is there once the range has been read.

    @property
    def size(self) -> int:
        return self.keys.size

    def needs(self, lane: str, first_key: int, last_key: int) -> bool:
        keys = self.keys
        return keys.lane == lane and keys.first_key <= last_key and first_key <= keys.last_key

    def open(self) -> tuple[Any, Iterator[Block]]:
        return self.keys.purpose, self._blocks()

    def _blocks(self) -> Iterator[Block]:
        keys = self.keys.first_key, self.keys.last_key
        for shared in self.slices:
            if len(shared.spills) <= MAX_SPILLS:
                yield from read_range(shared.spills, *keys)
            else:
                parts = (part for spill in shared.spills for part in read_range([spill], *keys))
                yield from sort_on_disk(parts, os.path.dirname(self.receipt))
        files.write_bytes(self.receipt, b"")
        spent = [shared for shared in self.slices if shared.is_read]
        files.discard_local([spill.path for shared in spent for spill in shared.spills])
