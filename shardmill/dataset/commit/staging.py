"""The staging folder: which runs are under way, and how to clear up after one.

    _staging/commit.lease     held for every change outside a run's own folder
    _staging/first.lease      held by an append that makes or extends the dataset's fit
    _staging/RUN.lease        held by the run's launcher
    _staging/RUN/_job         there if the job can go on without its launcher
    _staging/RUN/_elsewhere   the path of the run's scratch, if that is not in its own folder
    _staging/RUN/_journal     the files that its commit adds to the dataset, or takes from it

The journal is written before a commit moves anything. However far that commit got, the files that
the journal names and the manifest does not are the ones to remove, and no others ever are.
But a commit may only have stalled, so they stay until its manifest can no longer be published.

Where a file cannot be moved, as on S3, a run writes its files in their final places. Their names
hold the run's, so those count as named by its journal, which is there from the run's start.
"""

import glob
import logging
import os
import posixpath
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from pydantic import BaseModel, ValidationError

from shardmill.core import locations
from shardmill.core.errors import ShardmillError
from shardmill.dataset.commit.store import Lease, store_of, stored_manifest
from shardmill.dataset.manifest import MANIFEST, Manifest
from shardmill.io.storage import files

STAGING = "_staging"
JOB_SECONDS = 10 * 24 * 3600  # How long a job without a launcher is taken to be running.

_RUN = "[0-9a-f]{12}"
_PART = re.compile(rf"[\w-]+/part-[^/]+-({_RUN})\.[^/]+")
_WRITTEN_BY_A_RUN = re.compile(
    rf"[\w-]+/part-\d+-of-\d+-{_RUN}\.tfrecord(\.gz)?"
    rf"|quarantine/part-\d+-{_RUN}\.jsonl"
    rf"|fitted/{_RUN}(/[^/.\0][^/\0]*)+"
)
_log = logging.getLogger(__name__)


class _Job(BaseModel):
    until: float
    fingerprint: str
    earlier_runs: list[str]  # Those that had committed the same fingerprint when it started.


class _Journal(BaseModel):
    paths: list[str]


class Staging:
    """A dataset's staging folder. Only the holder of `lock()` may call what changes it."""

    def __init__(self, dataset: str) -> None:
        self._dataset, self._folder = dataset, locations.join(dataset, STAGING)
        self._system, self._store = files.system(dataset), store_of(dataset)

    def lease(self, name: str) -> Lease:
        return self._store.lease(locations.join(self._folder, f"{name}.lease"))

    def lock(self) -> AbstractContextManager[Lease]:
        return self.lease("commit").held(f"another run to commit to {self._dataset}")

    def await_commit(self) -> None:
        """Return once the commit that is under way, if any, has ended."""
        if files.exists(locations.join(self._folder, "commit.lease")):
            with self.lock():
                pass

    def is_empty(self) -> bool:
        """Whether the folder holds nothing, in which case it is removed."""
        self._store.prune(self._folder)
        return not self._system.names(self._folder)

    def unsettled(self, paths: Iterable[str]) -> set[str]:
        """The relative paths of parts whose runs are under way, or not yet cleared up after."""
        runs = self._system.names(self._folder)
        return {path for path in paths if (part := _PART.fullmatch(path)) and part[1] in runs}

    def note_start(self, run: str) -> None:
        if not self._system.can_move:
            self.note_changes(run, [])

    def note_job(self, run: str, fingerprint: str) -> None:
        job = _Job(
            until=time.time() + JOB_SECONDS,
            fingerprint=fingerprint,
            earlier_runs=_runs_with(fingerprint, stored_manifest(self._dataset)),
        )
        files.write_bytes(locations.join(self._folder, run, "_job"), job.model_dump_json().encode())

    def forget_job(self, run: str) -> None:
        self._system.delete(locations.join(self._folder, run, "_job"))

    def note_scratch(self, run: str, folder: str) -> None:
        files.write_bytes(locations.join(self._folder, run, "_elsewhere"), folder.encode())

    def note_changes(self, run: str, paths: Iterable[str]) -> None:
        journal = _Journal(paths=sorted({*paths, *self._journal(run)}))
        files.write_bytes(
            locations.join(self._folder, run, "_journal"), journal.model_dump_json().encode()
        )

    def sweep(self, lock: Lease, ended: str | None = None) -> None:
        """Clear up after the run `ended`, and after every dead one."""
        names = self._system.names(self._folder)
        leases = {name.removesuffix(".lease") for name in names if name.endswith(".lease")}
        runs = {name for name in names | leases if re.fullmatch(_RUN, name)}
        others = (leases & {*runs, "first"}) - {ended}
        held = {name for name in others if self.lease(name).is_taken()}
        runs = (runs | {ended} if ended else runs) & names
        path, stored = locations.join(self._dataset, MANIFEST), stored_manifest(self._dataset)
        if unsure := {run for run in runs if self._may_land(run, stored, run == ended)}:
            if not self._store.fence(path):
                runs -= unsure  # Their files stay until there is a manifest.
            stored = stored_manifest(self._dataset)
        for run in sorted(runs):
            is_live = run != ended and (run in held or self._has_job(run, stored))
            lock.confirm()
            self._settle(run, stored, is_live)
            if not is_live:
                self._store.abort_uploads(self._dataset, run)
                self._delete_scratch_elsewhere(run)
                self._system.delete_folder(locations.join(self._folder, run))

    def _may_land(self, run: str, stored: Manifest | None, has_ended: bool) -> bool:
        """Whether a run's manifest may be on its way, from a stalled commit or a lost request."""
        journal = set(self._journal(run))
        if has_ended:
            # Only files of its own are at stake, and after a commit the manifest has them.
            return any(run in path for path in journal - set(stored.paths if stored else ()))
        return bool(journal)

    def _delete_scratch_elsewhere(self, run: str) -> None:
        try:
            folder = files.read_bytes(locations.join(self._folder, run, "_elsewhere")).decode()
        except (FileNotFoundError, UnicodeError):
            return
        try:
            if posixpath.basename(folder) == scratch_name(run):  # No other folder is the run's.
                files.system(folder).delete_folder(folder)
        except PermissionError as error:  # Another user's run may have left it.
            _log.warning("The working files in %s are left for you to delete: %s", folder, error)

    def _has_job(self, run: str, stored: Manifest | None) -> bool:
        try:
            job = _Job.model_validate_json(
                files.read_bytes(locations.join(self._folder, run, "_job"))
            )
        except (FileNotFoundError, ValidationError):
            return False
        # Once its result has landed, a job has finished, or failed and been run again.
        has_landed = _runs_with(job.fingerprint, stored) not in ([], job.earlier_runs)
        return job.until > time.time() and not has_landed and not (stored and run in stored.runs)

    def _journal(self, run: str) -> list[str]:
        try:
            content = files.read_bytes(locations.join(self._folder, run, "_journal"))
            return _Journal.model_validate_json(content).paths
        except (FileNotFoundError, ValidationError):
            return []

    def _settle(self, run: str, stored: Manifest | None, is_live: bool) -> None:
        def remove(relative: str) -> None:
            path = locations.join(self._dataset, relative)
            if not (is_live and run in relative):
                self._system.delete(path)
            elif self._system.can_move:  # Its commit broke off, and may be tried again.
                with suppress(FileNotFoundError):
                    self._system.move(path, locations.join(self._folder, run, relative))

        journal = set(self._journal(run))
        if not (is_live or self._system.can_move):
            journal.update(self._written_in_place(run))
        strays = sorted(
            filter(self._was_written_by_a_run, journal - set(stored.paths if stored else ()))
        )
        self._store.for_each(remove, strays)
        for folder in sorted({folder for path in strays for folder in _above(path)}, reverse=True):
            self._store.prune(locations.join(self._dataset, folder))

    def _written_in_place(self, run: str) -> Iterator[str]:
        home = locations.join(self._dataset, "")
        folders = self._system.names(home) - {STAGING, "fitted", MANIFEST}
        parts = [f"{name}/part-*-{run}.*" for name in folders if re.fullmatch(r"[\w-]+", name)]
        for pattern in [*parts, f"fitted/{run}/**/*"]:
            found = files.glob(glob.escape(home) + pattern)
            yield from (file.path.removeprefix(home) for file in found)

    def _was_written_by_a_run(self, relative: str) -> bool:
        """Whether a file may be deleted. A manifest can name anything, even through a link."""
        if not _WRITTEN_BY_A_RUN.fullmatch(relative):
            return False
        return not any(
            os.path.islink(locations.join(self._dataset, folder)) for folder in _above(relative)
        )


def scratch_name(run: str) -> str:
    """The name of a run's scratch in a temporary folder."""
    return f"shardmill-{run}"


@contextmanager
def clearing_up(dataset: str) -> Iterator[None]:
    """Only warn of a failure to clear up: it must not fail a run, or hide why one failed."""
    try:
        yield
    except (OSError, ShardmillError) as error:
        _log.warning("Some files in %s are left for the next run to clear: %s", dataset, error)


def _runs_with(fingerprint: str, stored: Manifest | None) -> list[str]:
    partitions = stored.partitions.values() if stored and fingerprint else ()
    return [partition.run for partition in partitions if partition.fingerprint == fingerprint]


def _above(relative: str) -> Iterator[str]:
    while relative := posixpath.dirname(relative):
        yield relative
