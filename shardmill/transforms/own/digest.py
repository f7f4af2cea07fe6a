"""A digest of the code that a function depends on, within its file.

A dataset refuses a function whose digest has changed. So it leaves out what cannot change the
results: a file may gain other functions, their imports and twins, for as long as the dataset lives.
"""

import ast
import hashlib
import tokenize

_DEFINITIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


def digest_of(name: str, file: str) -> str:
    """Empty if the file cannot be read, as in a notebook."""
    try:
        with tokenize.open(file) as stream:
            source = stream.read()
        statements = ast.parse(source).body
    except (OSError, SyntaxError):
        return ""
    for statement in statements:
        if isinstance(statement, _DEFINITIONS):
            kept = (one for one in statement.decorator_list if not _is_our_decorator(one))
            statement.decorator_list = list(kept)
    names, used = {name}, set[ast.stmt]()
    while found := {one for one in statements if _matters(one, names)} - used:
        used |= found
        parts = (part for statement in found for part in ast.walk(statement))
        names |= {part.id for part in parts if isinstance(part, ast.Name)}
    texts = [_text(source, statement) for statement in statements if statement in used]
    return hashlib.sha256("\n".join(texts).encode()).hexdigest()


def _is_our_decorator(tree: ast.expr) -> bool:
    return isinstance(tree, ast.Call) and any(one.arg == "returns" for one in tree.keywords)


def _matters(statement: ast.stmt, names: set[str]) -> bool:
    """A definition or an import matters if its name is used. Anything else may have any effect."""
    if isinstance(statement, _DEFINITIONS):
        return statement.name in names or bool(statement.decorator_list)
    if isinstance(statement, ast.Import | ast.ImportFrom):
        bound = {(alias.asname or alias.name).partition(".")[0] for alias in statement.names}
        return bool(bound & {*names, "*"})
    return not (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant))


def _text(source: str, statement: ast.stmt) -> str:
    """As written, since the syntax tree differs between versions of Python."""
    parts = [*getattr(statement, "decorator_list", ()), statement]
    return "\n".join(ast.get_source_segment(source, part) or "" for part in parts)
