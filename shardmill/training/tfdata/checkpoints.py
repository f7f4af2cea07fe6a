"""Whether a `tf.data` checkpoint belongs to the input that it is restored on."""

import re
from dataclasses import dataclass
from typing import Literal, NoReturn

import tensorflow as tf

from shardmill.training.tfdata.reader import OTHER_ROWS
from shardmill.training.tfdata.tensorflow_private import SavedChain

# What a worker does to its last batch, to take as many steps as the others.
LastBatch = Literal["kept", "halved", "dropped"]

_OTHER_STEPS = (
    "this checkpoint was saved with other steps in an epoch. Load with the `even` that it began "
    "with, which is even=False for a checkpoint from before 0.3"
)
_OTHER_CHAIN = (
    "this checkpoint is of other rows or of another input. After an append, load with `partitions` "
    "set to those that it began with, and keep all other options and transformations"
)
_CUTTER = re.compile(
    r"(?P<counter>.*::AssertCardinality)(::FlatMap\[0\])?(::ParallelMapV2)?"
    r"(?P<take>::FiniteTake)?::RebatchV2"
)


@dataclass(frozen=True)
class CheckpointGuard:
    """Refuses a checkpoint of other rows or of other steps, wherever in an epoch it was taken."""

    digest: int
    paths: list[str]  # Of the spans, in stored order.
    last_batch: LastBatch
    steps: int

    @property
    def note(self) -> str:
        return f"{self.digest} {self.last_batch}"

    def check_note(self, note: str) -> None:
        digest, last_batch = note.split()
        if int(digest) != self.digest:
            _refuse(OTHER_ROWS)
        if last_batch != self.last_batch:
            _refuse(_OTHER_STEPS)

    def check_chain(self, saved: SavedChain) -> None:
        """Check what can be told from a checkpoint of 0.3.0 or earlier, which has no note."""
        if self._has_moved_a_file(saved):
            _refuse(OTHER_ROWS)
        if self.last_batch != "kept" and self._keeps_last_batch(saved):
            _refuse(_OTHER_STEPS)

    def refuse_other_chain(self) -> None:
        _refuse(_OTHER_CHAIN)

    def _has_moved_a_file(self, saved: SavedChain) -> bool:
        """Whether an open file has another place in the stored order, where reading goes on."""
        places = {path.encode(): place for place, path in enumerate(self.paths)}
        for name, values in saved.items():
            reader = re.match(r".*::(Interleave$|ParallelInterleaveV4(?=::\w+_elements::))", name)
            if reader and (files := saved.get(f"{reader[0]}::TensorSlice")):
                # The latest file is open. A parallel reader may hold earlier ones too.
                latest = files["index"] - 1
                allowed = range(latest if reader[1] == "Interleave" else 0, latest + 1)
                if any(places[path] not in allowed for path in values.values() if path in places):
                    return True
        return False

    def _keeps_last_batch(self, saved: SavedChain) -> bool:
        """Whether the epoch under way is cut into batches of one size, as all were before 0.3."""
        cutter = max(filter(None, map(_CUTTER.fullmatch, saved)), key=re.Match.end, default=None)
        if cutter is None:
            return False
        if self.last_batch == "dropped":
            return not cutter["take"]
        ahead = [
            values
            for name, values in saved.items()
            if name.startswith(f"{cutter.string.removesuffix('::RebatchV2')}_invocation_results")
        ]
        given = saved[cutter["counter"]]["num_elements"]
        given += sum(not values["end_of_input"] for values in ahead)
        return 0 < given < self.steps and saved[cutter.string]["batch_sizes_index"] == 0


def _refuse(message: str) -> NoReturn:
    raise tf.errors.InvalidArgumentError(None, None, message)
