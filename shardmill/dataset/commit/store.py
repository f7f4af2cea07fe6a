"""What a commit needs of a file system beyond `FileSystem`: exclusion, and a guarded write."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Self

from shardmill.core import locations
from shardmill.core.errors import DataError
from shardmill.dataset.manifest import MANIFEST, Manifest
from shardmill.io.storage import files

_QUIET_SECONDS = 2
_log = logging.getLogger(__name__)


class Lease(ABC):
    """A file that one holder has at a time. It comes free if that process dies."""

    poll_seconds: float

    @abstractmethod
    def try_take(self) -> bool: ...

    @abstractmethod
    def confirm(self) -> None:
        """Raise a `ShardmillError` if the lease has passed to another holder."""

    @abstractmethod
    def release(self) -> None: ...

    @contextmanager
    def held(self, awaited: str = "another run") -> Iterator[Self]:
        polls = 0
        while not self.try_take():
            if (polls := polls + 1) == round(_QUIET_SECONDS / self.poll_seconds):
                _log.info("Waiting for %s", awaited)
            time.sleep(self.poll_seconds)
        try:
            yield self
        finally:
            self.release()

    def is_taken(self) -> bool:
        """Whether the lease has a live holder. Asking removes the file of a dead holder."""
        if is_free := self.try_take():
            self.release()
        return not is_free


class Store(ABC):
    @abstractmethod
    def lease(self, path: str) -> Lease: ...

    @abstractmethod
    def publish(self, path: str, content: bytes, version: str | None, drafts: str) -> bool:
        """Write a file, unless its version has changed. `drafts` is a folder for work files."""

    @abstractmethod
    def fence(self, path: str) -> bool:
        """Make any `publish` fail that has begun. False if that cannot be done."""

    @abstractmethod
    def for_each(self, action: Callable[[str], None], paths: Iterable[str]) -> None:
        """Call `action` on each path, on as many at once as is worth it."""

    @abstractmethod
    def abort_uploads(self, dataset: str, run: str) -> None:
        """Free what a store holds, unlisted, of the files that a run began and never finished."""

    @abstractmethod
    def flush(self, dataset: str, paths: list[str]) -> None:
        """Make these files of a dataset, and the folders that hold them, outlast a power cut."""

    @abstractmethod
    def prune(self, folder: str) -> None:
        """Remove a folder if it is empty."""


def store_of(path: str) -> Store:
    files.system(path)  # Refuses an unknown scheme.
    scheme = "local" if locations.is_local(path) else "bucket"
    return import_module(f"shardmill.dataset.commit.{scheme}").STORE


def stored_manifest(dataset: str) -> Manifest | None:
    if not files.exists(locations.join(dataset, MANIFEST)):
        return None
    try:
        return Manifest.read(dataset)
    except DataError as error:
        raise DataError(f"{error}\nIt is never replaced: move it, or write elsewhere") from None
