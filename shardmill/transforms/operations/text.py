"""Operations on text.

An integer is joined or hashed as its decimal digits. Patterns are RE2's, which both Arrow and
TensorFlow run in linear time.
"""

import re
from dataclasses import replace
from typing import Annotated

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field

from shardmill.core.columns import Column, Texts
from shardmill.core.errors import SpecError
from shardmill.transforms.expressions.alignment import (
    align,
    all_of,
    as_list,
    as_text,
    item_places,
    list_lengths,
    only_where,
    require_text,
    scalar,
)
from shardmill.transforms.expressions.backend import Backend
from shardmill.transforms.expressions.builder import Builder, Expression, to_json
from shardmill.transforms.expressions.provenance import with_few_copies
from shardmill.transforms.expressions.registry import function, operation, recipe
from shardmill.transforms.expressions.sizes import check_replaced_size

HashBucketCount = Annotated[int, Field(ge=1, lt=2**63)]
MAX_NGRAM = 16

MAX_PATTERN = 10_000


@function
def hash_bucket(xp: Backend, x: Column, num_buckets: HashBucketCount) -> Column:
    return replace(x, dtype="int64", values=xp.hash_bucket(as_text(xp, x).values, num_buckets))


@recipe
def cross(
    build: Builder, *columns: Expression, num_buckets: HashBucketCount | None = None
) -> Expression:
    if len(columns) < 2:
        raise SpecError("cross needs two or more columns")
    joined = with_few_copies(build, build.op("join", *columns, separator="_X_"))
    return build.op("hash_bucket", joined, num_buckets=num_buckets) if num_buckets else joined


@operation
def join(xp: Backend, *columns: Column, separator: str) -> Column:
    aligned = align(xp, *(as_text(xp, column) for column in columns))
    texts = [aligned.expand(values) for values in aligned.values]
    return aligned.column("bytes", xp.join(texts, separator.encode()))


@function
def lower(xp: Backend, x: Column) -> Column:
    return replace(x, values=xp.lower(require_text(x).values))


@function
def strip(xp: Backend, x: Column) -> Column:
    return replace(x, values=xp.strip(require_text(x).values))


@recipe
def tokens(build: Builder, x: Expression, sep: str | bytes | None = None) -> Expression:
    if sep is not None and not sep:
        raise SpecError("sep cannot be empty; leave it out to cut at white space")
    return build.op("tokens", x, **({"sep": to_json(sep)} if sep else {}))


@operation
def tokens_(xp: Backend, x: Column, *, sep: str | None = None) -> Column:
    if require_text(x).type.shape:
        raise SpecError(f"tokens needs one string a row, but this is {x.type}")
    if sep:
        words, offsets = xp.tokens_between(x.values, sep.encode(errors="surrogateescape"))
    else:
        words, offsets = xp.tokens(x.values)
    return only_where(xp, x.valid, Column("bytes", words, None, offsets))


@recipe
def ngrams(
    build: Builder, x: Expression, n: Annotated[int, Field(ge=1, le=MAX_NGRAM)]
) -> Expression:
    return with_few_copies(build, build.op("ngrams", x, n=n))


@operation
def ngrams_(xp: Backend, x: Column, *, n: int) -> Column:
    """Each run of `n` neighbours in a list, joined by spaces."""
    if len(x.type.shape) != 1:
        advice = "" if x.type.shape else "; use ngrams(tokens(x), n)"
        raise SpecError(f"ngrams needs a list of tokens, but this is {x.type}{advice}")
    x = as_text(xp, as_list(xp, x))
    offsets = xp.offsets(xp.math("maximum", list_lengths(x) - (n - 1), scalar(xp, 0)))
    rows, places = item_places(xp, offsets)
    firsts = xp.take(x.offsets, rows) + places
    joined = xp.join([xp.take(x.values, firsts + place) for place in range(n)], b" ")
    return replace(x, values=joined, offsets=offsets)


@recipe
def matches(build: Builder, x: Expression, pattern: str) -> Expression:
    return build.op("matches", x, pattern=_checked(pattern))


@operation
def matches_(xp: Backend, x: Column, *, pattern: str) -> Column:
    return replace(x, dtype="bool", values=xp.matches(require_text(x).values, pattern))


@recipe
def replace_(build: Builder, x: Expression, pattern: str, text: str) -> Expression:
    if any(chr(group) in text for group in range(1, 8)):
        raise SpecError(r'"\1" is a control character; for a group write a raw string, r"\1"')
    if problem := _problem(_checked(pattern), text):
        advice = r"in a raw string, \1 is the first group and \\ a backslash"
        raise SpecError(f"{text[:80]!r} cannot replace that pattern: {problem}; {advice}")
    return build.op("substitute", x, pattern=pattern, text=text)


@operation
def substitute(xp: Backend, x: Column, *, pattern: str, text: str) -> Column:
    check_replaced_size(xp, require_text(x), pattern, text)
    return replace(x, values=xp.replace(x.values, pattern, text))


@recipe
def extract(build: Builder, x: Expression, pattern: str) -> Expression:
    if _problem(_checked(pattern), r"\1"):
        raise SpecError(f"extract gives the first group, but {pattern[:80]!r} has no (...)")
    return build.op("extract", x, pattern=pattern)


@operation
def extract_(xp: Backend, x: Column, *, pattern: str) -> Column:
    """The first match's first group. With no match it is missing, or "" inside a list or tensor."""
    found = xp.matches(require_text(x).values, pattern)
    groups = xp.replace(x.values, _whole_string(pattern), r"\1")
    blank = xp.constant(Texts.from_list([b""]).reshape(()))
    valid = x.valid if x.type.shape else all_of(x.valid, found)
    return replace(x, values=xp.where(found, groups, blank), valid=valid)


def _whole_string(pattern: str) -> str:
    r"""A pattern for the first match and all that is around it. `\C` is any byte."""
    return rf"\A\C*?(?:{pattern})\C*\z"


def _checked(pattern: str) -> str:
    if len(pattern) > MAX_PATTERN:
        raise SpecError(f"the pattern has {len(pattern)} characters; the limit is {MAX_PATTERN}")
    if "\b" in pattern:
        raise SpecError(r'"\b" is a backspace; for a word boundary write a raw string, r"\b"')
    if repeat := re.search(r"(?<!\\)\{,(\d+)\}", pattern):
        raise SpecError(
            f"RE2 takes {repeat[0]} for text; write {{0,{repeat[1]}}} to repeat, "
            f"or else \\{repeat[0]}"
        )
    if problem := _problem(pattern) or _problem(_whole_string(pattern)):
        raise SpecError(
            f"cannot read the pattern {pattern[:80]!r}: {problem}. "
            "Patterns are RE2, which has no look-around and no back-references"
        )
    return pattern


def _problem(pattern: str, rewrite: str = "") -> str | None:
    """RE2's objection to a pattern, or to the text that is to replace it, if there is one."""
    strings = Texts.from_list([b""]).pool.view(pa.large_string())
    try:
        pc.match_substring_regex(strings, pattern)
        pc.replace_substring_regex(strings, pattern, rewrite)
    except (pa.ArrowInvalid, UnicodeError) as error:
        return str(error)[:200].partition(": ")[2].rstrip(".")
    return None
