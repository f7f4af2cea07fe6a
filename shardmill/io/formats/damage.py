"""Compressed streams that fail their checksum, or end before it.

The checksum comes last, and a flipped bit unpacks to plausible rows. So no row of such a stream
can be trusted, nor can the types that its first rows suggest.
"""

from collections import Counter
from collections.abc import Iterator

from shardmill.core.errors import DataError
from shardmill.core.schema import Schema
from shardmill.io.formats.bad_records import BadRecord, fail
from shardmill.io.formats.byte_window import ByteWindow
from shardmill.io.formats.format import Format, Input
from shardmill.io.storage import files

_BLOCK_BYTES = 1 << 20
_MAX_PLANNED_BYTES = 256 << 20  # Of an input that planning unpacks, unless the run may skip it.


def stream_damage(reader: Format, source: Input) -> BadRecord | None:
    """The bad record that stands for a whole input, if one of its files is a damaged stream."""
    for file in () if reader.row_is_file else source.files:
        with files.open_file(file.path) as stream:
            if (blocks := reader.unpacked(stream, file.path)) is None:
                continue
            window = ByteWindow(stream, 0, file.size, blocks)
            while window.extend(_BLOCK_BYTES):
                window.at = len(window.data)
        if damage := window.damage:
            why = damage.cause, f"{damage}, so none of its records can be trusted"
            return BadRecord(file.path, 0, 0, *why, lost_bytes=source.size, is_cut=damage.is_cut)
    return None


def sampled_schema(reader: Format, source: Input, sample_bytes: int, is_alone: bool) -> Schema:
    """An input's schema, which is empty if damage makes it unreadable. Reading will report that."""
    try:
        return reader.schema(source, sample_bytes)
    except DataError:
        if (damage := stream_damage(reader, source)) is None:
            raise
    if is_alone:
        fail(damage)
    return {}


def without_garbled(reader: Format, sample: list[Input], schemas: list[Schema]) -> Iterator[Schema]:
    """The schemas, with an empty one for a damaged stream whose columns most inputs lack."""
    votes = Counter(column for schema in schemas for column in schema.items())
    trusted = {column for column, count in votes.items() if 2 * count > len(schemas)}
    for source, schema in zip(sample, schemas, strict=True):
        # Without quarantine, damage stops the run, so its columns can reach no dataset.
        is_checked = reader.spec.quarantines or source.size <= _MAX_PLANNED_BYTES
        is_suspect = is_checked and not trusted.issuperset(schema.items())
        if is_suspect and stream_damage(reader, source):
            yield {}
        else:
            trusted.update(schema.items())
            yield schema
