"""The errors that users are meant to read."""

from collections.abc import Iterable
from difflib import get_close_matches


class ShardmillError(Exception):
    """A run failed. The message names the cause and needs no traceback."""

    exit_code = 1


class SpecError(ShardmillError):
    """The spec, or an argument, is wrong."""

    exit_code = 2

    def __init__(self, message: str, at: tuple[str | int, ...] = ()) -> None:
        super().__init__(message)
        self.at = at  # The spec keys that lead to the mistake, such as ("features", "delay").


class DataError(ShardmillError):
    """An input file or a stored dataset is wrong."""

    exit_code = 3


class CheckError(ShardmillError):
    """The rows failed one of the spec's `checks`. The same inputs would fail it again."""

    exit_code = 4


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, or the first few."""
    names = list(dict.fromkeys(known))
    by_folded = {candidate.casefold(): candidate for candidate in names}
    if close := get_close_matches(name.casefold(), by_folded, n=1):
        return f"did you mean {by_folded[close[0]]!r}?"
    more = ", ..." if len(names) > 12 else ""
    return f"choose from {', '.join(names[:12])}{more}" if names else "there are none"
