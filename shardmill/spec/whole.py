"""A job's description."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import Field, PrivateAttr, ValidationError, model_validator

from shardmill.core import locations
from shardmill.core.errors import SpecError
from shardmill.core.schema import ColumnType, Schema
from shardmill.spec.join import ChangeTable, JoinName, JoinSpec, TableSpec, table_name
from shardmill.spec.mentions import mentioned_names
from shardmill.spec.output import OutputSpec
from shardmill.spec.rows import RowsSpec
from shardmill.spec.section import Section, UnknownKeyError
from shardmill.spec.source import PathText
from shardmill.spec.variables import SpecKeys

_Section = TypeVar("_Section", bound=Section)

_Table = TypeVar("_Table", bound=TableSpec)

TFT_ON_DASK = (
    "TensorFlow Transform cannot fit on Dask, where Beam mixes up a stage's outputs; "
    "use another runner, or write the function as `features`"
)
REFIT_OF_TFT = "`refit` cannot change the fit of a `preprocessing_fn`; leave it out"


class Spec(RowsSpec):
    """A job: the keys of a spec file, as Python objects. Sections may be given as dicts.

    >>> spec = shardmill.Spec(
    ...     source={"files": "rides.csv"},
    ...     features={"fare": "z_score(fare)"},
    ...     output={"path": "out/fares"},
    ... )
    >>> shardmill.run(spec, workers=1).rows.written
    {'train': 100}
    """

    source: TableSpec
    """Where the rows come from."""
    join: dict[JoinName, JoinSpec] = {}
    """Other tables, or the source's own history. Their columns are named like plane.seats."""
    output: OutputSpec
    """Where and how the dataset is written."""
    fitted: PathText | None = None
    """An earlier dataset, whose statistics are reused. Left out, `features` are its own."""
    refit: Literal["new", "all"] | None = None
    """What a run may change in the fit that it starts from. No id ever moves."""
    preprocessing_fn: Annotated[str, Field(pattern=r"^[\w.]+:\w+$")] | None = None
    """A TensorFlow Transform function, as module:function, in place of `features`."""
    on_error: Literal["fail", "quarantine"] = "fail"
    """Whether a bad record stops the run, or is saved beside the dataset."""
    max_bad_share: Annotated[float, Field(ge=0, le=1)] = 0.01
    """With quarantine, the run fails if more than this share of the records is bad."""

    _folder: str | None = PrivateAttr(None)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.preprocessing_fn and (self.features or self.artifacts):
            raise ValueError("give either `features` or `preprocessing_fn`")
        if self.refit and self.preprocessing_fn:
            raise ValueError(REFIT_OF_TFT)
        if self.refit == "all" and not self.fitted:
            raise ValueError(
                "`refit: all` writes a new dataset from the one that `fitted` names, so give that; "
                "with --append, use `refit: new`"
            )
        if self.split and self.source.splits and not any(step.group for step in self.source.steps):
            raise ValueError("the inputs come already split, so leave `split` out")
        return self

    @property
    def folder(self) -> str:
        """The folder where relative paths start."""
        return self._folder or os.getcwd()

    def relative_to(self, folder: str) -> Self:
        """The spec with absolute paths."""
        output = self.output.model_copy(
            update={"path": locations.resolve(self.output.path, folder)}
        )
        fitted = self.fitted and locations.resolve(self.fitted, folder)
        spec = self.changing_tables(lambda _, table: table.relative_to(folder))
        spec = spec.model_copy(update={"output": output, "fitted": fitted})
        spec._folder = folder
        return spec

    @property
    def tables(self) -> dict[SpecKeys, TableSpec]:
        """The source and every join, those of steps too, by their places in the spec."""
        tables: dict[SpecKeys, TableSpec] = {("source",): self.source}
        tables |= {("join", name): join for name, join in self.join.items()}
        return tables | dict(pair for at, table in tables.items() for pair in table.step_joins(at))

    def changing_tables(self, change: ChangeTable) -> Self:
        """A copy in which `change` has replaced each of the `tables`."""
        source = self.source.changing_tables(("source",), change)
        join = {
            name: right.changing_tables(("join", name), change) for name, right in self.join.items()
        }
        return self.model_copy(update={"source": source, "join": join})

    def in_job(self, table: _Table) -> _Table:
        """One of the spec's tables, with what its reader must know of the job."""
        sections = [self.model_dump(include=set(RowsSpec.model_fields), exclude_defaults=True)]
        for other in self.tables.values():
            sections.append(other.model_dump(exclude=set(TableSpec.model_fields)))
            sections += [step.model_dump(exclude={"join"}) for step in other.steps]
        return table.writing_to(
            self.output.path,
            mentioned=frozenset(mentioned_names(sections)),
            quarantines=self.on_error == "quarantine",
        )

    def as_declared(self, inputs: Schema) -> dict[str, str]:
        """The types of a program's inputs as their tables' `schema` would declare them.

        The columns of a table with steps are left out, since they need not be those of its files.
        """
        declared: dict[str, str] = {}
        for name, kind in inputs.items():
            join = self.join.get(name.partition(".")[0]) if "." in name else None
            if join and join.rows is not None:
                kind = ColumnType(kind.dtype, kind.shape[1:])
            table = join if join and join.has_table else self.source
            if not table.steps:
                declared |= table.as_declared({name: kind})
        return declared

    def expecting(self, types: dict[str, str]) -> Self:
        """The spec with the types that an earlier run found, each given to its own table.

        A column of a joined table is named by that table's `table_name`, a dot and its own name.
        """
        joins = {
            f"{table_name(at)}.": table.table
            for at, table in self.tables.items()
            if isinstance(table, JoinSpec)
        }
        by_table: dict[str | None, dict[str, str]] = {}
        for name, text in types.items():
            prefix = max(filter(name.startswith, joins), key=len, default="")
            by_table.setdefault(joins.get(prefix), {})[name.removeprefix(prefix)] = text

        def expecting(at: SpecKeys, table: TableSpec) -> TableSpec:
            if isinstance(table, JoinSpec) and not table.has_table:
                return table
            return table.expecting(by_table.get(joins.get(f"{table_name(at)}."), {}))

        return self.changing_tables(expecting)


def validate(section: type[_Section], given: _Section | Mapping[str, Any]) -> _Section:
    """Build a section, or raise a `SpecError` that knows which keys lead to the mistake."""
    try:
        return section.model_validate(given)
    except ValidationError as error:
        problem = max(error.errors(), key=lambda found: len(_keys(found["loc"], given)))
        at, cause = _keys(problem["loc"], given), problem.get("ctx", {}).get("error")
        if isinstance(cause, UnknownKeyError):
            at = (*at, cause.key)
        if problem["type"] == "missing":
            raise SpecError(f"`{problem['loc'][-1]}` is missing", at) from None
        if problem["type"] == "model_type":
            raise SpecError("this should be a section of `key: value` lines", at) from None
        raise SpecError(str(cause or problem["msg"]), at) from None


def _keys(location: tuple[str | int, ...], given: Any) -> tuple[str | int, ...]:
    """The parts of pydantic's location that the user wrote; the rest name branches of unions."""
    keys = []
    for key in location:
        in_list = isinstance(given, list) and isinstance(key, int) and key < len(given)
        if in_list or (isinstance(given, Mapping) and key in given):
            keys.append(key)
            given = given[key]
    return tuple(keys)
