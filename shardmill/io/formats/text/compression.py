"""The content of a compressed text file, in blocks. Its first bytes tell how it is compressed."""

import bz2
import lzma
import posixpath
import re
import zipfile
from collections.abc import Callable, Iterator
from typing import BinaryIO

import pyarrow as pa

from shardmill.core.errors import DataError
from shardmill.io.formats.byte_window import GZIP_MAGIC, Damage, inflate

_BLOCK_BYTES = 1 << 20
_SMALL_BYTES = 1 << 16
_BZ2 = re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)")
_ZSTD = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")  # Or a frame to be skipped.


def unpacked(stream: BinaryIO, path: str) -> Iterator[bytes] | None:
    """None if the file is not compressed. The stream is at its start, before and after."""
    head = stream.read(10)
    stream.seek(0)
    if head.startswith(GZIP_MAGIC):
        return inflate(stream)
    if head.startswith(b"PK\x03\x04"):
        return _unzip(stream, path)
    if head.startswith(b"\xfd7zXZ\0"):
        return _members(stream, lzma.LZMADecompressor)
    if _BZ2.match(head):
        return _members(stream, bz2.BZ2Decompressor)
    return _unzstd(stream) if _ZSTD.match(head) else None


def read_blocks(stream: BinaryIO | zipfile.ZipExtFile, size: int = _BLOCK_BYTES) -> Iterator[bytes]:
    while block := stream.read(size):
        yield block


def _unzip(stream: BinaryIO, path: str) -> Iterator[bytes]:
    with zipfile.ZipFile(stream) as archive:
        # macOS adds a dot file beside each real one.
        names = [name for name in archive.namelist() if posixpath.basename(name)[:1] not in "."]
        if len(names) != 1:
            raise DataError(f"{path} holds {len(names)} files rather than one; unpack it first")
        try:
            member = archive.open(names[0])
        except RuntimeError as error:  # A password, or an unknown compression method.
            raise DataError(f"{path} cannot be unpacked: {error}") from None
        assert isinstance(member, zipfile.ZipExtFile)
        yield from read_blocks(member)


def _members(
    stream: BinaryIO, begin: Callable[[], bz2.BZ2Decompressor | lzma.LZMADecompressor]
) -> Iterator[bytes]:
    """Every member in turn. `bz2.open` and `lzma.open` take a damaged later one for the end."""
    member = None
    for pending in read_blocks(stream, _SMALL_BYTES):
        while member or (pending := pending.lstrip(b"\0")):  # xz pads its members.
            member = member or begin()
            try:
                block = member.decompress(pending, _BLOCK_BYTES)
            except (OSError, lzma.LZMAError) as error:
                raise Damage(str(error)) from None
            yield block
            if member.eof:
                pending, member = member.unused_data, None
            elif member.needs_input:
                break
            else:
                pending = b""
    if member:
        raise EOFError


def _unzstd(stream: BinaryIO) -> Iterator[bytes]:
    try:
        with pa.CompressedInputStream(stream, "zstd") as content:
            yield from read_blocks(content, _SMALL_BYTES)
    except OSError as error:
        if not str(error).startswith(("ZSTD", "Truncated compressed")):  # The storage failed.
            raise
        raise Damage(str(error)) from None
