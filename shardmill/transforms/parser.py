"""From a spec's expressions to nodes of the graph, and the names that they can use."""

import ast
import inspect
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, reduce
from itertools import pairwise
from typing import Any, NamedTuple, get_args

from pydantic import TypeAdapter, ValidationError

from shardmill.core.columns import Column
from shardmill.core.errors import SpecError, did_you_mean
from shardmill.spec.variables import SpecKeys
from shardmill.transforms.expressions import registry
from shardmill.transforms.expressions.builder import Builder, Expression, Keys
from shardmill.transforms.operations.arithmetic import binary
from shardmill.transforms.operations.logic import comparison
from shardmill.transforms.operations.lookup import is_in
from shardmill.transforms.own.call import OWN, Call
from shardmill.transforms.patterns import Patterns, is_cols
from shardmill.transforms.program import Program
from shardmill.transforms.reuse import Reuse
from shardmill.transforms.syntax import index_part, is_literal, literal, name_in, read_tree

_ARITHMETIC = {
    ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/",
    ast.FloorDiv: "//", ast.Mod: "%", ast.Pow: "**",
}  # fmt: skip
_COMPARISONS = {
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
}
_ADVICE = {
    ast.BinOp: "; write `and` and `or` for & and |",
    ast.Compare: "; write is_missing(x), or ==",
    ast.Call: "; call a function by its bare name, as in length(x)",
}


class Parser:
    """Turns syntax trees into nodes. A tree may name the `features`, which `feature` builds."""

    def __init__(
        self,
        build: Builder,
        patterns: Patterns,
        reuse: Reuse,
        feature: Callable[[str], Expression],
        features: Iterable[str],
    ) -> None:
        self._build, self._patterns, self._reuse = build, patterns, reuse
        self._feature, self._features = feature, features
        self._built: dict[tuple[ast.expr, int | None], Expression] = {}

    def visit_for(self, column: str | None, tree: ast.expr) -> Expression:
        """Visit the tree that `cols` made for a column. An error then names that column."""
        try:
            return self.visit(tree)
        except SpecError as error:
            if column is None or error.at:
                raise
            raise SpecError(f"for the column {column!r}: {error}") from None

    def visit(self, tree: ast.expr) -> Expression:
        # The trees that `cols` makes of one expression share the parts that they have in common.
        key = tree, self._build.filters_passed
        if key not in self._built:
            text = ast.unparse(tree)
            outer, self._build.text = self._build.text, text[:200]
            try:
                self._built[key] = self._reuse.find(tree, text) or self._build_node(tree)
            finally:
                self._build.text = outer
            self._reuse.note(tree, text, self._built[key])
        return self._built[key]

    def _build_node(self, tree: ast.expr) -> Expression:
        build, visit = self._build, self.visit
        match tree:
            case _ if (name := name_in(tree)) is not None:
                return self._name(name)
            case _ if is_cols(tree):
                raise SpecError(
                    f"{build.text} stands for several columns, and here one value is needed; "
                    "stack() makes one tensor of them"
                )
            case ast.Constant() | ast.List() | ast.UnaryOp(ast.USub(), ast.Constant()):
                return build.constant(literal(tree))
            case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand):
                factor = build.constant(-1 if isinstance(sign, ast.USub) else 1)
                return build.op("arithmetic", visit(operand), factor, symbol="*")
            case ast.UnaryOp(ast.Not(), operand):
                return build.op("not", visit(operand))
            case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
                return binary(build, visit(left), visit(right), _ARITHMETIC[type(op)])
            case ast.BoolOp(op, operands):
                word = "and" if isinstance(op, ast.And) else "or"
                return reduce(lambda a, b: build.op(word, a, b), map(visit, operands))
            case ast.Compare(left, [ast.In() | ast.NotIn() as op], [members]):
                found = is_in(build, visit(left), literal(members))
                return found if isinstance(op, ast.In) else build.op("not", found)
            case ast.Compare(left, ops, others) if all(type(op) in _COMPARISONS for op in ops):
                pairs = zip(ops, pairwise(map(visit, [left, *others])), strict=True)
                tests = [comparison(build, a, b, _COMPARISONS[type(op)]) for op, (a, b) in pairs]
                return reduce(lambda a, b: build.op("and", a, b), tests)
            case ast.IfExp(condition, if_true, if_false):
                return self._built_in("where", [condition, if_true, if_false], {})
            case ast.Subscript(value, index) if _is_condition(index):
                return build.op("items_where", visit(value), visit(index))
            case ast.Subscript(value, index):
                parts = index.elts if isinstance(index, ast.Tuple) else [index]
                return build.op("index", visit(value), parts=[index_part(part) for part in parts])
            case ast.Call(ast.Name(name), arguments, keywords):
                return self._call(name, arguments, keywords)
        raise SpecError(
            f"{build.text} is not allowed in an expression{_ADVICE.get(type(tree), '')}"
        )

    def _name(self, name: str) -> Expression:
        if name in self._build.schema:
            return self._build.input(name)
        if name in self._features:
            return self._feature(name)
        known = [*self._build.schema, *self._features]
        for candidate in known:  # Python normalises identifiers: µ becomes μ.
            if unicodedata.normalize("NFKC", candidate) == name:
                return self._name(candidate)
        raise SpecError(f"no column {name!r}; {did_you_mean(name, known)}")

    def _call(
        self, name: str, arguments: list[ast.expr], keywords: list[ast.keyword]
    ) -> Expression:
        given = {keyword.arg or "**": keyword.value for keyword in keywords}
        own = self._build.graph.functions
        if name in own:
            return self._own(name, arguments, given)
        if name in registry.FUNCTIONS:
            return self._built_in(name, arguments, given)
        if any(call.name == name for call in self._build.earlier_calls):
            raise SpecError(f"{name} is an own function, so name its file under `functions`")
        advice = did_you_mean(name, [*own, *registry.FUNCTIONS])
        mark = " (an own function needs @shardmill.function above it)" if own else ""
        raise SpecError(f"no function {name!r}; {advice}{mark}")

    def _own(self, name: str, arguments: list[ast.expr], given: dict[str, ast.expr]) -> Expression:
        build, function = self._build, self._build.graph.functions[name]
        trees = [part for tree in arguments for part in self._patterns.expand(tree).values()]
        _bind(name, build.signature(name), trees, given)
        by_slot = {str(position): tree for position, tree in enumerate(trees)} | given
        constants = {slot: ast.unparse(tree) for slot, tree in by_slot.items() if is_literal(tree)}
        inputs = {slot: self.visit(tree) for slot, tree in by_slot.items() if slot not in constants}
        if not inputs:
            raise SpecError(f"{name} needs a column among its arguments")
        for call in build.earlier_calls:
            if call.name == name:
                call.find(build.graph.functions)  # Refuses code that has changed since the fit.
        returns, files = str(function.returns), function.files.digests
        call = Call(name, function.digest, returns, list(inputs), constants, files)
        return build.op(OWN, *inputs.values(), **vars(call))

    def _built_in(
        self, name: str, arguments: list[ast.expr], given: dict[str, ast.expr]
    ) -> Expression:
        function, signature = registry.FUNCTIONS[name], registry.signature_of(name)
        for unknown in given.keys() - signature.parameters.keys():
            advice = did_you_mean(unknown, signature.parameters)
            raise SpecError(f"{name} has no option {unknown!r}; {advice}")
        bound = _bind(name, signature, arguments, given)
        for key, tree in bound.arguments.items():
            bound.arguments[key] = self._argument(tree, signature.parameters[key])
        self._build.keywords = given.keys()
        if registry.OPERATIONS.get(name) is not function:
            return function(self._build, *bound.args, **bound.kwargs)
        bound.apply_defaults()
        inputs = [value for value in bound.arguments.values() if isinstance(value, Expression)]
        options = {k: v for k, v in bound.arguments.items() if not isinstance(v, Expression)}
        return self._build.op(name, *inputs, **options)

    def _argument(self, tree: Any, parameter: inspect.Parameter) -> Any:
        if parameter.kind is parameter.VAR_POSITIONAL:
            return self._spliced(tree)
        if parameter.annotation == Keys:
            keys = tree.elts if isinstance(tree, ast.List | ast.Tuple) else [tree]
            return self._spliced([_as_name(key) for key in keys])
        if {Column, Expression} & {parameter.annotation, *get_args(parameter.annotation)}:
            return self.visit(tree)
        try:
            return _adapter(parameter.annotation).validate_python(literal(tree))
        except ValidationError as error:
            wanted = " or ".join(dict.fromkeys(problem["msg"] for problem in error.errors()))
            raise SpecError(f"{parameter.name}={ast.unparse(tree)[:80]}: {wanted}") from None

    def _spliced(self, trees: Iterable[ast.expr]) -> Keys:
        each = (pair for tree in trees for pair in self._patterns.expand(tree).items())
        return tuple(self.visit_for(*pair) for pair in each)


def _bind(
    name: str, signature: Any, arguments: list[ast.expr], given: dict[str, ast.expr]
) -> inspect.BoundArguments:
    try:
        return signature.bind(*arguments, **given)
    except TypeError as error:
        raise SpecError(f"{name}: {error}") from None


def _is_condition(index: ast.expr) -> bool:
    return not (isinstance(index, ast.Slice | ast.Tuple) or is_literal(index))


def _as_name(key: ast.expr) -> ast.expr:
    """A key, with text read as a name: per="carrier" can only mean the column."""
    is_text = isinstance(key, ast.Constant) and isinstance(key.value, str)
    return ast.Name(literal(key)) if is_text else key


@cache
def _adapter(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(annotation)


@contextmanager
def at(*place: str | int) -> Iterator[None]:
    """Give a place in the spec to each error of the block that has none yet."""
    try:
        yield
    except SpecError as error:
        raise SpecError(str(error), error.at or place) from None
    except MemoryError:
        raise SpecError("one row of it would not fit in memory", place) from None
    except RecursionError:
        raise SpecError("it refers to too long a chain of features", place) from None


class _Definition(NamedTuple):
    key: str  # The name in the spec, which may hold a `*`.
    column: str | None  # What the `*` stands for.
    tree: ast.expr


class Scope:
    """Builds the spec's expressions. A feature sees those before it, and anything else sees all."""

    def __init__(
        self,
        build: Builder,
        patterns: Patterns,
        features: Mapping[str, str],
        earlier: Program | None,
        earlier_features: Mapping[str, str],
    ) -> None:
        self._build, self._patterns = build, patterns
        self.features = self._define(features, "features")
        order = {name: number for number, name in enumerate(self.features)}
        kept = {
            name: tree
            for name, (key, _, tree) in self.features.items()
            if features[key] == earlier_features.get(key)
        }
        self.reuse = Reuse(build, patterns, earlier, kept)
        self._parser = Parser(build, patterns, self.reuse, self.feature, self.features)
        self._parsers: dict[str, Parser] = {}
        for name, (key, *_) in self.features.items():
            if key not in self._parsers:
                visible = _Earlier(order, order[name])
                self._parsers[key] = Parser(build, patterns, self.reuse, self.feature, visible)

    def feature(self, name: str) -> Expression:
        """A feature's expression. In a filter, it is fitted on the rows that reach that filter."""
        key, column, tree = self.features[name]
        in_check, self._build.in_check = self._build.in_check, False  # A feature keeps its fit.
        with at("features", key):
            feature = self._parsers[key].visit_for(column, tree)
        self._build.in_check = in_check
        return feature

    def single(self, text: str, place: SpecKeys) -> Expression:
        """The expression of a text in which `cols` may not stand for several."""
        with at(*place):
            return self._parser.visit(read_tree(text, self._build.schema))

    def each(self, text: str, place: SpecKeys) -> list[tuple[str, Expression]]:
        """The expression, or those that `cols` makes of it, each with its text."""
        with at(*place):
            trees = self._patterns.expand(read_tree(text, self._build.schema))
            return [
                (text if column is None else name_in(tree) or ast.unparse(tree), expression)
                for column, tree in trees.items()
                for expression in [self._parser.visit_for(column, tree)]
            ]

    def named(
        self, texts: Mapping[str, str], section: str
    ) -> Iterator[tuple[str, Expression, SpecKeys]]:
        """The expressions of a section that names them as `features` does."""
        for name, (key, column, tree) in self._define(texts, section).items():
            with at(section, key):
                expression = self._parser.visit_for(column, tree)
            yield name, expression, (section, key)

    def labels(self, labels: list[str]) -> Iterator[str]:
        """The features that `labels` names. An entry with a `*` or `cols` stands for several."""
        for number, label in enumerate(labels):
            if label in self.features:
                yield label
            elif label in self._parsers:
                yield from (name for name, (key, *_) in self.features.items() if key == label)
            elif label.startswith("cols("):
                yield from (name for name, _ in self.each(label, ("labels", number)))
            else:
                yield label

    def _define(self, texts: Mapping[str, str], section: str) -> dict[str, _Definition]:
        definitions: dict[str, _Definition] = {}
        for key, text in texts.items():
            with at(section, key):
                for column, tree in self._expand(key, read_tree(text, self._build.schema)).items():
                    name = key if column is None else key.replace("*", column)
                    if name in definitions:
                        other = definitions[name].key
                        raise SpecError(f"{other!r} makes {name!r} too; rename one of them")
                    definitions[name] = _Definition(key, column, tree)
        return definitions

    def _expand(self, key: str, tree: ast.expr) -> dict[str | None, ast.expr]:
        trees = self._patterns.expand(tree)
        if None not in trees and "*" not in key:
            raise SpecError(
                f'cols gives a result for each column; write "*_{key}", where * is the column\'s '
                "name, or make one tensor of them with stack()"
            )
        if None in trees and "*" in key and any(map(is_cols, ast.walk(tree))):
            raise SpecError("all the columns of cols go into one result here, so take the * out")
        return trees


class _Earlier(Collection[str]):
    """The names of the first `count` features, as a view: a spec may have thousands."""

    def __init__(self, order: dict[str, int], count: int) -> None:
        self._order, self._count = order, count

    def __contains__(self, name: object) -> bool:
        return self._order.get(str(name), self._count) < self._count

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._order)[: self._count])

    def __len__(self) -> int:
        return self._count
