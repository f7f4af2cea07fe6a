"""The record of the rows whose labels a fit holds: their files, and samples of their content.

`target_encode` stores sums by fold, and not the rows. So a row that comes again is safe only if it
is still in train, and in the fold that it had. The files tell that before a run starts, and the
samples once it has read its rows.
"""

import base64
import hashlib
import math
import posixpath
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
from pydantic import BaseModel, ValidationError

from shardmill.core import locations
from shardmill.core.errors import DataError, SpecError
from shardmill.core.rows import TRAIN
from shardmill.dataset.commit.rules import PLACES
from shardmill.dataset.manifest import MANIFEST, Manifest
from shardmill.io.formats.format import Input
from shardmill.io.storage import files
from shardmill.io.storage.files import File
from shardmill.spec.data import is_data
from shardmill.spec.rows import SplitSpec
from shardmill.spec.source import SourceSpec
from shardmill.transforms.row_samples import GROUP, RowSample, RowSamples

_FILE = "rows.json"
_DIGESTED_FILES, _DIGESTED_BYTES = 32, 4 << 20
_OWN_LABELS = "target_encode could give rows their own labels"


class SeenFile(BaseModel):
    """An input file of a run."""

    file: File
    split: str | None = TRAIN  # The split that the file came in, or None if that is unknown.
    digest: str = ""  # A hash of the file's start, by which a copy is known. It may be empty.


class StoredSample(BaseModel):
    """A `RowSample`, with its groups in base64."""

    groups: str
    bound: int

    @classmethod
    def of(cls, sample: RowSample) -> Self:
        return cls(groups=base64.b64encode(sample.groups.tobytes()).decode(), bound=sample.bound)

    def load(self) -> RowSample:
        return RowSample(np.frombuffer(base64.b64decode(self.groups), GROUP), self.bound)


class RunRows(BaseModel):
    """The files and keys that decide the folds and splits of one run's rows."""

    files: list[SeenFile]  # In the order of the input.
    source: dict[str, Any]  # The keys of the spec.
    split: dict[str, Any] | None
    partition: str | None = None  # The run's partition, if that is in the fit's own dataset.
    samples: dict[str, StoredSample] = {}  # A fit of 0.3.0 or before has none.

    @classmethod
    def of(
        cls,
        source: SourceSpec,
        split: SplitSpec | None,
        inputs: Sequence[Input],
        partition: str | None,
    ) -> Self:
        declared = {name: kind for name, kind in source.types.items() if source.declares(name)}
        return cls(
            files=[
                SeenFile(file=file, split=given.split or TRAIN)
                for given in inputs
                for file in given.files
            ],
            source=_keys_of(source.model_copy(update={"types": declared})),
            split=_keys_of(split) if split else None,
            partition=partition,
        )

    def with_content(self, samples: RowSamples) -> Self:
        """A copy with the samples, and with digests of some files that are spread over all."""
        run = self.model_copy(deep=True)
        run.samples = {way: StoredSample.of(samples[way]) for way in sorted(samples)}
        for seen in run.files[:: math.ceil(len(run.files) / _DIGESTED_FILES) or 1]:
            seen.digest = _digest(seen.file)
        return run

    @property
    def options(self) -> dict[str, Any]:
        """The keys of `source` that say how the files were read."""
        return {key: value for key, value in self.source.items() if key not in PLACES}


class FittedRows(BaseModel):
    """The record, in a fit's folder, of the rows that it was fitted on."""

    train_rows: int | None = 0  # None if it is not known.
    runs: list[RunRows] = []  # The runs that added to the sums of a `target_encode`.

    @classmethod
    def of_fit(cls, folder: str) -> "FittedRows":
        """The fit's record, or else what the manifest of its dataset still shows."""
        path = locations.join(folder, _FILE)
        try:
            return cls.model_validate_json(files.read_bytes(path))
        except FileNotFoundError:
            return _from_manifest(folder)
        except ValidationError as error:
            raise DataError(f"{path} is damaged: {error.errors()[0]['msg']}") from None

    def save_with_fit(self, folder: str) -> None:
        content = self.model_dump_json(exclude_defaults=True)
        files.write_bytes(locations.join(folder, _FILE), content.encode())

    def check_folds_hold(self, now: RunRows, folds_by_place: bool) -> None:
        """Refuse a run in which a row of the fit could be encoded from its own label."""
        for run in self.runs:
            if fault := next(_faults(run, now, folds_by_place), None):
                raise SpecError(
                    f"{_OWN_LABELS}: {fault}. {_fit_again(bool(now.partition))}. Rows that the fit "
                    "has not seen need a file and a partition of their own"
                )

    def check_rows_are_new(self, samples: RowSamples, is_append: bool) -> None:
        """Refuse a run that holds train rows of the fit in other folds, whatever its files are."""
        for run in self.runs:
            for way in sorted(run.samples.keys() & samples.keys()):
                if rows := run.samples[way].load().exposed_in(samples[way], way):
                    paths = [seen.file.path for seen in run.files if not is_data(seen.file.path)]
                    others = f" and {len(paths) - 1:,} more" if paths[1:] else ""
                    origin = f", from {paths[0]}{others}" if paths else ""
                    raise SpecError(
                        f"{_OWN_LABELS}: the fit holds the labels of about {rows:,} of these rows"
                        f"{origin}, and they are now in other folds or splits. "
                        f"{_fit_again(is_append)}, or leave those rows out"
                    )


def _fit_again(is_append: bool) -> str:
    if is_append:
        return "Fit again, with --overwrite and without --append"
    return "Fit again, with `refit: all` or without `fitted`"


def _faults(run: RunRows, now: RunRows, folds_by_place: bool) -> Iterator[str]:
    for old_place, place, is_unchanged in _files_again(run, now):
        old, new = run.files[old_place], now.files[place]
        if not run.split and old.split not in (TRAIN, None):
            continue  # The fit holds none of its labels.
        name = "its source's rows" if is_data(old.file.path) else old.file.path
        seen = f"the fit holds the labels of {name}"
        if new.file.path != old.file.path:
            seen += f", which {new.file.path} {'copies' if is_unchanged else 'replaces'}"
        if folds_by_place:
            seen_in_folds = f"{seen}, in folds by each row's place,"
            if not is_unchanged:
                yield f"{seen_in_folds} and the file has changed"
            if place != old_place:
                yield f"{seen_in_folds} and it was file {old_place + 1} but is now file {place + 1}"
            if now.options != run.options:
                yield f"{seen_in_folds} and `source` reads it in another way"
        if now.split and _has_held_out_rows(now.split):
            if now.split != run.split:
                yield f"{seen}, and with another `split` some of its train rows leave train"
            if "by" not in now.split and (now.options != run.options or not is_unchanged):
                yield f"{seen}, whose rows are split by their content, which has changed"
        is_given_as_before = not run.split and old.split is None and now.source == run.source
        if not now.split and new.split != TRAIN and not is_given_as_before:
            yield f"{seen}, and its rows are now in {new.split}"


def _has_held_out_rows(split: dict[str, Any]) -> bool:
    return SplitSpec.model_validate(split).names != (TRAIN,)


def _files_again(run: RunRows, now: RunRows) -> Iterator[tuple[int, int, bool]]:
    """For each file that may hold an earlier run's rows: both places, and if it is the same."""
    by_path = {seen.file.path: place for place, seen in enumerate(run.files)}
    by_stamp = {_stamp(seen.file): place for place, seen in enumerate(run.files) if not seen.digest}
    by_digest = {seen.digest: place for place, seen in enumerate(run.files) if seen.digest}
    sizes = {seen.file.size for seen in run.files if seen.digest}
    gone, strangers = set(range(len(run.files))), []
    for place, file in enumerate(seen.file for seen in now.files):
        old_place, is_unchanged = by_path.get(file.path), True
        if old_place is None:
            old_place = by_stamp.get(_stamp(file))
            if old_place is None and file.size in sizes:
                old_place = by_digest.get(_digest(file))
        elif (old := run.files[old_place]).file != file:
            is_unchanged = file.size <= _DIGESTED_BYTES and old.digest == _digest(file)
        if old_place is None:
            strangers.append(place)
        elif file.size:
            gone.discard(old_place)
            yield old_place, place, is_unchanged
    # Where a partition is written again, a file under a new name stands for one that is gone.
    replaced = [place for place in gone if run.split or run.files[place].split in (TRAIN, None)]
    if replaced and now.partition and now.partition == run.partition:
        for place in strangers:
            if now.split or now.files[place].split == TRAIN:
                yield min(replaced), place, False


def _stamp(file: File) -> tuple[str, int, str]:
    """A file's name, size and version, which stay when its folder is moved."""
    return posixpath.basename(file.path), file.size, file.version


def _digest(file: File) -> str:
    if is_data(file.path):
        return file.path + file.version
    with files.open_file(file.path) as stream:
        start = stream.read(_DIGESTED_BYTES)
    return hashlib.sha256(b"%d:%b" % (file.size, start)).hexdigest()[:16]


def _keys_of(section: BaseModel) -> dict[str, Any]:
    return section.model_dump(mode="json", exclude_defaults=True)


def _from_manifest(folder: str) -> FittedRows:
    """The rows of the partitions that made or extended a fit that has no record of its own."""
    dataset = posixpath.dirname(posixpath.dirname(folder.rstrip("/")))
    if not files.exists(locations.join(dataset, MANIFEST)):
        return FittedRows(train_rows=None)
    manifest = Manifest.read(dataset)
    makers = {
        name: partition
        for name, partition in manifest.partitions.items()
        if posixpath.basename(partition.fit or manifest.fitted or "") == partition.run
    }
    runs = [
        RunRows(
            files=[SeenFile(file=file, split=None) for file in partition.inputs],
            source=manifest.spec.get("source", {}),
            split=manifest.spec.get("split"),
            partition=name,
        )
        # Once the first partition has been replaced, any might hold its rows.
        for name, partition in (makers or manifest.partitions).items()
    ]
    is_whole = len(makers) == 1 and not manifest.spec.keys() & {"fitted", "refit"}
    train_rows = sum(partition.rows.written.get(TRAIN, 0) for partition in makers.values())
    return FittedRows(train_rows=train_rows if is_whole else None, runs=runs)
