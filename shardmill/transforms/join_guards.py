"""The guards of joins: which of them could show a row its own label, or its future."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from shardmill.core.errors import SpecError
from shardmill.spec.join import place_text
from shardmill.spec.variables import SpecKeys
from shardmill.transforms.analyzers.target_encoding import FOLD_SUMS
from shardmill.transforms.expressions.graph import FOLD
from shardmill.transforms.grouping.rules import PERIOD_END
from shardmill.transforms.lineage import (
    SOURCE,
    ColumnOrigin,
    Exposure,
    FileColumn,
    Lineage,
)
from shardmill.transforms.matching.rules import JoinRules
from shardmill.transforms.program import Program


@dataclass(frozen=True)
class TracedJoin:
    """A join with the lineage of both its tables."""

    at: SpecKeys
    rules: JoinRules
    left: Lineage
    right: Lineage
    copy: str | None = None  # The right table's file, if it only copies one of the source's.

    def check(self, has_labels: bool) -> None:
        """Refuse what is wrong whichever columns are used. Without labels, none can be cleared."""
        self._check_periods()
        if self.right.files == SOURCE and not has_labels and self._is_unordered:
            raise SpecError(
                f"{self._sharing}, so a row could match itself and read its own label; use "
                "`before` or `after`, or list the `labels`, whose inputs it then may not use",
                self.at,
            )

    def origins(self) -> dict[str, ColumnOrigin]:
        """The origin of each column that the join gives."""
        spec, right = self.rules.spec, self.right.filtered(self.rules.filter)
        choosers = [*(right.choosers - self.left.choosers)]
        if spec.rows is not None:
            choosers.append(right.row_count)
        choice = ColumnOrigin.computed("choice", choosers)
        matched = [right.columns[name] for name in self._right_names]
        # Matching reveals which rows are like this one, and nothing of its future.
        revealed = frozenset().union(*(origin.inputs for origin in matched))
        placed = [self.left.columns[name] for name in self._left_names]
        match = ColumnOrigin.computed(spec.model_dump_json(), [*placed, *matched, choice])
        future = self._future or match.future
        origins = {}
        for name in self.rules.offered:
            own = right.columns[name.partition(".")[2]]
            origin = replace(
                ColumnOrigin.computed(match.identity, [own]),
                choosers=own.choosers | choice.inputs,
                items=own.values if match.items else frozenset(),
                near_period="within" if own.period_side else None,
                is_copy=own.is_copy or right.files == SOURCE,
                future=own.future or future,
            )
            exposures = self._exposures(origin.inputs, revealed, own.items)
            origins[name] = replace(origin, exposures=own.exposures | match.exposures | exposures)
        return origins

    @property
    def _left_names(self) -> list[str]:
        return [name for name in (*self.rules.spec.keys, self.rules.left_time) if name]

    @property
    def _right_names(self) -> list[str]:
        return [name for name in (*self.rules.spec.keys.values(), self.rules.right_time) if name]

    @property
    def _times(self) -> tuple[ColumnOrigin, ColumnOrigin]:
        assert self.rules.spec.time
        left_time, right_time = self.rules.spec.time
        return self.left.columns[left_time], self.right.columns[right_time]

    @property
    def _is_self_join(self) -> bool:
        return self.left.files == self.right.files == SOURCE

    @property
    def _sharing(self) -> str:
        if self.copy:
            return f"{self.copy} is a copy of the source"
        if self.right.files != SOURCE:
            return "its steps join the source's files"
        if self.rules.spec.data:
            return "its `data` holds the source's rows"
        has_table = self.rules.spec.has_table
        return "its files overlap the source's" if has_table else "it has no `files`"

    @property
    def _period_keys(self) -> list[tuple[ColumnOrigin, ColumnOrigin]]:
        """The pairs of keys that are one time of the source's files, in periods on the right."""
        pairs = self.rules.spec.keys.items() if self._is_self_join else ()
        origins = [(self.left.columns[left], self.right.columns[right]) for left, right in pairs]
        return [(left, right) for left, right in origins if right.period]

    @property
    def _future(self) -> str | None:
        if self.rules.spec.after:
            return "an `after` join"
        periods = [(left.period, right.period) for left, right in self._period_keys]
        if any(right == "start" or left == "end" for left, right in periods):
            return (
                f"the row's own period, since {place_text(self.at)} has its time in `by` (to look "
                f"back, give that time as `as_of: {{time: {PERIOD_END}}}`)"
            )
        return None

    @property
    def _is_unordered(self) -> bool:
        """Whether nothing in the join's keys keeps a row from matching itself."""
        spec = self.rules.spec
        if spec.before or self._future:
            return False
        if any(left.identity == right.identity for left, right in self._period_keys):
            return False  # The period that ends at the row's time.
        return not (spec.as_of and self._times[1].period_side == "end")

    def _check_periods(self) -> None:
        spec = self.rules.spec
        if not spec.time:
            return
        (left, right), (left_time, right_time) = self._times, spec.time
        names = {origin.period: name for name, origin in self.right.columns.items()}
        are_very_rows = self.left == self.right and (bool(left.period) or left == right)
        is_before_end = right.period_side in ("start", "within")
        if is_before_end and not spec.after and not (are_very_rows and spec.before):
            what = "is the start" if right.period else "may lie before the end"
            raise SpecError(
                f"{right_time} {what} of a period, whose rows go on past it, so a row would "
                f"see its future; write `as_of: {{{left_time}: {names.get('end', PERIOD_END)}}}`",
                (*self.at, spec.direction or "as_of"),
            )
        is_after_start = right.period_side in ("end", "within")
        is_in_step = left.period == right.period == "end" or (are_very_rows and left == right)
        if is_after_start and spec.after and not is_in_step:
            what = "is the end" if right.period else "may lie after the start"
            raise SpecError(
                f"{right_time} {what} of a period, whose rows began before it, so a label "
                f"would hold the row's past; write `after: {{{left_time}: "
                f"{names.get('start', left_time)}}}`",
                (*self.at, "after"),
            )

    def _exposures(
        self,
        columns: frozenset[FileColumn],
        revealed: frozenset[FileColumn],
        items: frozenset[FileColumn],
    ) -> frozenset[Exposure]:
        """The inputs of a right column that the join's times do not keep in a row's past."""

        def exposed(
            among: frozenset[FileColumn], cause: str, advice: str, reaches_future: bool = True
        ) -> frozenset[Exposure]:
            own = (column for column in among if column.files == SOURCE)
            return frozenset(Exposure(at, self.at, cause, advice, reaches_future) for at in own)

        spec, sharing = self.rules.spec, self._sharing
        if self._future or (self.right.files != SOURCE and spec.direction):
            return frozenset()
        advice = f"give {place_text(self.at)} `before`"
        if self.copy:
            advice = f"leave `{spec.place_key}` out of {place_text(self.at)}, and give it `before`"
        elif any(origin.period == "end" for origin in self.right.columns.values()):
            advice = f"look back with `as_of: {{time: {PERIOD_END}}}`"
        elif self.right.group_bounds is not None:
            advice = "join the rows before they are grouped, with `before` and `rows: all`"
        if self._is_unordered:
            return exposed(columns, sharing, advice) | exposed(revealed, sharing, advice, False)
        if not (spec.time and self._is_self_join):
            return frozenset()
        left, right = self._times
        if not self._times_agree:
            cause = f"{sharing}, while {spec.time[1]} there is another time than the row's own"
            return exposed(columns, cause, "compare the same time on both sides")
        if left.items or right.items:
            cause = "its time is exploded, so that the parts of one row match each other"
            return exposed(columns - items, cause, "join before `explode`", False)
        if left.period_side in ("end", "within") and not (self.left == self.right and spec.before):
            cause = f"all before {spec.time[0]} includes the row's own period"
            return exposed(columns, cause, "look back from the period's start", False)
        return frozenset()

    @property
    def _times_agree(self) -> bool:
        """Whether a right row that holds the left row is sure to be left out."""
        left, right = self._times
        if (bounds := self.right.group_bounds) is not None and self.left != self.right:
            return left.identity == right.identity and right.identity in bounds
        if left.identity == right.identity:
            return True
        if self.left.group_bounds is not None and self.right.group_bounds is None:
            return True  # A group looks at the single rows before a time of its choice.
        # Matching leaves a row out by its id, which it finds under the right time's name.
        own = self.left.columns.get(self.rules.own_time or "")
        return own is not None and own.identity == right.identity


def check_labels_stay_out(program: Program, origins: Mapping[str, ColumnOrigin]) -> None:
    """Refuse a feature that a join could give its own row's label, or its future."""
    graph, labels = program.graph, set(program.labels)
    _check_future_stays_out(program, origins)

    def read_by(position: int) -> dict[str, ColumnOrigin]:
        return {name: origins[name] for name in graph.columns([position]) if name in origins}

    of_labels = [
        origin
        for name, position in program.features.items()
        if name in labels
        for origin in read_by(position).values()
    ]
    secret = {column for origin in of_labels for column in origin.inputs}
    present = {column for origin in of_labels if not origin.future for column in origin.inputs}
    for feature, position in program.features.items():
        for name, origin in read_by(position).items() if feature not in labels else ():
            for column, join, cause, advice, reaches_future in sorted(origin.exposures, key=repr):
                if column in (secret if reaches_future else present):
                    raise SpecError(
                        f"it uses {name}, and {cause}, so a row could read its own label: "
                        f"{place_text(join)} reads {column.name}, as the label does; {advice}, or "
                        "leave that column out",
                        ("features", feature),
                    )


def _check_future_stays_out(program: Program, origins: Mapping[str, ColumnOrigin]) -> None:
    """Refuse a feature, other than a label, that a column from a row's future reaches."""
    columns = {name for name, origin in origins.items() if origin.future}
    # For each node, one such column that reaches it. The `y` of `target_encode` does not.
    future: list[str | None] = []
    for node in program.graph.nodes:
        inputs = () if node.op == FOLD else node.inputs[1:] if node.op == FOLD_SUMS else node.inputs
        if node.op == "input" and node.options["name"] in columns:
            future.append(node.options["name"])
        else:
            future.append(next(filter(None, (future[position] for position in inputs)), None))
    for name, position in program.features.items():
        if (column := future[position]) and name not in program.labels:
            raise SpecError(
                f"it uses {column}, which comes from {origins[column].future}, so a model would "
                f"see the future; if {name} is what the model predicts, list it under `labels`",
                ("features", name),
            )
