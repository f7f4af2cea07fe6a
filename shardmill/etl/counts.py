"""What became of the rows that were read. Counts travel as data, so retries keep them exact."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

from shardmill.core.rows import TRAIN
from shardmill.dataset.manifest import InputProfile
from shardmill.etl.profiling import MAX_PROFILED, InputTally, rounded
from shardmill.io.formats.bad_records import BadRecord
from shardmill.transforms.checks import FailedRows, add_failures
from shardmill.transforms.extents import Extents, add_extents
from shardmill.transforms.row_samples import RowSamples, add_samples


@dataclass
class RowCounts:
    """The accounting of some tasks' rows. The sum of two accounts for all their tasks."""

    read: int = 0
    added: int = 0  # The rows that `explode` and `group` made, less those that they took.
    # By step, its rows "in", "out" and "rejected"; and by a step's join, those "matched".
    steps: Counter[tuple[str, str]] = field(default_factory=Counter)
    filtered: Counter[str] = field(default_factory=Counter)  # By rule.
    rejected: Counter[str] = field(default_factory=Counter)  # By cause.
    first_rejected: str = ""
    losses: list[BadRecord] = field(default_factory=list)  # Damage for `count_losses` to measure.
    quarantine: list[str] = field(default_factory=list)  # Names of files of bad records.
    unseen: Counter[tuple[str, str]] = field(default_factory=Counter)  # By split and expression.
    matched: Counter[tuple[str, str]] = field(default_factory=Counter)  # By split and join.
    missing_inputs: set[str] = field(default_factory=set)  # Columns that a written row lacked.
    nan_inputs: set[str] = field(default_factory=set)  # Columns with a NaN in a written row.
    inputs: InputTally = field(default_factory=InputTally)  # Of the rows that are written.
    train_parents: int = 0  # The rows that `explode` made the written train rows of.
    samples: RowSamples = field(default_factory=dict)  # Of the written rows, for `target_encode`.
    extents: Extents = field(default_factory=dict)
    absent_keys: dict[str, list[Any]] = field(default_factory=dict)  # Set once all are added up.
    failed_checks: dict[int, FailedRows] = field(default_factory=dict)  # By the check's number.

    def __add__(self, other: "RowCounts") -> "RowCounts":
        total = RowCounts()
        total.update(self)
        total.update(other)
        return total

    def then(self, later: "RowCounts") -> "RowCounts":
        """The counts of this pass and of a later one, which read the rows that this one left."""
        return replace(self + later, read=self.read)

    def update(self, other: "RowCounts") -> None:
        self.read += other.read
        self.added += other.added
        self.train_parents += other.train_parents
        self.steps.update(other.steps)
        self.filtered.update(other.filtered)
        self.rejected.update(other.rejected)
        firsts = filter(None, (self.first_rejected, other.first_rejected))
        self.first_rejected = min(firsts, default="")
        self.losses += other.losses
        self.quarantine += other.quarantine
        self.unseen.update(other.unseen)
        self.matched.update(other.matched)
        self.missing_inputs |= other.missing_inputs
        self.nan_inputs |= other.nan_inputs
        self.inputs += other.inputs
        add_extents(self.extents, other.extents)
        add_samples(self.samples, other.samples)
        add_failures(self.failed_checks, other.failed_checks)

    def reject(self, record: BadRecord) -> None:
        self.read += record.count
        self.rejected[record.cause] += record.count
        if record.lost_bytes or record.is_cut:
            self.losses.append(replace(record, detail="", content=b""))
        self.first_rejected = self.first_rejected or str(record)

    def profile(self, *, for_fit: bool = False) -> InputProfile | None:
        """The profile of the written rows' inputs, unless their features were computed elsewhere.

        `for_fit` takes the unseen shares from the rows outside train, which show what to expect.
        """
        rows, dropped = self.inputs.rows, self.filtered.total() + self.rejected.total()
        if rows + dropped != self.read + self.added:
            return None
        held_out = self.inputs.held_out if for_fit else 0
        unseen = Counter[str]()
        for (split, expression), count in self.unseen.items():
            unseen[expression] += 0 if held_out and split == TRAIN else count
        largest = sorted(+unseen, key=lambda text: (-unseen[text], text))[:MAX_PROFILED]
        return InputProfile(
            rows=rows,
            dropped=rounded(dropped / max(rows + dropped, 1)),
            columns=self.inputs.columns(),
            unseen={text: rounded(unseen[text] / (held_out or rows)) for text in largest},
        )
