"""A batch of rows on its way through a job."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from shardmill.core.columns import Column, Texts, to_batch
from shardmill.core.errors import DataError
from shardmill.core.schema import ROW_ID, SPLIT

TRAIN = "train"


class RowError(DataError):
    """A fault in some rows of a batch. The caller that knows their file adds it to the message."""

    def __init__(self, cause: str, detail: str = "", rows: ArrayLike = ()) -> None:
        super().__init__(f"{cause}: {detail}")
        self.cause, self.detail, self.rows = cause, detail, np.array(rows, np.uint64)


@dataclass(frozen=True, eq=False)
class Rows:
    """A batch of rows: their columns, and each row's id and split."""

    columns: dict[str, Column]
    ids: NDArray[np.uint64]  # Unique, and the same in every run on the same inputs.
    splits: NDArray[np.int64]  # Positions in `split_names`.
    split_names: tuple[str, ...] = (TRAIN,)

    def __len__(self) -> int:
        return len(self.ids)

    @classmethod
    def concatenate(cls, parts: Sequence["Rows"]) -> "Rows":
        """One batch of several, which have the same columns and `split_names`."""
        columns = {
            name: Column.concatenate([part.columns[name] for part in parts])
            for name in parts[0].columns
        }
        ids = np.concatenate([part.ids for part in parts])
        splits = np.concatenate([part.splits for part in parts])
        return cls(columns, ids, splits, parts[0].split_names)

    def in_split(self, name: str) -> NDArray[np.bool_]:
        return self.splits == (self.split_names.index(name) if name in self.split_names else -1)

    def count_by_split(self, flags: NDArray[np.bool_]) -> dict[str, int]:
        """The number of flagged rows in each split that has any."""
        counts = {name: np.count_nonzero(flags & self.in_split(name)) for name in self.split_names}
        return {name: int(count) for name, count in counts.items() if count}

    def among(self, split_names: tuple[str, ...]) -> "Rows":
        """The same rows in the same splits, numbered by a list that has all their names."""
        positions = np.array([split_names.index(name) for name in self.split_names])
        return replace(self, splits=positions[self.splits], split_names=split_names)

    def keep(self, flags: NDArray[np.bool_]) -> "Rows":
        return self if flags.all() else self.take(np.flatnonzero(flags))

    def take(self, rows: NDArray[np.int64]) -> "Rows":
        columns = {name: column.take(rows) for name, column in self.columns.items()}
        return Rows(columns, self.ids[rows], self.splits[rows], self.split_names)

    def part(self, start: int, stop: int) -> "Rows":
        return self if stop - start == len(self) else self.take(np.arange(start, stop))

    def adding(self, columns: dict[str, Column]) -> "Rows":
        return replace(self, columns=self.columns | columns)

    def select(self, names: Iterable[str]) -> "Rows":
        return replace(self, columns={name: self.columns[name] for name in names})

    def to_arrow(self) -> pa.RecordBatch:
        batch = to_batch(self.columns | {ROW_ID: Column("uint64", self.ids)})
        names = Texts.from_list([name.encode() for name in self.split_names]).pool
        codes = Column("int16", self.splits.astype(np.int16)).to_arrow()
        splits = pa.DictionaryArray.from_arrays(codes, names.view(pa.large_string()))
        return batch.append_column(SPLIT, splits)

    @classmethod
    def from_arrow(cls, batch: pa.RecordBatch) -> "Rows":
        """An Arrow batch as rows. Those without a split are train, and ids default to positions."""
        arrays = dict(zip(batch.schema.names, batch.columns, strict=True))
        splits, ids = arrays.pop(SPLIT, None), arrays.pop(ROW_ID, None)
        columns = {}
        for name, array in arrays.items():
            try:
                columns[name] = Column.from_arrow(array)
            except DataError as error:
                raise DataError(f"column {name!r}: {error}") from None
        numbers = np.arange(len(batch)) if ids is None else Column.from_arrow(ids).values
        rows = cls(columns, numbers.astype(np.uint64), np.zeros(len(batch), np.int64))
        if splits is None:
            return rows
        if splits.null_count:
            raise DataError(f"column {SPLIT!r} has a missing value")
        splits = splits.dictionary_encode()
        codes = Column.from_arrow(splits.indices).values.astype(np.int64)
        return replace(rows, splits=codes, split_names=tuple(splits.dictionary.to_pylist()))


def values_text(columns: Iterable[Column]) -> str:
    """The first row of some columns, for a message."""

    def text(column: Column) -> str:
        array = column.take(np.zeros(1, np.int64)).to_arrow()
        if column.dtype == "timestamp" and not column.type.shape:
            array = array.cast(pa.string())
        (value,) = array.to_pylist()
        value = value.decode(errors="replace") if isinstance(value, bytes) else value
        return "missing" if value is None else repr(value)[:80]

    return ", ".join(map(text, columns))
