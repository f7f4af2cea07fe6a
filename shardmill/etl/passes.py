"""The passes over the rows that come before the last one, which writes them.

Their order is stated here alone. The Beam graph is built from this list, and `plan` shows it.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

from shardmill.etl import findings
from shardmill.etl.fit import cut_points, duplicates, statistics, stretches
from shardmill.etl.job import Job
from shardmill.etl.join import stage
from shardmill.etl.plan import Plan
from shardmill.etl.read import cutting
from shardmill.etl.steps import staging


@dataclass(frozen=True)
class Round:
    """One use of the exchange: rows with equal keys meet, and a worker receives each range."""

    name: str
    ranges: Callable[..., Any]  # From the job and the sum of the senders' facts.
    label: str  # What the receivers do, as a runner shows it.
    receive: Callable[..., Any]


@dataclass(frozen=True)
class Closing:
    """Further tasks, which finish side by side what a pass's rounds have left in parts."""

    tasks: Callable[..., list[Any]]  # From the job and all results of the last round.
    label: str
    work: Callable[..., Any]


@dataclass(frozen=True)
class Pass:
    """Tasks that send, the rounds that follow, and a function that sees all of the last results.

    Every function but `conclude` takes the job first.
    """

    name: str  # As progress and `plan` show it.
    title: str  # Of its stage in the graph.
    subjects: list[str]  # What it works out.
    label: str  # What each task does.
    work: Callable[..., Any]
    rounds: list[Round]
    finish: Callable[..., Any]
    tasks: Callable[[Job], list[Any]] = cutting.read_tasks
    # If it is given, the tasks' results are first added up by key, and each sum goes through it.
    conclude: Callable[..., Any] | None = None
    closing: Closing | None = None


def passes(plan: Plan) -> list[Pass]:
    """The passes that a plan needs, in the order in which they run."""
    found: list[Pass] = []
    numbers = count()  # Of `plan.joinings`, which are in this order too.
    for number, planned in enumerate(plan.stages):
        found += [_join(plan, next(numbers)) for _ in planned.join_steps]
        found.append(_steps(plan, number))
    if plan.joins:
        found.append(_join(plan, next(numbers)))
    if plan.ranks_keys:
        found.append(_rank_keys())
    if plan.windows:
        found.append(_find_stretches())
    for phase in range(len(plan.phases)):
        is_deduplication = plan.spec.deduplicate and phase == 0
        found.append(_deduplicate(plan) if is_deduplication else _fit(plan, phase))
    return found


def _steps(plan: Plan, number: int) -> Pass:
    def bound(work: Callable[..., Any]) -> Callable[..., Any]:
        return partial(work, stage=number)

    planned = plan.stages[number]
    sort = Round(
        f"groups {number}", bound(staging.key_ranges), "Group", bound(staging.stage_groups)
    )
    return Pass(
        name=f"steps {number + 1}",
        title=f"Steps {number + 1}",
        subjects=[step.name for step in planned.steps],
        label="Run steps",
        work=bound(staging.send_rows if planned.sorting else staging.stage_rows),
        rounds=[sort] if planned.sorting else [],
        finish=bound(staging.finish),
        tasks=bound(staging.tasks),
    )


def _join(plan: Plan, number: int) -> Pass:
    def bound(work: Callable[..., Any]) -> Callable[..., Any]:
        return partial(work, joining=number)

    joining = plan.joinings[number]
    suffix = f" {number + 1}" if joining.name else ""
    rounds = [
        Round(f"joins{suffix}", bound(stage.key_ranges), "Match", bound(stage.match_range)),
        Round(f"matches{suffix}", bound(stage.result_ranges), "Save", findings.save_findings),
    ]
    return Pass(
        name=f"join{suffix}",
        title=f"Join{suffix}",
        subjects=[", ".join(join.name for join in joining.joins)],
        label="Load or send tables",
        work=bound(stage.load_or_send),
        rounds=rounds if joining.lanes else [],
        finish=_nothing if joining.lanes else bound(stage.finish_loading),
        tasks=bound(stage.join_tasks),
    )


def _rank_keys() -> Pass:
    return Pass(
        name="split",
        title="RankKeys",
        subjects=["rank the keys"],
        label="Filter and hash keys",
        work=cut_points.send_keys,
        rounds=[Round("keys", cut_points.key_ranges, "Count", cut_points.count_keys)],
        finish=cut_points.save_cut_points,
    )


def _find_stretches() -> Pass:
    return Pass(
        name="windows",
        title="Windows",
        subjects=["find where the split changes"],
        label="Filter and split",
        work=stretches.find_stretches,
        rounds=[],
        finish=stretches.save_stretches,
    )


def _deduplicate(plan: Plan) -> Pass:
    return Pass(
        name="fit 1",
        title="Deduplicate",
        subjects=_statistics(plan, 0),
        label="Filter, split and digest",
        work=duplicates.send_digests,
        rounds=[
            Round("digests", duplicates.digest_ranges, "Find", duplicates.send_repeats),
            Round("repeats", duplicates.repeat_ranges, "Save", findings.save_findings),
        ],
        finish=duplicates.finish,
    )


def _fit(plan: Plan, phase: int) -> Pass:
    number = phase + 1
    return Pass(
        name=f"fit {number}",
        title=f"Fit {number}",
        subjects=_statistics(plan, phase),
        label="Filter, split and summarise",
        work=partial(statistics.summarise, phase=phase),
        conclude=statistics.conclude_or_send,
        rounds=[
            Round(f"summaries {number}", statistics.key_ranges, "Merge", statistics.conclude_range)
        ],
        closing=Closing(
            partial(statistics.finishing_tasks, phase=phase), "Save", statistics.finish_tables
        ),
        finish=partial(statistics.end_phase, phase=phase),
    )


def _statistics(plan: Plan, phase: int) -> list[str]:
    return [plan.program.graph[position].text for position in plan.phases[phase]]


def _nothing(job: Job, results: Iterable[None]) -> None:
    """The end of a pass whose receivers have saved all that there is."""
