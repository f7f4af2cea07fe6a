"""Choose between text and timestamps for a column of times that are spelled, like 31 Jan 2024.

It stays text in a job that only takes it as text. Its tokens, hashes and split keys are then those
of what the files hold, and a served model takes the same strings.
"""

from collections.abc import Callable
from contextlib import suppress

from shardmill.core.errors import SpecError
from shardmill.io.sources.source import Source
from shardmill.spec.whole import Spec
from shardmill.transforms.program import Program

_PASS_IT_ON = {"fill_missing", "where", "pooled"}
_TAKE_TEXT = {
    *("vocabulary", "token_id", "hash_bucket", "join", "is_missing", "uniform"),
    *("lower", "strip", "tokens", "matches", "substitute", "extract"),
}


def compile_with_times(
    source: Source, spec: Spec, compile_for: Callable[[Source], Program], times: set[str]
) -> tuple[Source, Program]:
    """The source with the types that the job needs, and the job's program.

    The columns in `times` are needed as times, whatever the program does with them.
    """
    spelled = source.format.spelled_times - times
    as_text = source.with_text(spelled)
    try:
        program = compile_for(as_text)
    except SpecError:
        if not spelled:
            raise
        return source, compile_for(source)
    texts = {name for name in spelled if spec.preprocessing_fn or _is_text_to(program, name)}
    if texts != spelled:
        with suppress(SpecError):  # As for `day != "unknown"`.
            mixed = source.with_text(texts)
            return mixed, compile_for(mixed)
    return as_text, program


def _is_text_to(program: Program, name: str) -> bool:
    """Whether the column is neither a feature, nor given to a function that tells times apart."""
    holders: set[int] = set()
    for position, node in enumerate(program.graph.nodes):
        takes_it = not holders.isdisjoint(node.inputs)
        if node.options["name"] == name if node.op == "input" else takes_it:
            if node.op == "input" or node.op in _PASS_IT_ON:
                holders.add(position)
            elif node.op not in _TAKE_TEXT:
                return False
    return holders.isdisjoint(program.features.values())
