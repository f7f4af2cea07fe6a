"""Commits on a local or mounted disk, where `flock` keeps runs apart."""

import fcntl
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import PurePath

from shardmill.core import locations
from shardmill.dataset.commit.store import Lease, Store
from shardmill.io.storage import files


class _FileLock(Lease):
    """An `flock`. Its file, and the folders made for it, are there only while in use."""

    poll_seconds = 0.02

    def __init__(self, path: str) -> None:
        self._path, self._staging = path, os.path.dirname(path)
        self._dataset = os.path.dirname(self._staging)
        self._makes_dataset = not os.path.exists(self._dataset)

    def try_take(self) -> bool:
        while True:
            # A holder removes file and folder as it leaves, which may be between any two calls.
            with suppress(FileNotFoundError), ExitStack() as stack:
                os.makedirs(self._dataset, exist_ok=True)
                with suppress(FileExistsError):
                    os.mkdir(self._staging)
                stream = stack.enter_context(open(self._path, "ab"))
                try:
                    fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    return False
                if os.path.samestat(os.fstat(stream.fileno()), os.stat(self._path)):
                    self._open = stack.pop_all()
                    return True
            if os.path.islink(self._staging) or os.path.islink(self._path):
                os.stat(self._path)  # A broken link would not mend by waiting.

    def confirm(self) -> None:
        """Nothing to do: the kernel takes a lock only from a dead process."""

    def release(self) -> None:
        with self._open, suppress(OSError):
            os.remove(self._path)
        STORE.prune(self._staging)
        if self._makes_dataset:
            STORE.prune(self._dataset)


class _LocalStore(Store):
    def lease(self, path: str) -> Lease:
        return _FileLock(path)

    def publish(self, path: str, content: bytes, version: str | None, drafts: str) -> bool:
        """Write by a rename. The lock cannot be lost, so the version cannot have changed."""
        draft = locations.join(drafts, "_manifest")
        files.write_bytes(draft, content)
        files.flush_local(draft)
        os.replace(draft, path)
        files.flush_local(os.path.dirname(path))
        return True

    def fence(self, path: str) -> bool:
        """Nothing to do: an earlier holder of the lock is dead."""
        return True

    def for_each(self, action: Callable[[str], None], paths: Iterable[str]) -> None:
        for path in paths:
            action(path)

    def abort_uploads(self, dataset: str, run: str) -> None:
        """Nothing to do: half-written files go with the run's folder."""

    def flush(self, dataset: str, paths: list[str]) -> None:
        folders = {str(folder) for path in paths for folder in PurePath(path).parents}
        with ThreadPoolExecutor() as pool:  # A disk commits several requests at once.
            names = (locations.join(dataset, name) for name in [*paths, *folders])
            list(pool.map(files.flush_local, names))

    def prune(self, folder: str) -> None:
        with suppress(OSError):
            os.rmdir(folder)


STORE = _LocalStore()
