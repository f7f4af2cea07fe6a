"""Bad records, saved beside the dataset as JSON Lines."""

import base64
import json
from contextlib import ExitStack
from typing import BinaryIO

from shardmill.core import locations
from shardmill.core.errors import DataError
from shardmill.etl.counts import RowCounts
from shardmill.io.dataset.commit import Destination
from shardmill.io.formats.bad_records import BadRecord
from shardmill.io.storage import files


class Quarantine(ExitStack):
    """One task's file of bad records, created only if there is something to put in it."""

    def __init__(
        self, destination: Destination, task: int, counts: RowCounts, join: str = ""
    ) -> None:
        super().__init__()
        self._table = {"join": join} if join else {}
        self._name = f"quarantine/part-{task:05}-{destination.run}.jsonl"
        self._path, self._counts = locations.join(destination.staging, self._name), counts
        self._stream: BinaryIO | None = None

    def add(self, record: BadRecord) -> None:
        if not self._stream:
            self._stream = self.enter_context(files.create(self._path))
            self._counts.quarantine.append(self._name)
        entry = self._table | vars(record) | {"content": base64.b64encode(record.content).decode()}
        self._stream.write(json.dumps(entry, default=int).encode() + b"\n")
        self._counts.reject(record)


def check_share(counts: RowCounts, limit: float) -> None:
    if (bad := counts.rejected.total()) > limit * counts.read:
        causes = ", ".join(f"{count} {cause}" for cause, count in counts.rejected.most_common())
        raise DataError(
            f"{bad} of {counts.read} records are bad ({causes}), which is more than "
            f"max_bad_share ({limit:g}). For example, {counts.first_rejected}"
        )
