"""A spec checked against its inputs: all that is known before any row is processed."""

from dataclasses import dataclass
from importlib import import_module
from typing import Any, Protocol

from shardmill.columns import Column
from shardmill.errors import DataError, SpecError, did_you_mean
from shardmill.etl.spec import Spec
from shardmill.io.sources.format import Input
from shardmill.io.sources.source import Source
from shardmill.rows import TRAIN
from shardmill.spec_section import check_split_name
from shardmill.transforms.compiler import compile_program
from shardmill.transforms.fitted import Fitted, fitted_folder
from shardmill.transforms.program import Program

_EXPRESSIONS = {"features", "artifacts", "labels", "preprocessing_fn"}


class Preprocessor(Protocol):
    """A step with a fit of its own, applied to the program's features. It is sent to workers."""

    def fit(self, train: Any, folder: str) -> Any:
        """Fit on a PCollection of Arrow batches, and save into `folder`.

        Returns a PCollection that is complete once all is saved.
        """

    def apply(self, columns: dict[str, Column], folder: str) -> dict[str, Column]:
        """Transform a batch, which may have no rows, with the fit in `folder`."""


@dataclass(frozen=True, eq=False)
class Plan:
    """Workers get a copy, so it holds neither the list of inputs nor any statistic."""

    spec: Spec
    source: Source
    program: Program
    split_names: tuple[str, ...]
    phases: list[list[int]]  # The analyzers that each pass over the data fits.
    earlier_fit: str | None = None  # The folder of the fitted state that is reused.
    preprocessor: Preprocessor | None = None

    @property
    def expressions(self) -> dict[str, Any]:
        return self.spec.model_dump(include=_EXPRESSIONS)


def make_plan(spec: Spec) -> tuple[Plan, list[Input]]:
    """`spec` has absolute paths."""
    folder = earlier = None
    if spec.fitted:
        try:
            earlier = Fitted.load(folder := fitted_folder(spec.fitted))
        except DataError as error:
            raise SpecError(str(error), ("fitted",)) from None
        spec = _with_earlier_fit(spec, earlier)
    source, inputs = Source.open(spec.source)
    program = compile_program(spec, source.schema, derived=source.derived, folder=spec.folder)
    phases = program.phases(earlier.tables_for(program) if earlier else ())
    names = spec.split.names if spec.split else _given_splits(spec, inputs)
    on_train = [at for phase in phases for at in phase if program.graph[at].sees.splits == TRAIN]  # type: ignore[union-attr]
    if TRAIN not in names and (on_train or (spec.preprocessing_fn and not earlier)):
        message = (
            f"statistics are fitted on a split named train, but the splits are {', '.join(names)}"
        )
        raise SpecError(message, ("split",) if spec.split else ("source",))
    for name in spec.output.shards if isinstance(spec.output.shards, dict) else ():
        if name not in names:
            raise SpecError(
                f"no such split; {did_you_mean(name, names)}", ("output", "shards", name)
            )
    preprocessor = None
    if spec.preprocessing_fn:
        try:
            bridge = import_module("shardmill.tft.preprocessor")
        except ModuleNotFoundError as error:
            message = f"it needs {error.name}; install shardmill with its `tft` extra"
            raise SpecError(message, ("preprocessing_fn",)) from None
        preprocessor = bridge.load(spec.preprocessing_fn, source.schema, spec.folder)
    return Plan(spec, source, program, names, phases, folder, preprocessor), inputs


def _given_splits(spec: Spec, inputs: list[Input]) -> tuple[str, ...]:
    names = tuple(dict.fromkeys([*spec.source.splits, *(one.split or TRAIN for one in inputs)]))
    try:
        return tuple(map(check_split_name, names))
    except ValueError as error:
        raise SpecError(str(error), ("source",)) from None


def _with_earlier_fit(spec: Spec, earlier: Fitted) -> Spec:
    """New data is read in the types that were fitted, whatever a sample of it suggests."""
    program = earlier.program
    fitted_on = program.graph.reach(
        [*earlier.tables, *program.features.values()], through_analyzers=True
    )
    types = {name: str(program.inputs[name]) for name in program.columns(fitted_on)}
    source = spec.source.model_copy(update={"types": types | spec.source.types})
    inherited = {} if spec.features or spec.preprocessing_fn else earlier.expressions
    return spec.model_copy(update={**inherited, "source": source})
