"""Commits in a bucket. Leases keep runs apart, and a conditional write stops a lapsed holder."""

import json
import threading
import time
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import cast

from shardmill.core.errors import ShardmillError
from shardmill.dataset.commit.store import Lease, Store
from shardmill.io.storage import files
from shardmill.io.storage.buckets import BucketFiles, in_parallel

LEASE_SECONDS = 60.0
POLL_SECONDS = 1.0  # GCS takes one write a second to a name.


class _TimedLease(Lease):
    """An object that says when it lapses. A thread renews it."""

    def __init__(self, path: str) -> None:
        self.poll_seconds = POLL_SECONDS
        self._path, self._holder = path, uuid.uuid4().hex
        self._version: str | None = None
        self._writing, self._released = threading.Lock(), threading.Event()
        self._until = 0.0

    def try_take(self) -> bool:
        try:
            self._version = files.system(self._path).stat(self._path).version
            if json.loads(files.read_bytes(self._path))["until"] > time.time():
                return False
        except FileNotFoundError:
            self._version = None
        if is_mine := self._renew():
            threading.Thread(target=self._keep_renewing, daemon=True).start()
        return is_mine

    def confirm(self) -> None:
        if self._until - time.time() < LEASE_SECONDS / 2 and not self._renew():
            raise ShardmillError(
                f"this run stalled, and lost {self._path} to another; run it again"
            )

    def release(self) -> None:
        self._released.set()
        # If this fails, the lease lapses.
        with self._writing, suppress(OSError):
            if self._version:
                _system(self._path).delete_if(self._path, self._version)

    def _keep_renewing(self) -> None:
        while not self._released.wait(LEASE_SECONDS / 4):
            with suppress(OSError):
                self._renew()

    def _renew(self) -> bool:
        with self._writing:
            if self._released.is_set():
                return False
            until = time.time() + LEASE_SECONDS
            content = json.dumps({"holder": self._holder, "until": until}).encode()
            if version := _write_if(self._path, content, self._version):
                self._version, self._until = version, until
            return bool(version)


class _BucketStore(Store):
    def lease(self, path: str) -> Lease:
        return _TimedLease(path)

    def publish(self, path: str, content: bytes, version: str | None, drafts: str) -> bool:
        return bool(_write_if(path, content, version))

    def fence(self, path: str) -> bool:
        try:
            version = files.system(path).stat(path).version
            # On S3 the version is a digest, so only other content makes another version.
            _write_if(path, files.read_bytes(path) + b"\n", version)
        except FileNotFoundError:  # Nothing short of a manifest stops a write of the first one.
            return False
        return True

    def for_each(self, action: Callable[[str], None], paths: Iterable[str]) -> None:
        in_parallel(action, paths)

    def abort_uploads(self, dataset: str, run: str) -> None:
        _system(dataset).abort_uploads(dataset, lambda path: run in path.removeprefix(dataset))

    def flush(self, dataset: str, paths: list[str]) -> None:
        """Nothing to do: an object is durable once it is written."""

    def prune(self, folder: str) -> None:
        """Nothing to do: there are no empty folders."""


def _system(path: str) -> BucketFiles:
    return cast(BucketFiles, files.system(path))


def _write_if(path: str, content: bytes, version: str | None) -> str | None:
    """Write over `version`, or None for no object. Gives the new version, or None if refused."""
    if written := _system(path).write_if(path, content, version):
        return written
    with suppress(FileNotFoundError):  # A write whose reply was lost is refused when it is retried.
        found = files.system(path).stat(path)
        if found.size == len(content) and files.read_bytes(path) == content:
            return found.version
    return None


STORE = _BucketStore()
