"""The evidence that a first row of words above more words is a header, and not data."""

import re
from string import ascii_lowercase

from shardmill.core.errors import DataError
from shardmill.spec.source import SourceSpec

# Words that name a column, and are seldom a value in one.
_USUAL = frozenset(
    """
    abstract address answer author body brand caption category city class code color column comment
    company completion content context country date description destination email feature file
    filename gender genre headline hypothesis id image input instruction intent item key kind label
    language location message name note output path premise product prompt query question region
    response review sentence sentiment sex source split state status subject summary tag target
    text title token topic translation tweet type url user username value word
    """.split()  # noqa: SIM905
)


def is_known_header(names: list[str], spec: SourceSpec) -> bool:
    """Whether the job mentions one of these names, or half of them are usual ones."""
    is_lettered = len(names) > 1 and ",".join(names).lower() in ",".join(ascii_lowercase)  # x,y,z
    if is_lettered or any(map(spec.mentions, names)):
        return True
    return 2 * sum(map(_is_usual, names)) >= len(names)


def unclear_header(path: str, line: int) -> DataError:
    return DataError(
        f"{path}: line {line} may be the header or a row of data, since it holds words, as the "
        f"rows below do; if it is the header, set source.csv.header_line to {line}; if the file "
        "has none, list the columns under source.csv.names, or set source.csv.header_line to 0"
    )


def _is_usual(name: str) -> bool:
    word = re.split(r"_|(?<=[a-z])(?=[A-Z])", name)[-1].rstrip("0123456789").lower()
    return name.isidentifier() and (word in _USUAL or word.removesuffix("s") in _USUAL)
