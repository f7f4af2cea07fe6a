"""manifest.json, the description of a dataset.

Its layout is a stored format; see docs/formats.md.
"""

import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, Literal

from pydantic import BaseModel, ValidationError
from pydantic_core import to_json

from shardmill.core import locations
from shardmill.core.errors import DataError, SpecError, did_you_mean
from shardmill.dataset.upgrade import MANIFEST_VERSION, upgrade
from shardmill.io.formats.tfrecord.features import Feature, RecordLayout
from shardmill.io.storage import files
from shardmill.io.storage.files import File

_FILE = "profile.json"

MANIFEST = "manifest.json"
BASE_PARTITION = "base"
SHARD_SECTIONS = 16


class ColumnProfile(BaseModel):
    missing: float  # The share of rows that are missing, empty or not finite.
    of: Literal["values", "lengths"] = "values"  # What `mean` and `std` describe.
    mean: float | None = None  # None for times, and where there is no finite value.
    std: float | None = None


class InputProfile(BaseModel):
    """A small profile of the inputs of the rows that a run wrote.

    Each partition has one in the manifest. A fit keeps the profile of the run that made it, which
    stays when that partition is replaced or dropped.
    """

    rows: int
    dropped: float  # The share of the rows read that were filtered or rejected.
    columns: dict[str, ColumnProfile]
    unseen: dict[str, float]  # The share of rows that met a key absent from the fit, by expression.

    @classmethod
    def of_fit(cls, folder: str) -> "InputProfile | None":
        """The profile in a folder of fitted state. An older fit has none."""
        path = locations.join(folder, _FILE)
        try:
            return cls.model_validate_json(files.read_bytes(path))
        except FileNotFoundError:
            return None
        except ValidationError as error:
            raise DataError(f"{path} is damaged: {error.errors()[0]['msg']}") from None

    def save_with_fit(self, folder: str) -> None:
        files.write_bytes(locations.join(folder, _FILE), self.model_dump_json(indent=1).encode())


class Shard(BaseModel):
    path: str  # Relative to the dataset.
    records: int
    bytes: int  # Of the file as stored.
    crc32c: int  # Of the file as stored.
    # Where each sixteenth of the records starts, in a large plain shard that has no layout.
    section_offsets: list[int] = []


class SplitFiles(BaseModel):
    """The shards of one split in one partition. An empty split has no shards."""

    shards: list[Shard] = []
    layout: RecordLayout | None = None  # Only where all features are numeric, fixed and present.
    missing: dict[str, int] = {}  # Rows without a value, by feature; zeros are left out.
    nan: dict[str, int] = {}  # Rows that hold a NaN.
    unseen: dict[str, int] = {}  # Rows that met a key or token absent from the fit, by expression.

    @property
    def records(self) -> int:
        return sum(shard.records for shard in self.shards)


class Accounting(BaseModel):
    """The fate of the rows: read + added = written + filtered + rejected."""

    read: int = 0
    filtered: dict[str, int] = {}  # By the first rule that dropped the row.
    rejected: dict[str, int] = {}  # Quarantined records, by cause.
    written: dict[str, int] = {}  # By split.

    @property
    def added(self) -> int:
        """The rows that `explode` and `group` made, less those that they took."""
        fates = self.written, self.filtered, self.rejected
        return sum(sum(counts.values()) for counts in fates) - self.read


class StepRows(BaseModel):
    """How many rows reached a step, and how many left it."""

    rows_in: int
    rows_out: int


class CheckResult(BaseModel):
    """The result of a check. Only a check under `warn` can have failed."""

    check: str
    passed: bool = True
    values: dict[str, Any] = {}  # Of the statistics in it, by expression. NaN is null.
    failed_rows: int = 0
    failure: str = ""  # In words: the values, and for rows the first that failed.


class FitChange(BaseModel):
    """What `refit` did to one statistic, in tokens or keys. Without keys, it counts as 1."""

    kept: int = 0
    added: int = 0
    fitted_again: int = 0


class JoinRows(BaseModel):
    """What one join did. The first join that reads a table lists its files and bad records."""

    matched: dict[str, int]  # Written rows, by split.
    unmatched: dict[str, int]
    inputs: list[File] = []
    rejected: dict[str, int] = {}  # Quarantined records of its table, by cause.
    quarantine: list[str] = []


class Partition(BaseModel):
    """The part of a dataset that one run added."""

    run: str
    written_by: str = ""  # The version of shardmill. It is empty for one before 0.3.
    fingerprint: str  # Of the spec and the inputs.
    inputs: list[File]
    passed_over: dict[str, int] = {}  # Files that a glob matched and that are no input, by reason.
    rows: Accounting
    splits: dict[str, SplitFiles]
    utf8: list[str] = []  # The features of bytes that were found to be UTF-8 in all its splits.
    quarantine: list[str] = []  # Files of bad records, relative to the dataset.
    fit: str | None = None  # The folder of the fitted state that it was written with.
    checks: list[CheckResult] = []
    refit: dict[str, FitChange] = {}  # By expression. Empty unless `refit` had a fit to start from.
    profile: InputProfile | None = None  # Of the written rows' inputs.
    joins: dict[str, JoinRows] = {}
    steps: dict[str, StepRows] = {}  # By the place in the spec, in the order in which they ran.
    where: dict[str, str] = {}  # Its `split.where`, whose bounds may differ among partitions.
    # By split, the least and greatest value of each column that `where` reads.
    extents: dict[str, dict[str, tuple[Any, Any]]] = {}

    @property
    def paths(self) -> list[str]:
        shards = [shard.path for split in self.splits.values() for shard in split.shards]
        joined = [path for join in self.joins.values() for path in join.quarantine]
        return [*shards, *self.quarantine, *joined]


class Manifest(BaseModel):
    """The description of a dataset: its features, its partitions and their files.

    >>> manifest = shardmill.Manifest.read("out/rides")
    >>> manifest.rows.written
    {'train': 80, 'val': 20}
    """

    format_version: int = MANIFEST_VERSION
    written_by: str
    spec: dict[str, Any]
    features: dict[str, Feature]
    labels: list[str] = []
    times: list[str] = []  # The int64 features that are timestamps, in nanoseconds.
    booleans: list[str] = []  # The int64 features that are booleans.
    compression: Literal["gzip"] | None = None
    fitted: str | None = None  # The folder of fitted state, relative to the dataset.
    fitted_files: list[str] = []  # The files of that fit, and of each partition's.
    columns: dict[str, str] = {}  # The types of the input columns in use, which an append keeps.
    program: str = ""  # A digest of what the spec computes from them.
    # By split, the keys under `split.groups` that no run has met.
    absent_keys: dict[str, list[Any]] = {}
    partitions: dict[str, Partition]

    @classmethod
    def read(cls, dataset: str | os.PathLike[str]) -> "Manifest":
        path = locations.join(os.fspath(dataset), MANIFEST)
        while True:
            try:
                return cls.parse(files.read_bytes(path), path)
            except (FileNotFoundError, NotADirectoryError):
                if not files.exists(path):  # On GCS, a commit ends a read of the old manifest.
                    message = f"{dataset} is not a finished dataset: it has no {MANIFEST}"
                    raise DataError(message) from None

    @classmethod
    def parse(cls, content: bytes, path: str) -> "Manifest":
        try:
            stored = upgrade(json.loads(content), path)
            joined_files = [File(**file) for file in stored["joined_files"]]
            for join in _joins_of(stored):
                spans = (joined_files[start:stop] for start, stop in join["inputs"])
                join["inputs"] = sorted(chain.from_iterable(spans), key=lambda file: file.path)
            return cls.model_validate(stored)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise DataError(f"{path} is not a shardmill manifest: {error}") from None

    def to_bytes(self) -> bytes:
        """The stored form. Partitions mostly join the same files, so it lists each file once."""
        without_files = {"partitions": {"__all__": {"joins": {"__all__": {"inputs"}}}}}
        stored = self.model_dump(mode="json", exclude=without_files)
        numbers: dict[File, int] = {}
        joins = (join for part in self.partitions.values() for join in part.joins.values())
        for join, entry in zip(joins, _joins_of(stored), strict=True):
            entry["inputs"] = _spans(numbers.setdefault(file, len(numbers)) for file in join.inputs)
        stored["joined_files"] = [vars(file) for file in numbers]
        return to_json(stored, indent=1, inf_nan_mode="null")

    @property
    def paths(self) -> list[str]:
        """All files but the manifest, relative to the dataset."""
        return [*self.fitted_files, *(p for part in self.partitions.values() for p in part.paths)]

    @property
    def runs(self) -> list[str]:
        return [partition.run for partition in self.partitions.values()]

    @property
    def split_names(self) -> list[str]:
        return list({name: 0 for part in self.partitions.values() for name in part.splits})

    @property
    def rows(self) -> Accounting:
        """The accounting of all partitions together."""
        filtered, rejected, written = Counter[str](), Counter[str](), Counter[str]()
        for part in self.partitions.values():
            filtered.update(part.rows.filtered)
            rejected.update(part.rows.rejected)
            written.update(part.rows.written)
        read = sum(part.rows.read for part in self.partitions.values())
        return Accounting(read=read, filtered=filtered, rejected=rejected, written=written)

    @property
    def steps(self) -> dict[str, StepRows]:
        """The rows into and out of each step, over all partitions."""
        rows_in, rows_out = Counter[str](), Counter[str]()
        for name, rows in (
            pair for part in self.partitions.values() for pair in part.steps.items()
        ):
            rows_in[name] += rows.rows_in
            rows_out[name] += rows.rows_out
        return {name: StepRows(rows_in=rows_in[name], rows_out=rows_out[name]) for name in rows_in}

    def select(self, split: str, partitions: Iterable[str] | None = None) -> list[SplitFiles]:
        """A split's files in the named partitions, by default all, in order of partition name."""
        if split not in self.split_names:
            raise SpecError(f"no split {split!r}; {did_you_mean(split, self.split_names)}")
        names = sorted(set(self.partitions if partitions is None else partitions))
        self.check_partitions(names)
        return [self.partitions[name].splits.get(split, SplitFiles()) for name in names]

    def check_partitions(self, names: Iterable[str]) -> None:
        for name in sorted(names):
            if name not in self.partitions:
                raise SpecError(f"no partition {name!r}; {did_you_mean(name, self.partitions)}")


def _joins_of(stored: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for partition in stored["partitions"].values():
        yield from partition.get("joins", {}).values()


def _spans(numbers: Iterable[int]) -> list[list[int]]:
    """The numbers as `[start, stop)` ranges, such as [[0, 3], [7, 8]] for 0, 1, 2 and 7."""
    spans: list[list[int]] = []
    for number in sorted(numbers):
        if spans and spans[-1][1] == number:
            spans[-1][1] += 1
        else:
            spans.append([number, number + 1])
    return spans
