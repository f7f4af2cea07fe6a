"""Lengths of time that are written as text, such as `90m` or `1h30m`."""

import re
from fractions import Fraction

SECOND = 10**9
_NANOSECONDS = {
    "ns": 1, "us": 10**3, "ms": 10**6, "s": SECOND,
    "m": 60 * SECOND, "h": 3600 * SECOND, "d": 86400 * SECOND, "w": 7 * 86400 * SECOND,
}  # fmt: skip
_PART = rf"(\d{{1,20}}(?:\.\d{{1,20}})?) ?({'|'.join(_NANOSECONDS)}) ?"


def read_duration(text: str) -> int:
    """The nanoseconds of a duration, in which a day is 24 hours. Raises ValueError."""
    if not re.fullmatch(rf"-?(?:{_PART})+", text):
        units = ", ".join(_NANOSECONDS)
        raise ValueError(f'write a duration like "90m" or "1h30m", in the units {units}')
    parts = re.findall(_PART, text)
    total = round(sum(Fraction(number) * _NANOSECONDS[unit] for number, unit in parts))
    if total >= 2**63:
        raise ValueError("a duration can be at most 292 years")
    return -total if text.startswith("-") else total
