"""A fit as it is served: with its last steps inside its graph."""

from dataclasses import dataclass, replace

from shardmill.dataset.fitted import Fitted
from shardmill.transforms.inlining import Inliner
from shardmill.transforms.program import Program


@dataclass(frozen=True, eq=False)
class InlinedFit:
    """A fit without steps, whose inputs are what a caller sends."""

    fitted: Fitted
    positions: list[int]  # For each node of the job's graph, its position in this one.
    made: dict[str, int]  # The node of each column that the served steps make.
    made_before: dict[str, dict[str, int]]  # The same, as each join of a served step finds them.


def inline_steps(fitted: Fitted) -> InlinedFit:
    """The fit with the `columns` steps after the last `group` or `explode` as part of its graph."""
    program, inliner = fitted.program, Inliner()
    made_before: dict[str, dict[str, int]] = {}
    if not any(step.is_served for step in fitted.steps):
        return InlinedFit(fitted, list(range(len(program.graph.nodes))), {}, {})
    for step in fitted.steps:
        if step.is_served:
            made_before |= dict.fromkeys(step.spec.get("join", ()), inliner.made)
            inliner.add_step(step.program)
    positions = inliner.add(program)
    whole = Program(
        inliner.graph,
        inliner.inputs,
        {name: positions[at] for name, at in program.features.items()},
        program.labels,
        {name: positions[at] for name, at in program.artifacts.items()},
        patterns=program.patterns,
    )
    held_nan = fitted.nan_inputs
    inlined = replace(
        fitted,
        program=whole,
        tables={positions[at]: table for at, table in fitted.tables.items()},
        # A missing value or a NaN in a step's column may have come from any of its inputs.
        optional=inliner.inputs_of(fitted.optional),
        # The steps note their own inputs too, under a name that a later step may have replaced.
        nan_inputs=None if held_nan is None else held_nan | inliner.inputs_of(held_nan),
        steps=(),
    )
    return InlinedFit(inlined, positions, inliner.made, made_before)
