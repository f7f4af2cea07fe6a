"""From a spec's expressions, and the input schema, to a program."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace

from shardmill.core.columns import Column
from shardmill.core.errors import SpecError, did_you_mean
from shardmill.core.schema import IS_TRAIN, ROW_ID, ColumnType, Schema
from shardmill.spec.rows import DownsampleSpec, RowsSpec, SplitSpec
from shardmill.spec.variables import SpecKeys
from shardmill.transforms.checks import operands_of
from shardmill.transforms.expressions.builder import Builder, Expression, ReadLines, to_json
from shardmill.transforms.expressions.durations import is_duration
from shardmill.transforms.expressions.graph import Graph
from shardmill.transforms.joined import JoinedColumn, with_totals
from shardmill.transforms.operations.lookup import is_in, map_values
from shardmill.transforms.own.call import OWN
from shardmill.transforms.own.function import load_functions
from shardmill.transforms.parser import Scope, at
from shardmill.transforms.patterns import Patterns
from shardmill.transforms.program import Check, Program, Rule, Splitter
from shardmill.transforms.reuse import text_digest
from shardmill.transforms.review import check_keys_are_seen, check_row_size
from shardmill.transforms.splits import is_hashed

_DOWNSAMPLE_SEED = 0x646F776E73616D70  # Any value far from the seeds that splits use.


@dataclass(frozen=True)
class RowIdentity:
    """What tells rows apart once steps have made them. The defaults suit plain files."""

    # By name, the columns that a split by content hashes. None for all but the derived and joined.
    content: Mapping[str, str] | None = None
    folded: Sequence[str] = ()  # The columns that draw a row's fold, in place of its id.
    parts: Collection[str] = ()  # The columns that differ among the parts of an exploded row.
    hidden: Schema = field(default_factory=dict)  # Those of these columns that no spec can name.


def compile_program(
    spec: RowsSpec,
    schema: Schema,
    *,
    read_lines: ReadLines,
    folder: str | None = None,
    derived: Collection[str] = (),
    durations: Collection[str] = (),
    joined: Mapping[str, JoinedColumn] | None = None,
    earlier: Program | None = None,
    earlier_features: Mapping[str, str] | None = None,
    max_row_bytes: int | None = None,
    identity: RowIdentity | None = None,
) -> Program:
    """Compile a spec, or raise a `SpecError` that knows the place of the mistake.

    Args:
        folder: Where the path in `functions` starts. By default, the current folder.
        derived: The columns that come from a file's name, and are no part of a row's content.
        durations: The columns that are known to count nanoseconds.
        joined: The columns of `schema` that joins give. Neither content nor `cols` has them.
        earlier: A stored program. Unchanged expressions keep its nodes, and `cols` its matches.
        earlier_features: The `features` of the spec that `earlier` was compiled from.
        max_row_bytes: The limit of the records that the features will be written to.
    """
    functions = load_functions(spec.functions, folder or os.getcwd())
    identity = identity or RowIdentity()
    stored = earlier.graph if earlier else None
    build = Builder(schema | identity.hidden, read_lines, stored, functions)
    build.durations = durations
    build.fold_columns, build.part_columns = identity.folded, identity.parts
    build.joined = joined = joined or {}
    own = [name for name in schema if name not in joined]
    patterns = Patterns(build, own, earlier.patterns if earlier else {})
    content = [name for name in own if name not in derived]
    future = {name for name, column in joined.items() if column.is_future}
    features = spec.features or {name: name for name in schema if name not in future}
    scope = Scope(build, patterns, features, earlier, earlier_features or {})
    compiler = _Compiler(spec, build, patterns, scope, content, derived, identity)
    program = compiler.program()
    check_keys_are_seen(program)
    if max_row_bytes:
        types = {name: build[position].type for name, position in program.features.items()}
        check_row_size(types, max_row_bytes)
    program = compiler.with_checks(program) if spec.checks else program
    return with_totals(program, build, joined)


def compile_step(
    schema: Schema,
    *,
    columns: Mapping[str, str] | None = None,
    filters: Sequence[str] = (),
    functions: str | None = None,
    read_lines: ReadLines,
    folder: str | None = None,
    durations: Collection[str] = (),
    joined: Mapping[str, JoinedColumn] | None = None,
    earlier: Program | None = None,
) -> Program:
    """Compile a step's expressions. Its `columns` become features, in the dtypes that they have.

    Args:
        functions: The spec's `functions`.
        earlier: The same step's program in a stored fit. Unchanged expressions keep its nodes.
    """
    own_functions = load_functions(functions, folder or os.getcwd())
    build = Builder(schema, read_lines, earlier.graph if earlier else None, own_functions)
    build.durations = durations
    build.joined = joined = joined or {}
    patterns = Patterns(build, list(schema), earlier.patterns if earlier else {})
    columns = columns or {}
    try:
        scope = Scope(build, patterns, columns, earlier, columns)
        features = {
            name: _plain(build, scope.feature(name), ("features", key)).position
            for name, (key, *_) in scope.features.items()
        }
    except SpecError as error:
        raise SpecError(str(error), ("columns", *error.at[1:])) from None
    rules = []
    for number, written in enumerate(filters):
        place = ("filter", number)
        for text, condition in scope.each(written, place):
            rules.append(Rule(text, _plain(build, _condition(condition, place), place).position))
    program = Program(
        build.graph,
        schema,
        features,
        filters=rules,
        patterns=dict(patterns.matched),
        growth=_growth(build),
        results=scope.reuse.results,
        lookup_files=_lookup_digests(build),
        durations=[name for name, at in features.items() if is_duration(build, build[at])],
    )
    return with_totals(program, build, joined)


def check_labels(labels: list[str], features: Collection[str]) -> None:
    for place, name in enumerate(labels):
        if name not in features:
            raise SpecError(
                f"no feature {name!r}; {did_you_mean(name, features)}", ("labels", place)
            )


class _Compiler:
    def __init__(
        self,
        spec: RowsSpec,
        build: Builder,
        patterns: Patterns,
        scope: Scope,
        content: list[str],
        derived: Collection[str],
        identity: RowIdentity,
    ) -> None:
        self._spec, self._build, self._patterns, self._content = spec, build, patterns, content
        self._scope, self._derived, self._identity = scope, derived, identity
        self._uses_whole_rows = spec.features is None

    def program(self) -> Program:
        spec, build, scope = self._spec, self._build, self._scope
        if spec.split and spec.split.by:
            build.split_keys = list(self._keys(spec.split.by, ("split", "by")).values())
        build.split_columns = self._split_columns()
        filters, fitted_filters = self._filters()
        splitter = self._splitter(spec.split) if spec.split else None
        thinning, weights = self._downsample(spec.downsample) if spec.downsample else ([], {})
        build.filters_passed = None
        features = {name: self._output(scope.feature(name)).position for name in scope.features}
        artifacts = {
            name: self._artifact(expression, place)
            for name, expression, place in scope.named(spec.artifacts, "artifacts")
        }
        return Program(
            build.graph,
            build.schema,
            features | weights,
            list(dict.fromkeys([*scope.labels(spec.labels), *weights])),
            artifacts,
            filters,
            splitter,
            thinning,
            fitted_filters,
            self._uses_whole_rows,
            patterns=dict(self._patterns.matched),
            growth=_growth(build),
            results=deepcopy(scope.reuse.results),
            computed_dtypes={name: scope.feature(name).type.dtype for name in scope.features},
            lookup_files=_lookup_digests(build),
        )

    def with_checks(self, program: Program) -> Program:
        """Add the checks to the program's graph, and keep a copy of it as it was."""
        build, checks = self._build, []
        unchecked = replace(program, graph=Graph(build.graph.nodes, build.graph.functions))
        names = {self._scope.feature(name).position: name for name in self._scope.features}
        build.in_check = True
        for number, written in enumerate(self._spec.checks):
            place, warns = ("checks", number), not isinstance(written, str)
            whole = written if isinstance(written, str) else written.warn
            for text, condition in self._scope.each(whole, place):
                node = _condition(condition, place).position
                is_on_rows = bool(build.graph.columns([node], in_job=True))
                checks.append(Check(text, node, operands_of(build, node, names), is_on_rows, warns))
        patterns, growth = self._patterns.matched, _growth(build)
        return replace(
            program, checks=checks, unchecked=unchecked, patterns=patterns, growth=growth
        )

    def _split_columns(self) -> set[str]:
        """The columns that decide a row's split."""
        build, split = self._build, self._spec.split
        if not split:
            return set()
        if split.by:
            return set(build.graph.columns(key.position for key in build.split_keys))
        # A mistake in a condition is reported where the splitter reads it.
        words = {word for text in split.where.values() for word in re.findall(r"\w+", text)}
        content = self._identity.content
        return words.intersection(build.schema) or set(content or self._content)

    def _output(self, feature: Expression) -> Expression:
        """The feature in the dtype that it is written and served in."""
        self._build.text, origin = feature.node.text, feature
        while origin.node.op in ("reshape", "index", "items_where", "fill_items"):
            origin = self._build[origin.node.inputs[0]]
        if feature.type.dtype == "float64" and origin.node.op not in ("input", "cast", OWN):
            return self._build.op("cast", feature, dtype="float32")
        if feature.type.dtype in ("bool", "timestamp"):
            return self._build.op("cast", feature, dtype="int64")
        return feature

    def _artifact(self, expression: Expression, place: SpecKeys) -> int:
        for position in expression.node.inputs:
            if self._build.graph[position].sees:
                return position
        raise SpecError("an artifact must be a statistic, such as vocabulary(x) or mean(x)", place)

    def _keys(self, texts: list[str], place: SpecKeys) -> dict[str, Expression]:
        """The named keys, or else the row's content, in order of name."""
        if texts:
            keys = dict(key for text in sorted(texts) for key in self._scope.each(text, place))
            return {text: _plain(self._build, keys[text], place) for text in sorted(keys)}
        self._uses_whole_rows = True
        return {name: self._build.input(name) for name in sorted(self._content)}

    def _filters(self) -> tuple[list[Rule], list[Rule]]:
        build = self._build
        plain: list[Rule] = []
        fitted: list[Rule] = []
        if columns := self._spec.deduplicate:
            keys = [*self._keys([] if columns is True else columns, ("deduplicate",)).values()]
            if columns is True:
                keys += map(build.input, sorted(self._derived))
            build.text, build.filters_passed = "duplicate", 0
            inputs = build.input(ROW_ID), *keys
            table = build.analyzer("duplicates", *inputs, fit="all")
            fitted.append(Rule("duplicate", build.op("is_first", table, *inputs).position))
        for number, written in enumerate(self._spec.filter):
            # The conditions that `cols` makes of one filter see the same rows, and share a phase.
            build.filters_passed, place = len(fitted), ("filter", number)
            for text, condition in self._scope.each(written, place):
                node = _condition(condition, place).position
                (fitted if build.graph.analyzers([node]) else plain).append(Rule(text, node))
        return plain, fitted

    def _splitter(self, spec: SplitSpec) -> Splitter:
        keys, content = {}, self._identity.content
        if is_hashed(spec) and not spec.by and content is not None:
            self._uses_whole_rows = True
            keys = {name: self._build.input(content[name]) for name in sorted(content)}
        elif is_hashed(spec) or spec.by:
            keys = self._keys(spec.by, ("split", "by"))
        claims = []
        for name, text in spec.where.items():
            place = ("split", "where", name)
            condition = _condition(self._scope.single(text, place), place)
            claims.append(Rule(name, _plain(self._build, condition, place).position))
        if len(keys) > 1 and (spec.groups or spec.hash == "tfx"):
            needs = "`groups`" if spec.groups else "hash: tfx"
            raise SpecError(f"{needs} needs one key, but cols gives {len(keys)}", ("split", "by"))
        for name, members in spec.groups.items():
            with at("split", "groups", name):
                self._build.text, (key,) = spec.by[0], keys.values()
                if key.type.shape:
                    raise SpecError("groups need a key with one value a row")
                claims.append(Rule(name, is_in(self._build, key, members).position))
        stratum, within = None, ("split", "stratify")
        if spec.stratify is not None:
            stratum = _plain(self._build, self._scope.single(spec.stratify, within), within)
            if stratum.type.shape:
                raise SpecError(f"a class is one value a row, but this is {stratum.type}", within)
        positions = {name: key.position for name, key in keys.items()}
        classes = stratum.position if stratum else None
        return Splitter(spec, positions, claims, classes)

    def _downsample(self, spec: DownsampleSpec) -> tuple[list[Rule], dict[str, int]]:
        build, place = self._build, ("downsample", "by")
        if spec.weight in self._scope.features:
            raise SpecError(f"there is a feature {spec.weight!r} already", ("downsample", "weight"))
        label = _plain(self._build, self._scope.single(spec.by, place), place)
        keys = self._keys(spec.key, ("downsample", "key")).values()
        build.text, whole = "downsample", build.constant(1.0)
        with at("downsample", "keep"):
            if label.type.shape:
                raise SpecError(f"a class is one value a row, but this is {label.type}")
            share = map_values(
                build, label, to_json(list(spec.keep)), list(spec.keep.values()), 1.0
            )
        is_train = build.input(IS_TRAIN)
        share = build.op("where", is_train, build.op("fill_missing", share, whole), whole)
        draw = build.op("uniform", *keys, seed=_DOWNSAMPLE_SEED)
        rule = Rule("downsample", build.op("compare", draw, share, symbol="<").position)
        weight = self._output(build.op("arithmetic", whole, share, symbol="/"))
        return [rule], {spec.weight: weight.position}


def _growth(build: Builder) -> tuple[int, int]:
    """The total width of the nodes that are wider than their inputs: of tensors, of lists."""
    samples = [build[position].sample for position in range(len(build.graph.nodes))]
    widths = [sample.type.width if isinstance(sample, Column) else 0 for sample in samples]
    growth = [0, 0]
    for node, sample, width in zip(build.graph.nodes, samples, widths, strict=True):
        if node.inputs and width > max(1, *(widths[position] for position in node.inputs)):
            growth[sample.type.is_list] += width
    return growth[0], growth[1]


def _condition(condition: Expression, place: SpecKeys) -> Expression:
    if condition.type != ColumnType("bool"):
        advice = "wrap it in any() or all()" if condition.type.dtype == "bool" else "compare it"
        raise SpecError(f"one true or false a row is needed, not {condition.type}; {advice}", place)
    return condition


def _plain(build: Builder, expression: Expression, place: SpecKeys) -> Expression:
    if build.graph.analyzers([expression.position]):
        raise SpecError("this cannot use a statistic, since statistics are fitted after it", place)
    return expression


def _lookup_digests(build: Builder) -> dict[str, str]:
    return {file: text_digest("\n".join(lines)) for file, lines in build.lookup_files.items()}
