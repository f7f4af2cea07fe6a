"""Bad records, saved beside the dataset as JSON Lines."""

import base64
import json
from contextlib import ExitStack
from typing import BinaryIO

from shardmill.core import locations
from shardmill.core.errors import DataError
from shardmill.io.dataset.census import Tally
from shardmill.io.dataset.commit import Destination
from shardmill.io.formats.bad_records import BadRecord
from shardmill.io.storage import files


class Quarantine(ExitStack):
    """One task's file, created only if there is something to put in it."""

    def __init__(self, destination: Destination, task: int, tally: Tally) -> None:
        super().__init__()
        self._staging, self._tally = destination.staging, tally
        self._name = f"quarantine/part-{task:05}-{destination.run}.jsonl"
        self._stream: BinaryIO | None = None

    def add(self, record: BadRecord) -> None:
        tally = self._tally
        if not self._stream:
            self._stream = self.enter_context(
                files.create(locations.join(self._staging, self._name))
            )
            tally.quarantine.append(self._name)
            tally.first_rejected = str(record)
        entry = vars(record) | {"content": base64.b64encode(record.content).decode()}
        self._stream.write(json.dumps(entry, default=int).encode() + b"\n")
        tally.read += 1
        tally.rejected[record.cause] += 1


def check_share(tally: Tally, limit: float) -> None:
    if (bad := tally.rejected.total()) > limit * tally.read:
        causes = ", ".join(f"{count} {cause}" for cause, count in tally.rejected.most_common())
        raise DataError(
            f"{bad} of {tally.read} records are bad ({causes}), which is more than "
            f"max_bad_share ({limit:g}). For example, {tally.first_rejected}"
        )
