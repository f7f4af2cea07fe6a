"""The names that a spec's expressions and keys may use for columns, found without compiling."""

import keyword
import re
from collections.abc import Iterator
from typing import Any

from shardmill.spec.variables import STRING

_COL = re.compile(r"""\bcol\(\s*(["'])(.*?)\1""")
_NAME = re.compile(r"[\w.]++(?!\s*(?:\(|=[^=]))")  # Neither a function's nor an argument's.
_LITERALS = ("fill", "groups", "keep")  # The keys that hold values.


def mentioned_names(section: Any) -> Iterator[str]:
    """The names in a dumped section. `plane.seats` also mentions `seats`, in the joined table."""
    if isinstance(section, dict):
        for key, value in section.items():
            if key == "by" and isinstance(value, dict):
                yield from value
            if isinstance(value, str) or key not in _LITERALS:
                yield from mentioned_names(value)
    elif isinstance(section, list):
        for item in section:
            yield from mentioned_names(item)
    elif isinstance(section, str):
        quoted = [name for _, name in _COL.findall(section)]
        for name in [section, *quoted, *_NAME.findall(STRING.sub(" ", section))]:
            if not keyword.iskeyword(name):
                yield from (name, name.partition(".")[2])
