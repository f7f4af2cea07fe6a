"""From a spec's expressions, and the input schema, to a program."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from shardmill.core.edition import EDITION
from shardmill.core.errors import SpecError, did_you_mean
from shardmill.core.rows import TRAIN
from shardmill.core.schema import IS_TRAIN, ROW_ID, ColumnType, Schema
from shardmill.spec.rows import DownsampleSpec, RowsSpec, SplitSpec
from shardmill.transforms.expressions.builder import Builder, Expression, ReadLines, to_json
from shardmill.transforms.operations.lookup import is_in, map_values
from shardmill.transforms.parser import Parser
from shardmill.transforms.program import Program, Rule, Splitter

Place = tuple[str | int, ...]

_DOWNSAMPLE_SEED = 0x646F776E73616D70  # Any value far from the seeds that splits use.


def compile_program(
    spec: RowsSpec,
    schema: Schema,
    *,
    read_lines: ReadLines,
    derived: Collection[str] = (),
    edition: int = EDITION,
) -> Program:
    """`derived` columns come from a file's name, and are no part of a row's content."""
    return _Compiler(spec, Builder(schema, read_lines, edition), derived).program()


def check_labels(labels: list[str], features: Collection[str]) -> None:
    for place, name in enumerate(labels):
        if name not in features:
            raise SpecError(
                f"no feature {name!r}; {did_you_mean(name, features)}", ("labels", place)
            )


@contextmanager
def _at(*place: str | int) -> Iterator[None]:
    try:
        yield
    except SpecError as error:
        raise SpecError(str(error), error.at or place) from None
    except RecursionError:
        raise SpecError("it refers to too long a chain of features", place) from None


class _Compiler:
    def __init__(self, spec: RowsSpec, build: Builder, derived: Collection[str]) -> None:
        self._spec, self._derived = spec, derived
        self._build = build
        self._texts = spec.features or {name: name for name in build.schema}
        self._order = {name: place for place, name in enumerate(self._texts)}
        self._features: dict[tuple[str, int | None], Expression] = {}
        self._uses_whole_rows = spec.features is None

    def program(self) -> Program:
        spec, build = self._spec, self._build
        filters, fitted_filters = self._filters()
        splitter = self._splitter(spec.split) if spec.split else None
        thinning, weights = self._downsample(spec.downsample) if spec.downsample else ([], {})
        build.filters_passed = None
        features = {name: self._output(self._feature(name)).position for name in self._texts}
        artifacts = {
            name: self._artifact(text, ("artifacts", name)) for name, text in spec.artifacts.items()
        }
        if splitter:
            self._check_keys_are_seen(splitter)
        return Program(
            build.graph,
            build.schema,
            features | weights,
            list(dict.fromkeys([*spec.labels, *weights])),
            artifacts,
            filters,
            splitter,
            thinning,
            fitted_filters,
            self._uses_whole_rows,
            build.edition,
        )

    def _parse(
        self, text: str, place: Place, features: Collection[str] | None = None
    ) -> Expression:
        with _at(*place):
            visible = self._texts if features is None else features
            return Parser(self._build, self._feature, visible).parse(text)

    def _feature(self, name: str) -> Expression:
        # A filter that names a feature gets its own fit, on the rows that reach that filter.
        key = name, self._build.filters_passed
        if key not in self._features:
            earlier = _Earlier(self._order, self._order[name])
            self._features[key] = self._parse(self._texts[name], ("features", name), earlier)
        return self._features[key]

    def _output(self, feature: Expression) -> Expression:
        """The feature in the dtype that it is written and served in."""
        self._build.text, origin = feature.node.text, feature
        while origin.node.op in ("reshape", "index"):
            origin = self._build[origin.node.inputs[0]]
        if feature.type.dtype == "float64" and origin.node.op not in ("input", "cast"):
            return self._build.op("cast", feature, dtype="float32")
        if feature.type.dtype in ("bool", "timestamp"):
            return self._build.op("cast", feature, dtype="int64")
        return feature

    def _artifact(self, text: str, place: Place) -> int:
        node = self._parse(text, place).node
        for position in node.inputs:
            if self._build.graph[position].sees:
                return position
        raise SpecError("an artifact must be a statistic, such as vocabulary(x) or mean(x)", place)

    def _condition(self, text: str, place: Place) -> Expression:
        condition = self._parse(text, place)
        if condition.type != ColumnType("bool"):
            advice = "wrap it in any() or all()" if condition.type.dtype == "bool" else "compare it"
            raise SpecError(
                f"one true or false a row is needed, not {condition.type}; {advice}", place
            )
        return condition

    def _plain(self, expression: Expression, place: Place) -> Expression:
        if self._build.graph.analyzers([expression.position]):
            raise SpecError(
                "this cannot use a statistic, since statistics are fitted after it", place
            )
        return expression

    def _keys(self, texts: list[str], place: Place) -> dict[str, Expression]:
        """The named keys, or else the row's content, in order of name."""
        if texts:
            return {text: self._plain(self._parse(text, place), place) for text in sorted(texts)}
        self._uses_whole_rows = True
        names = sorted(name for name in self._build.schema if name not in self._derived)
        return {name: self._build.input(name) for name in names}

    def _filters(self) -> tuple[list[Rule], list[Rule]]:
        build = self._build
        plain: list[Rule] = []
        fitted: list[Rule] = []
        if columns := self._spec.deduplicate:
            keys = self._keys([] if columns is True else columns, ("deduplicate",)).values()
            build.text, build.filters_passed = "duplicate", 0
            inputs = build.input(ROW_ID), *keys
            table = build.analyzer("duplicates", *inputs, fit="all")
            fitted.append(Rule("duplicate", build.op("is_first", table, *inputs).position))
        for place, text in enumerate(self._spec.filter):
            build.filters_passed = len(fitted)
            node = self._condition(text, ("filter", place)).position
            (fitted if build.graph.analyzers([node]) else plain).append(Rule(text, node))
        return plain, fitted

    def _splitter(self, spec: SplitSpec) -> Splitter:
        hashes = spec.folds or sum(share > 0 for share in spec.fractions.values()) > 1
        keys = self._keys(spec.by, ("split", "by")) if hashes or spec.by else {}
        claims = []
        for name, text in spec.where.items():
            place = ("split", "where", name)
            claims.append(Rule(name, self._plain(self._condition(text, place), place).position))
        for name, members in spec.groups.items():
            with _at("split", "groups", name):
                self._build.text = spec.by[0]
                if keys[spec.by[0]].type.shape:
                    raise SpecError("groups need a key with one value a row")
                claims.append(Rule(name, is_in(self._build, keys[spec.by[0]], members).position))
        return Splitter(spec, {name: key.position for name, key in keys.items()}, claims)

    def _downsample(self, spec: DownsampleSpec) -> tuple[list[Rule], dict[str, int]]:
        build, place = self._build, ("downsample", "by")
        if spec.weight in self._texts:
            raise SpecError(f"there is a feature {spec.weight!r} already", ("downsample", "weight"))
        label = self._plain(self._parse(spec.by, place), place)
        keys = self._keys(spec.key, ("downsample", "key")).values()
        build.text, one = "downsample", build.constant(1.0)
        with _at("downsample", "keep"):
            if label.type.shape:
                raise SpecError(f"a class is one value a row, but this is {label.type}")
            share = map_values(
                build, label, to_json(list(spec.keep)), list(spec.keep.values()), 1.0
            )
        share = build.op("where", build.input(IS_TRAIN), build.op("fill_missing", share, one), one)
        draw = build.op("uniform", *keys, seed=_DOWNSAMPLE_SEED)
        rule = Rule("downsample", build.op("compare", draw, share, symbol="<").position)
        weight = self._output(build.op("arithmetic", one, share, symbol="/"))
        return [rule], {spec.weight: weight.position}

    def _check_keys_are_seen(self, splitter: Splitter) -> None:
        spec, graph = splitter.spec, self._build.graph
        apart = len(spec.names) > 1 and not spec.where
        for node in graph.nodes if spec.by and apart else ():
            per = node.analyzer.per(node.inputs) if node.sees and node.sees.splits == TRAIN else ()
            if set(splitter.keys.values()) <= set(per):
                raise SpecError(
                    f"{node.text} is fitted per the key that the split keeps apart, so every key "
                    'outside train would be unseen; add fit="all" to fit each on its own rows',
                    ("split", "by"),
                )


class _Earlier(Collection[str]):
    """The features before one, without copying their names for each of thousands."""

    def __init__(self, order: dict[str, int], count: int) -> None:
        self._order, self._count = order, count

    def __contains__(self, name: object) -> bool:
        return self._order.get(str(name), self._count) < self._count

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._order)[: self._count])

    def __len__(self) -> int:
        return self._count
