"""Reading new inputs for an earlier fit: in its types, and so that no stored key moves."""

import re
from collections.abc import Collection, Iterable, Mapping

from shardmill.core.errors import SpecError
from shardmill.core.schema import ColumnType, Schema
from shardmill.dataset.fitted import Fitted
from shardmill.io.formats.format import Format
from shardmill.spec.csv import MISSING
from shardmill.spec.join import table_name
from shardmill.spec.whole import REFIT_OF_TFT, Spec
from shardmill.transforms.program import Program

# By the kind of conversion: how reading has changed, and how to get the earlier values.
_CORRECTIONS = {
    "decimal": (
        "holds decimals, which are now read as the nearest float",
        "save it as float64 with pyarrow's `cast`",
    ),
    "permuted tensor": (
        "holds permuted tensors, which are now read in their logical order",
        "save its `storage` in its place",
    ),
    "quoted missing word": (
        'holds a word such as "NA" in quotes, which is now read as that word',
        "set `csv.missing: [" + ", ".join(f'"{word}"' for word in MISSING) + "]`",
    ),
    "tabs at the end": (
        "ends in tabs, which are now dropped",
        "put the field in quotes with its tabs, or remove them if the earlier inputs had none",
    ),
    "folder with =": ("comes from a folder whose value holds `=`, which is now read", None),
}
# These were read as missing. A missing key has no split, so a plain column of `by` cannot move.
_WERE_MISSING = ("quoted missing word", "folder with =")
_STEP_NUMBER = re.compile(r"(?<![^.])steps\.\d+\.")


def with_earlier_fit(spec: Spec, earlier: Fitted) -> Spec:
    """The spec, reading new data in the types that were fitted, whatever a sample suggests."""
    program = earlier.program
    fitted_on = program.graph.reach(
        [*earlier.tables, *program.features.values()], through_analyzers=True
    )
    kinds = {name: program.inputs[name] for name in program.columns(fitted_on)}
    expressions = dict(earlier.expressions)
    for join in (name for name in expressions.pop("joins", ()) if name not in spec.join):
        if (lost := [name for name in kinds if name.startswith(f"{join}.")]) and not spec.features:
            message = f"{spec.fitted} uses {lost[0]}, so repeat its join {join} under `join`"
            raise SpecError(message, ("fitted",))
        kinds = {name: kind for name, kind in kinds.items() if name not in lost}
    spec = spec.expecting(spec.as_declared(kinds) | _file_types(spec, earlier, kinds))
    inherited = {} if spec.features or spec.preprocessing_fn else expressions
    spec = spec.model_copy(update=inherited)
    if spec.refit and spec.preprocessing_fn:
        raise SpecError(REFIT_OF_TFT, ("refit",))
    if spec.preprocessing_fn != earlier.expressions.get("preprocessing_fn"):
        message = f"{spec.fitted} was not fitted by {spec.preprocessing_fn or 'features'}"
        raise SpecError(message, ("fitted",))
    return spec


def _file_types(spec: Spec, earlier: Fitted, fitted_on: Collection[str]) -> dict[str, str]:
    """The fit's types of the files' columns that steps read, by their names in this spec.

    Filters may come and go, which moves the steps, and new files need not have what those read.
    """
    needed = set(fitted_on)
    for step in (step for step in earlier.steps if step.table == "source"):
        needed.update(step.program.inputs)
        for keys in (step.spec.get("group", {}), *step.spec.get("join", {}).values()):
            needed.update([*keys.get("by", ()), keys.get("time")])
    prefixes = [f"{table_name(at)}." for at in spec.tables if at != ("source",)]
    tables = {_STEP_NUMBER.sub("steps:", prefix): prefix for prefix in prefixes}
    types = {}
    for stored_name, kind in earlier.file_types.items():
        name = _STEP_NUMBER.sub("steps:", stored_name)
        if table := max(filter(name.startswith, tables), key=len, default=None):
            types[tables[table] + name.removeprefix(table)] = kind
        elif name in needed:
            types[name] = kind
    return types


def retyped_columns(stored: Schema, found: Schema) -> Schema:
    """The stored types of the columns that a sample shows as another kind of thing.

    A split key hashes alike as any number, but not as text and as a time. A fit also holds the
    columns that only its filters and its split read, and new inputs need not have those.
    """
    return {
        name: kind
        for name, kind in stored.items()
        if name in found and _family(kind) != _family(found[name])
    }


def _family(kind: ColumnType) -> tuple[str, int]:
    return kind.dtype if kind.dtype in ("bytes", "timestamp") else "number", len(kind.shape)


def moved_keys(program: Program, earlier: Fitted, conversions: Mapping[str, str]) -> dict[str, str]:
    """The columns that hold keys of the fit, and that its release read otherwise, with the kind."""
    at_risk = _keys_at_risk(program, earlier)
    return {name: kind for name, kind in conversions.items() if (name, kind) in at_risk}


def guard_keys(program: Program, earlier: Fitted, readers: Iterable[tuple[str, Format]]) -> None:
    """Have readers refuse the `moved_keys` that a sample misses. Each has its columns' prefix."""
    at_risk = _keys_at_risk(program, earlier)
    for prefix, reader in readers:
        reader.moving_keys |= {
            (name.removeprefix(prefix), kind): _refusal(name, kind)
            for name, kind in at_risk
            if name.startswith(prefix)
        }


def _keys_at_risk(program: Program, earlier: Fitted) -> list[tuple[str, str]]:
    """Each column that holds keys of the fit, with each conversion that would move them."""
    graph, splitter = program.graph, program.splitter
    keys = [key for at in program.analyzers for key in graph[at].analyzer.per(graph[at].inputs)]
    computed_keys = []
    if splitter:
        split_keys = [*splitter.keys.values(), *(claim.node for claim in splitter.claims)]
        split_keys += [] if splitter.stratum is None else [splitter.stratum]
        keys += split_keys
        computed_keys = [at for at in split_keys if graph[at].inputs or not splitter.spec.by]
    affected = {
        "decimal": program.columns(keys),
        "tabs at the end": program.columns(keys),
        "permuted tensor": program.columns(range(len(graph.nodes))),
        **dict.fromkeys(_WERE_MISSING, program.columns(computed_keys)),
    }
    kinds = set(earlier.misread)
    if "quoted missing word" in kinds:  # One release corrected both, and fits list only this one.
        kinds.add("tabs at the end")
    return [
        (name, kind)
        for kind in sorted(kinds)
        for name in affected.get(kind, ())
        if name in earlier.program.inputs
    ]


def check_keys_stay(moved: Mapping[str, str]) -> None:
    """Refuse a run with `moved_keys`."""
    for name, kind in moved.items():
        raise SpecError(_refusal(name, kind), ("source",))


def _refusal(name: str, kind: str) -> str:
    change, way_back = _CORRECTIONS[kind]
    otherwise = f"; or to keep the fit, {way_back}" if way_back else ""
    return (
        f"{name} {change}. The fit is from an earlier release, so rows would not get the "
        "splits or statistics that they had. Write the dataset again from all its inputs, with "
        f"--overwrite and without --append or `fitted`{otherwise}"
    )
