"""Read a source as a job would, without Beam, and write TFRecords without our own code."""

import struct
from dataclasses import dataclass

import google_crc32c
import pyarrow as pa

from shardmill.io.formats.bad_records import fail
from shardmill.io.sources.source import Source, row_ids
from shardmill.spec.source import SourceSpec


@dataclass
class Result:
    types: dict
    columns: dict
    records: list
    offsets: list
    ids: list
    splits: list
    rejected: list
    pieces: int
    derived: frozenset

    @property
    def faults(self):
        return [(bad.record, bad.cause) for bad in self.rejected]


def read(files=None, *, piece_bytes=1 << 30, parts=1, names=None, collect=False, **options):
    source, inputs = Source.open(SourceSpec.model_validate({"files": files, **options}))
    strict, names = names is None, list(source.schema) if names is None else names
    types = {name: str(kind) for name, kind in source.schema.items()}
    result = Result(types, {name: [] for name in names}, [], [], [], [], [], 0, source.derived)
    reject = result.rejected.append if collect else fail
    for listed in inputs:
        pieces = source.cut(listed, piece_bytes)
        for piece in (part for whole in pieces for part in whole.divided(parts)):
            result.pieces += 1
            for chunk in source.read(piece, names, strict=strict, reject=reject):
                assert list(chunk.columns) == names
                for name, column in chunk.columns.items():
                    assert column.type == source.schema[name]
                    assert len(column) == len(chunk.records)
                    array = column.to_arrow()
                    array.validate(full=True)
                    is_time = pa.types.is_timestamp(array.type)
                    array = array.cast(pa.timestamp("us")) if is_time else array
                    result.columns[name] += array.to_pylist()
                result.records += chunk.records.tolist()
                result.offsets += [] if chunk.offsets is None else chunk.offsets.tolist()
                result.ids += row_ids(listed, chunk).tolist()
                result.splits += [listed.split] * len(chunk.records)
    assert len(set(result.ids)) == len(result.ids)
    return result


def read_any_cut(files=None, *, sizes=(1, 37, 400), **options):
    """The result, which must be the same for every piece size. Some size must cut the input."""
    whole = read(files, **options)
    cuts = [read(files, piece_bytes=size, **options) for size in sizes]
    for cut in cuts:
        assert (cut.columns, cut.ids, cut.offsets) == (whole.columns, whole.ids, whole.offsets)
        assert sorted(map(str, cut.rejected)) == sorted(map(str, whole.rejected))
    assert max(cut.pieces for cut in cuts) > whole.pieces
    return whole


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def masked_crc(data):
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def frame(payload, length=None):
    header = struct.pack("<Q", len(payload) if length is None else length)
    return header + masked_crc(header) + payload + masked_crc(payload)
