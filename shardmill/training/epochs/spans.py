"""Which rows of which files a worker reads, and how many of them it mixes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

OPEN_FILES = 16  # A shuffled epoch reads so many at once.
MIXED_BYTES = 16 << 20  # It draws each row from about so many.


class Span(NamedTuple):
    """A range of one file's rows."""

    file: int
    start: int
    rows: int


def share_of(file_rows: Sequence[int], index: int, count: int) -> list[Span]:
    """One worker's even share of all rows."""
    sizes = np.array(file_rows, np.int64)
    total, file_starts = int(sizes.sum()), sizes.cumsum() - sizes
    starts, ends = (np.clip(total * i // count - file_starts, 0, sizes) for i in (index, index + 1))
    spans = np.stack([np.arange(len(sizes)), starts, ends - starts], axis=1)[ends > starts]
    return [Span(*span) for span in spans.tolist()]
