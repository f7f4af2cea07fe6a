"""convert(): a dataset as Parquet, with a folder for each split and a file for each shard."""

import os
import threading
import uuid
from collections.abc import Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from shardmill.core import locations
from shardmill.core.columns import to_batch
from shardmill.core.errors import DataError, SpecError
from shardmill.core.utf8 import is_utf8
from shardmill.dataset.held_out import check_held_out
from shardmill.dataset.manifest import Manifest, Shard
from shardmill.io.storage import files
from shardmill.spec.section import check_split_name
from shardmill.training.epochs.selection import Partitions, Selection
from shardmill.training.numpy.slabs import row_bytes
from shardmill.training.numpy.table import read_chunks, table_schema

_ROW_GROUP_BYTES = 16 << 20  # Of records.
_MOST_THREADS = 8
# Unlike a README.md, a hidden file does not trouble a reader that is given the whole folder.
_SPLITS_FILE = ".huggingface.yaml"
_UNFINISHED = b"shardmill convert has not finished this split.\n"


def convert(
    dataset: str | os.PathLike[str],
    folder: str | os.PathLike[str],
    *,
    partitions: Partitions = None,
) -> dict[str, int]:
    """Copy a dataset to Parquet in a new or empty folder, and return the rows of each split.

    The columns are those of `read`, and the rows are in stored order.

    >>> shardmill.convert("out/rides", "out/rides-parquet")
    {'train': 80, 'val': 20}
    """
    dataset, folder = (locations.resolve(os.fspath(path), ".") for path in (dataset, folder))
    manifest = Manifest.read(dataset)
    names = [partitions] if isinstance(partitions, str) else sorted(set(partitions or ()))
    for split in () if names else manifest.split_names:
        check_held_out(manifest, split)
    splits = [_select(dataset, manifest, split, *names) for split in manifest.split_names]
    with _new_folder(folder) as draft:
        for selection in splits:
            selection.check_files()
        _Conversion(draft, splits, _schema(dataset, manifest, splits)).write()
    return {split.split: sum(part.records for part in split.parts) for split in splits}


def _select(dataset: str, manifest: Manifest, split: str, *partitions: str) -> Selection:
    """One split of the named partitions, or of all. A commit meanwhile cannot change `manifest`."""
    try:
        check_split_name(split)  # It becomes a path.
    except ValueError as error:
        raise DataError(f"the manifest of {dataset} is damaged: {error}") from None
    names = partitions or sorted(manifest.partitions)
    parts = manifest.select(split, names)
    return Selection(dataset, split, manifest, [manifest.partitions[name] for name in names], parts)


def _schema(dataset: str, manifest: Manifest, splits: list[Selection]) -> pa.Schema:
    schema = table_schema(manifest, manifest.features, _utf8_features(dataset, manifest))
    missing = {name for split in splits for part in split.parts for name in part.missing}
    for position, field in enumerate(schema):
        # Arrow cannot read back a fixed-size list that is null or has the size 0.
        if field.name in missing or not manifest.features[field.name].type.width:
            schema = schema.set(position, field.with_type(_with_plain_lists(field.type)))
    return schema


def _with_plain_lists(arrow: pa.DataType) -> pa.DataType:
    return pa.large_list(_with_plain_lists(arrow.value_type)) if arrow.num_fields else arrow


def _utf8_features(dataset: str, manifest: Manifest) -> set[str]:
    """The features that are text throughout. What a partition does not vouch for is read."""
    texts = {name for name, feature in manifest.features.items() if feature.dtype == "bytes"}
    for name, partition in manifest.partitions.items():
        for split in partition.splits:
            selection = _select(dataset, manifest, split, name)
            for shard in selection.shards:
                if doubted := texts.difference(partition.utf8):
                    for chunk in read_chunks(selection, shard, doubted, _group_rows(selection)):
                        texts -= {feature for feature in chunk if not is_utf8(chunk[feature])}
    return texts


def _group_rows(selection: Selection) -> int:
    return max(_ROW_GROUP_BYTES // row_bytes(selection), 1)


@contextmanager
def _new_folder(folder: str) -> Iterator[str]:
    """The folder to write in: where a rename can make `folder` appear whole, a draft beside it."""
    is_local = locations.is_local(folder)
    if is_local and os.path.islink(folder):
        raise SpecError(f"{folder} is a link; name a new or empty folder")
    if is_local and not os.path.exists(folder):
        parent, name = os.path.split(folder)
        os.makedirs(draft := os.path.join(parent, f".{name[:40]}.{uuid.uuid4().hex}.tmp"))
        try:
            yield draft
            os.rename(draft, folder)
        finally:
            files.system(draft).delete_folder(draft)
        return
    if is_local:
        is_taken = not os.path.isdir(folder) or bool(os.listdir(folder))
    else:
        is_taken = bool(files.glob(locations.resolve_glob("**", folder), with_hidden=True))
    if is_taken:
        raise SpecError(f"{folder} is not an empty folder; delete it, or name a new one")
    yield folder


@dataclass(frozen=True)
class _Part:
    """One Parquet file. An empty split has one with no shard, so that it keeps its columns."""

    path: str
    selection: Selection
    shard: Shard | None
    group_rows: int


class _Conversion:
    """Writes all files, or deletes those that it has written.

    A bucket cannot show several files at once. So a split's first file is unreadable until all
    others are there, and a process that is killed leaves no split that reads as a smaller one.
    """

    def __init__(self, folder: str, splits: list[Selection], schema: pa.Schema) -> None:
        self._folder, self._splits, self._schema = folder, splits, schema
        self._stopped = threading.Event()

    def write(self) -> None:
        by_split = [self._parts(selection) for selection in self._splits]
        firsts = [parts[0] for parts in by_split]
        others = [part for parts in by_split for part in parts[1:]]
        system, splits_file = files.system(self._folder), locations.join(self._folder, _SPLITS_FILE)
        with ThreadPoolExecutor(min(pa.cpu_count(), _MOST_THREADS)) as pool:
            try:
                for part in firsts:
                    files.write_bytes(part.path, _UNFINISHED)
                files.write_bytes(splits_file, self._hugging_face_splits())
                list(pool.map(self._write_part, others))
                list(pool.map(self._write_part, firsts))
            except BaseException:
                self._stopped.set()
                pool.shutdown(cancel_futures=True)
                system.delete(splits_file)
                for part in firsts:
                    system.delete_folder(os.path.dirname(part.path))
                raise

    def _parts(self, selection: Selection) -> list[_Part]:
        shards: list[Shard | None] = [*selection.shards] or [None]
        digits, group_rows = max(len(str(len(shards))), 5), _group_rows(selection)
        stem = locations.join(self._folder, selection.split, "part")
        return [
            _Part(f"{stem}-{number:0{digits}}.parquet", selection, shard, group_rows)
            for number, shard in enumerate(shards)
        ]

    def _write_part(self, part: _Part) -> None:
        schema, shard = self._schema, part.shard
        chunks = read_chunks(part.selection, shard, schema.names, part.group_rows) if shard else ()
        with files.create(part.path) as stream, pq.ParquetWriter(stream, schema) as writer:
            for chunk in chunks:
                if self._stopped.is_set():
                    raise CancelledError
                writer.write_batch(to_batch(chunk).cast(schema))

    def _hugging_face_splits(self) -> bytes:
        """Left to guess, `load_dataset` renames `val` and passes over unusual splits."""
        data_files = [
            {"split": selection.split.replace("-", "_"), "path": f"{selection.split}/*.parquet"}
            for selection in self._splits
            if selection.shards
        ]
        configs = [{"config_name": "default", "data_files": data_files}]
        return yaml.safe_dump({"configs": configs}, sort_keys=False).encode()
