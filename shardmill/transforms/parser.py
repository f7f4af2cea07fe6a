"""Expression strings to graph nodes. Python's parser reads them, and nothing is ever executed."""

import ast
import inspect
import unicodedata
from collections.abc import Callable, Iterable
from functools import cache, reduce
from itertools import pairwise
from typing import Any, get_args

from pydantic import TypeAdapter, ValidationError

from shardmill.core.columns import Column
from shardmill.core.errors import SpecError, did_you_mean
from shardmill.transforms.expressions import registry
from shardmill.transforms.expressions.builder import Builder, Expression, Keys
from shardmill.transforms.expressions.literals import like
from shardmill.transforms.operations.arithmetic import binary
from shardmill.transforms.operations.lookup import is_in

MAX_DEPTH = 100
MAX_LENGTH = 1_000_000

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
    ast.Attribute: '; write col("a.b") for a name with a dot',
}


class Parser:
    """`feature` gives the expression of an earlier feature, whose names `features` lists."""

    def __init__(
        self, build: Builder, feature: Callable[[str], Expression], features: Iterable[str]
    ) -> None:
        self._build, self._feature, self._features = build, feature, features

    def parse(self, text: str) -> Expression:
        if text in self._build.schema:
            return self._build.input(text)
        if len(text) > MAX_LENGTH:
            raise SpecError(f"the expression has {len(text)} characters; the limit is {MAX_LENGTH}")
        try:
            tree = ast.parse(f"({text}\n)", mode="eval").body
            if (tree.lineno, tree.col_offset) == (1, 0) and not isinstance(tree, ast.Tuple):
                raise SyntaxError("its brackets do not match")  # It closed the one added here.
        except (RecursionError, MemoryError):
            raise SpecError(f"the expression is nested more than {MAX_DEPTH} deep") from None
        except (SyntaxError, ValueError) as error:
            raise SpecError(
                f"cannot read {text[:200]!r}: {getattr(error, 'msg', error)}. Compare with ==, "
                'quote text and dates, and write an unusual column name as col("a name")'
            ) from None
        level: list[ast.AST] = [tree]
        for _ in range(MAX_DEPTH + 1):
            level = [child for parent in level for child in ast.iter_child_nodes(parent)]
        if level:
            raise SpecError(f"the expression is nested more than {MAX_DEPTH} deep")
        return self._visit(tree)

    def _visit(self, tree: ast.expr) -> Expression:
        outer, self._build.text = self._build.text, ast.unparse(tree)[:200]
        try:
            return self._build_node(tree)
        finally:
            self._build.text = outer

    def _build_node(self, tree: ast.expr) -> Expression:
        build, visit = self._build, self._visit
        match tree:
            case ast.Name(name) | ast.Call(ast.Name("col"), [ast.Constant(str(name))], []):
                return self._name(name)
            case ast.Constant() | ast.List() | ast.UnaryOp(ast.USub(), ast.Constant()):
                return build.constant(_literal(tree))
            case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand):
                factor = build.constant(-1 if isinstance(sign, ast.USub) else 1)
                return build.op("arithmetic", visit(operand), factor, symbol="*")
            case ast.UnaryOp(ast.Not(), operand):
                return build.op("not", visit(operand))
            case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
                return binary(build, visit(left), visit(right), _ARITHMETIC[type(op)])
            case ast.BoolOp(op, operands):
                name = "and" if isinstance(op, ast.And) else "or"
                return reduce(lambda a, b: build.op(name, a, b), map(visit, operands))
            case ast.Compare(left, [ast.In() | ast.NotIn() as op], [members]):
                found = is_in(build, visit(left), _literal(members))
                return found if isinstance(op, ast.In) else build.op("not", found)
            case ast.Compare(left, ops, others) if all(type(op) in _COMPARISONS for op in ops):
                pairs = zip(ops, pairwise(map(visit, [left, *others])), strict=True)
                tests = [
                    build.op("compare", like(build, a, b), like(build, b, a), symbol=symbol)
                    for op, (a, b) in pairs
                    for symbol in [_COMPARISONS[type(op)]]
                ]
                return reduce(lambda a, b: build.op("and", a, b), tests)
            case ast.IfExp(condition, if_true, if_false):
                return build.op("where", visit(condition), visit(if_true), visit(if_false))
            case ast.Subscript(value, index):
                parts = index.elts if isinstance(index, ast.Tuple) else [index]
                return build.op("index", visit(value), parts=[_index_part(part) for part in parts])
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
        if name not in registry.FUNCTIONS:
            raise SpecError(f"no function {name!r}; {did_you_mean(name, registry.FUNCTIONS)}")
        function = registry.FUNCTIONS[name]
        signature = _signature(function)
        given = {keyword.arg or "**": keyword.value for keyword in keywords}
        for unknown in given.keys() - signature.parameters.keys():
            advice = did_you_mean(unknown, signature.parameters)
            raise SpecError(f"{name} has no option {unknown!r}; {advice}")
        try:
            bound = signature.bind(*arguments, **given)
        except TypeError as error:
            raise SpecError(f"{name}: {error}") from None
        for key, tree in bound.arguments.items():
            bound.arguments[key] = self._argument(tree, signature.parameters[key])
        if registry.OPERATIONS.get(name) is not function:
            return function(self._build, *bound.args, **bound.kwargs)
        bound.apply_defaults()
        inputs = [value for value in bound.arguments.values() if isinstance(value, Expression)]
        options = {k: v for k, v in bound.arguments.items() if not isinstance(v, Expression)}
        return self._build.op(name, *inputs, **options)

    def _argument(self, tree: Any, parameter: inspect.Parameter) -> Any:
        if parameter.kind is parameter.VAR_POSITIONAL:
            return tuple(map(self._visit, tree))
        if parameter.annotation == Keys:
            keys = tree.elts if isinstance(tree, ast.List | ast.Tuple) else [tree]
            return tuple(self._key(key) for key in keys)
        if {Column, Expression} & {parameter.annotation, *get_args(parameter.annotation)}:
            return self._visit(tree)
        try:
            return _adapter(parameter.annotation).validate_python(_literal(tree))
        except ValidationError as error:
            wanted = " or ".join(dict.fromkeys(problem["msg"] for problem in error.errors()))
            raise SpecError(f"{parameter.name}={ast.unparse(tree)[:80]}: {wanted}") from None

    def _key(self, tree: ast.expr) -> Expression:
        # A constant is never a useful key, so per="carrier" can only mean the column.
        if isinstance(tree, ast.Constant) and isinstance(tree.value, str):
            return self._name(tree.value)
        return self._visit(tree)


def _literal(tree: ast.expr) -> Any:
    try:
        return ast.literal_eval(tree)
    except (ValueError, TypeError):
        text = ast.unparse(tree)[:80]
        raise SpecError(f'{text} must be a constant here, such as 3, "text" or [1, 2]') from None


def _index_part(tree: ast.expr) -> Any:
    if isinstance(tree, ast.Slice):
        return [bound and _literal(bound) for bound in (tree.lower, tree.upper, tree.step)]
    if not isinstance(position := _literal(tree), int):
        raise SpecError(f"{position!r} is not a position or a slice")
    return position


@cache
def _signature(function: Callable[..., Any]) -> inspect.Signature:
    signature = inspect.signature(function)
    return signature.replace(parameters=list(signature.parameters.values())[1:])


@cache
def _adapter(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(annotation)
