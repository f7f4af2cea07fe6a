"""Tables and figures for a terminal."""

from collections.abc import Iterable, Sequence


def printable(text: str) -> str:
    """With control characters escaped, so that data cannot command the terminal."""
    return "".join(one if one.isprintable() else ascii(one)[1:-1] for one in text)


def table(rows: Iterable[Sequence[object]], align: str) -> str:
    """`align` holds < or > for each column. Integers get thousands separators."""
    cells = [
        [f"{cell:,}" if isinstance(cell, int) else printable(str(cell)) for cell in row]
        for row in rows
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ("  ".join(map("{:{}{}}".format, row, align, widths)).rstrip() for row in cells)
    return "\n".join(f"  {line}" for line in lines)


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if count < 999.5 or unit == "TB":
            break
        count /= 1000
    return f"{count:.3g} {unit}"


def duration(seconds: float) -> str:
    if seconds < 59.5:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes} min {seconds} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"
