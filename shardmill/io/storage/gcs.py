"""Google Cloud Storage as a file system. Every request is retried while its failure may pass."""

import errno
import io
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any, BinaryIO

from shardmill.core.errors import ShardmillError, SpecError
from shardmill.io.storage.files import File, FileSystem

try:
    from google.api_core.exceptions import GoogleAPIError, RetryError
    from google.auth.credentials import AnonymousCredentials
    from google.auth.exceptions import GoogleAuthError
    from google.cloud.storage import Blob, Client
    from google.cloud.storage.exceptions import DataCorruption, InvalidResponse
    from google.cloud.storage.retry import DEFAULT_RETRY
    from requests.adapters import HTTPAdapter
except ImportError:
    raise SpecError("gs:// paths need shardmill's `gcp` extra: install shardmill[gcp]") from None

RETRY = DEFAULT_RETRY.with_delay(initial=0.1, maximum=20)
CONNECTIONS = 32

_MIN_FETCH, _MAX_READ_AHEAD = 64 << 10, 8 << 20
_UPLOAD_CHUNK = 16 << 20
_ERRNOS = {401: errno.EACCES, 403: errno.EACCES, 404: errno.ENOENT}


def file_system() -> FileSystem:
    return _CloudFiles()


def client() -> Client:
    """This process's client. With STORAGE_EMULATOR_HOST set, it looks for no credentials."""
    return _client(os.getpid(), os.environ.get("STORAGE_EMULATOR_HOST"))


@lru_cache(maxsize=1)
def _client(process: int, emulator: str | None) -> Client:
    made = Client(project=None, credentials=AnonymousCredentials() if emulator else None)
    for scheme in ("http://", "https://"):
        made._http.mount(scheme, HTTPAdapter(pool_maxsize=CONNECTIONS))
    return made


def blob(path: str, generation: int | None = None) -> Blob:
    """A handle, made without a request."""
    bucket, name = _split(path)
    return client().bucket(bucket).blob(name, generation=generation)


@contextmanager
def os_errors(path: str) -> Iterator[None]:
    """Raise the client's errors as a local file's would be, naming `path`."""
    try:
        yield
    except GoogleAuthError as error:
        raise ShardmillError(f"{path}: cannot sign in to Google Cloud: {error}") from error
    except RetryError as error:
        raise OSError(errno.ETIMEDOUT, f"gave up retrying after {error.cause}", path) from error
    except (GoogleAPIError, InvalidResponse, DataCorruption) as error:
        status = getattr(getattr(error, "response", None), "status_code", 0)
        code = _ERRNOS.get(status, errno.EIO)
        cause = os.strerror(code) if code == errno.ENOENT else str(error)
        raise OSError(code, cause, path) from error


class _CloudFiles(FileSystem):
    def stat(self, path: str) -> File:
        if not _split(path)[1]:
            raise FileNotFoundError(errno.ENOENT, "a bucket is not a file", path)
        with os_errors(path):
            found = blob(path)
            found.reload(retry=RETRY)
        return File(path, found.size, str(found.generation))

    def glob(self, pattern: str) -> list[File]:
        bucket, name = _split(pattern)
        prefix = re.split(r"[*?[]", name, maxsplit=1)[0]
        listed = _list(bucket, prefix, deep="/" in name[len(prefix) :] or "**" in name)
        wanted = pattern.split("/")
        return [file for file in listed if file.path == pattern and pattern[-1] != "/"] or [
            file for file in listed if _matches(file.path.split("/"), wanted)
        ]

    def open(self, path: str) -> BinaryIO:
        return io.BufferedReader(_Ranges(self.stat(path)))

    @contextmanager
    def create(self, path: str) -> Iterator[BinaryIO]:
        with os_errors(path):
            stream = blob(path).open("wb", chunk_size=_UPLOAD_CHUNK, ignore_flush=True, retry=RETRY)
            try:
                yield stream
                stream.close()
            finally:
                # An open writer would publish half a file when it is collected. GCS discards an
                # abandoned upload, and cancelling it is a request that could itself fail.
                stream._buffer.close()

    def move(self, source: str, target: str) -> None:
        with os_errors(source):
            copy, token = blob(target), None
            while token := copy.rewrite(blob(source), token=token, retry=RETRY)[0]:
                pass
        self.delete(source)

    def delete(self, path: str) -> None:
        with suppress(FileNotFoundError), os_errors(path):
            blob(path).delete(retry=RETRY)

    def delete_folder(self, path: str) -> None:
        bucket, name = _split(path)
        listed = _list(bucket, name.rstrip("/") + "/", deep=True)
        with ThreadPoolExecutor(CONNECTIONS) as pool:
            list(pool.map(self.delete, (file.path for file in listed)))


class _Ranges(io.RawIOBase):
    """One generation of an object. It reads further ahead the longer it is read in order."""

    def __init__(self, file: File) -> None:
        self._file, self._position = file, 0
        self._start, self._fetched, self._ahead = 0, b"", _MIN_FETCH

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._file.size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL), self._file.path)
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        part = self._take(len(target))
        target[: len(part)] = part
        return len(part)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self._take(self._file.size), b""))

    def _take(self, size: int) -> memoryview:
        if self._position >= self._file.size:
            return memoryview(b"")
        if not 0 <= self._position - self._start < len(self._fetched):
            self._fetch(size)
        part = memoryview(self._fetched)[self._position - self._start :][:size]
        self._position += len(part)
        return part

    def _fetch(self, size: int) -> None:
        file, start = self._file, self._position
        in_order = self._fetched and start == self._start + len(self._fetched)
        self._ahead = min(2 * self._ahead, _MAX_READ_AHEAD) if in_order else _MIN_FETCH
        with os_errors(file.path):
            self._fetched = blob(file.path, int(file.version)).download_as_bytes(
                start=start,
                end=min(start + max(size, self._ahead), file.size) - 1,
                raw_download=True,  # GCS ignores the range if it decompresses for us.
                single_shot_download=True,
                checksum=None,  # It has none for a range.
                retry=RETRY,
            )
        self._start = start


def _split(path: str) -> tuple[str, str]:
    bucket, _, name = path.removeprefix("gs://").partition("/")
    if not re.fullmatch(r"[a-z0-9]([a-z0-9._-]*[a-z0-9])?", bucket):
        raise SpecError(f"{path}: {bucket!r} is not the name of a bucket")
    return bucket, name


def _list(bucket: str, prefix: str, *, deep: bool) -> list[File]:
    """Sizes and generations come with the names, a thousand to a request."""
    with suppress(FileNotFoundError), os_errors(f"gs://{bucket}/{prefix}"):
        found = client().list_blobs(
            bucket,
            prefix=prefix,
            delimiter=None if deep else "/",
            fields="items(name,size,generation),nextPageToken",
            retry=RETRY,
        )
        listed = [File(f"gs://{bucket}/{one.name}", one.size, str(one.generation)) for one in found]
        return sorted(listed, key=lambda file: file.path)
    return []


def _matches(names: list[str], patterns: list[str]) -> bool:
    """As a local glob would. An empty last name is a folder's placeholder, not a file."""
    if not names or not patterns:
        return not names and not patterns
    name, pattern = names[0], patterns[0]
    if names == [""]:
        return False
    if pattern == "**":
        rest = patterns[1:] or ["*"]
        return _matches(names, rest) or (not name.startswith(".") and _matches(names[1:], patterns))
    is_hidden = name.startswith(".") and not pattern.startswith(".")
    return not is_hidden and fnmatchcase(name, pattern) and _matches(names[1:], patterns[1:])
