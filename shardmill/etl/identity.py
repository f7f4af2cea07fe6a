"""What makes two runs the same run, and the plan of a run that adds to a dataset."""

import hashlib
import json
from dataclasses import replace
from typing import Any

from shardmill.core import locations
from shardmill.core.errors import SpecError
from shardmill.etl.plan import Plan, make_plan
from shardmill.io.dataset.commit.rules import Intent, check_recipe, recipe_of
from shardmill.io.dataset.manifest import Manifest
from shardmill.io.formats.format import Input
from shardmill.spec.whole import Spec

_MAX_NAME = 200


def check_partition_name(name: str) -> None:
    if not (0 < len(name) <= _MAX_NAME and name.isprintable() and name == name.strip()):
        raise SpecError(
            f"{name[:_MAX_NAME]!r} cannot name a partition; use 1 to {_MAX_NAME} printable "
            "characters, with no space at either end"
        )


def plan_run(
    spec: Spec, stored: Manifest | None, append: str | None
) -> tuple[Plan, list[Input], Intent]:
    """An append gets the dataset's fit, and reads its inputs in the types of the first run."""
    intent = Intent(append, spec.model_dump(mode="json", exclude_defaults=True))
    if append and spec.refit == "all":
        message = "`refit: all` would change what earlier partitions mean; with --append, use `new`"
        raise SpecError(message, ("refit",))
    if append and stored:
        check_recipe(spec.output.path, stored, intent)
        intent = replace(intent, reused_fit=stored.fitted)
        source = spec.source.expecting(stored.columns)
        fitted = stored.fitted and locations.join(spec.output.path, stored.fitted)
        spec = spec.model_copy(update={"source": source, "fitted": fitted})
    plan, inputs = make_plan(spec)
    return plan, inputs, replace(intent, columns=_columns(plan), program=_program(plan))


def fingerprint(plan: Plan, inputs: list[Input], intent: Intent) -> str:
    """Equal for runs that would write the same partition, wherever they write it."""
    listed = [(one.split, [vars(file) for file in one.files]) for one in inputs]
    # A partition goes with its dataset's fit, whether or not its own run made that.
    code = plan.preprocessor and plan.preprocessor.digest
    fit = None if intent.append else (plan.earlier_fit, code)
    recipe = recipe_of(intent.spec or {})
    arrays = list(plan.spec.source.arrays or ())
    return _digest([intent.partition, recipe, intent.program, intent.columns, fit, arrays, listed])


def _columns(plan: Plan) -> dict[str, str]:
    program = plan.program.without_checks
    used = program.columns(range(len(program.graph.nodes)))
    return plan.spec.source.as_declared({name: plan.source.schema[name] for name in sorted(used)})


def _program(plan: Plan) -> str:
    """Covers what comparing specs would miss: files that expressions read, and keys' order."""
    split = plan.spec.split
    order = list(split.fractions) if split and split.hash == "tfx" else None
    digests = sorted(plan.program.without_checks.graph.digests)
    return _digest([digests, order, list(split.where if split else ())])


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
