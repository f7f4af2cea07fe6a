"""How one CSV file is written: its syntax, its header, and its numbers and dates."""

import re
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from shardmill.core.errors import DataError
from shardmill.core.schema import MAX_COLUMNS
from shardmill.io.formats.bad_records import ignore
from shardmill.io.formats.csv.rows import Rows, Syntax, read_rows, split_fields
from shardmill.io.formats.text.text_files import open_text
from shardmill.io.formats.text.values import NUMBER, Notation
from shardmill.io.storage.files import File
from shardmill.spec.source import CsvSpec, SourceSpec

_SAMPLE_BYTES = 256 << 10
_SNIFFED_LINES = 200
_MAX_TITLE_ROWS = 50
_NUMBER = re.compile(NUMBER)
_DECIMAL_COMMA = re.compile(r"(?<=;)(-?\d+),(?=\d+(?:;|$))|^(-?\d+),(?=\d+;)", re.MULTILINE)


@dataclass(frozen=True)
class Dialect:
    syntax: Syntax
    notation: Notation
    names: list[str]
    data_offset: int  # Of the first row of data.
    data_line: int


def read_dialect(file: File, spec: SourceSpec) -> Dialect | None:
    """None for a file without a single row."""
    with open_text(file.path, spec.encoding, 0, file.size) as window:
        window.extend(_SAMPLE_BYTES)
        sample = window.data[:_SAMPLE_BYTES].tobytes().decode(errors="replace")
        if not sample.strip():
            return None
        syntax = _sniff(sample, file.path, spec.csv)
        blocks = read_rows(
            window, file.path, syntax, ignore, width=MAX_COLUMNS + 1, block_bytes=_SAMPLE_BYTES
        )
        if (rows := next(blocks, None)) is None:
            return None
        top, names = _find_header(rows, syntax, file.path, spec.csv.header_line)
    start, line = int(rows.offsets[top]), int(rows.lines[top])
    if spec.csv.header_line != 0:
        header = rows.data[start - rows.data_offset : rows.stops[top] - rows.data_offset]
        start, line = int(rows.stops[top]), line + len(header.tobytes().splitlines())
    return Dialect(syntax, _notation(sample, syntax, spec.csv), names, start, line)


def _sniff(sample: str, path: str, options: CsvSpec) -> Syntax:
    import duckdb

    # The sniffer refuses mixed line ends, and takes decimal commas for delimiters.
    lines = re.split(r"\r\n?|\n", sample)[:_SNIFFED_LINES]
    text = _DECIMAL_COMMA.sub(r"\1\2.", "\n".join(lines))
    offline = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    query = (
        "SELECT Delimiter, Quote, Escape FROM sniff_csv(?, comment = '', all_varchar = true, "
        f"null_padding = true, ignore_errors = true{', delim = ?' if options.delimiter else ''})"
    )
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "sample.csv")
        copy.write_text(text, "utf-8", newline="")
        try:
            with duckdb.connect(config={**offline, "threads": 1}) as connection:
                arguments = [str(copy), options.delimiter][: query.count("?")]
                ((delimiter, quote, escape),) = connection.execute(query, arguments).fetchall()
        except duckdb.Error:
            if not options.delimiter:
                message = f"{path}: its delimiter cannot be told; set source.csv.delimiter"
                raise DataError(message) from None
            delimiter, quote, escape = options.delimiter, '"', ""
    # Tab-separated files often hold quotes as plain text. Others quote a field when they must.
    is_plain = delimiter == "\t" and quote != '"' and '"' in text
    quote = ("" if is_plain else '"') if options.quote is None else options.quote
    return Syntax(delimiter, quote, escape == "\\")


def _find_header(rows: Rows, syntax: Syntax, path: str, line: int | None) -> tuple[int, list[str]]:
    """The header's row and its names. Titles above it are narrower than the table, or sparser."""
    texts, faults = rows.texts(None)

    def fields(row: int) -> list[str]:
        if row in faults:
            raise DataError(str(rows.bad(path, row, *faults[row])))
        return _fields(texts[row : row + 1], syntax, rows.fields[row])

    if line == 0:
        return 0, _names([""] * int(np.bincount(rows.fields.clip(0)).argmax()), path)
    if line is not None:
        if line not in rows.lines:
            raise DataError(f"{path}: source.csv.header_line is {line}, but no row starts there")
        top = int(np.searchsorted(rows.lines, line))
        return top, _names(fields(top)[: rows.filled[top]], path)
    tally = np.bincount(rows.fields.clip(0))
    usual = np.flatnonzero(tally == tally.max())[-1]
    width = int(rows.filled[rows.fields == usual].max(initial=1))
    for top in np.flatnonzero(rows.filled[:_MAX_TITLE_ROWS] >= width).tolist():
        names = fields(top)[: rows.filled[top]]
        if 2 * sum(map(bool, names)) > width or (top == 0 and len(names) == 2 and not names[0]):
            # It could be data if it holds a number, or if the line just above could be the header.
            follows_text = top > 0 and rows.lines[top] - rows.lines[top - 1] == 1
            in_doubt = follows_text or any(map(_NUMBER.fullmatch, names))
            below = (
                fields(row) for row in range(len(rows))[top + 1 : top + 6] if row not in faults
            )
            if not in_doubt or any(_has_word_above_number(names, values) for values in below):
                return top, _names(names, path)
            break
    if 0 in faults:
        fields(0)
    raise DataError(
        f"{path}: with the delimiter {syntax.delimiter!r}, no line is clearly the header; set "
        "source.csv.header_line to its line, or to 0 if there is none, or source.csv.delimiter"
    )


def _fields(text: pa.Array, syntax: Syntax, count: int) -> list[str]:
    names = [str(index) for index in range(min(count, MAX_COLUMNS + 1))]
    columns = split_fields(text, syntax, names, names, missing=[])
    return [(column[0].as_py() or "").strip() for column in columns.values()]


def _has_word_above_number(names: list[str], values: list[str]) -> bool:
    return any(
        name and not _NUMBER.fullmatch(name) and _NUMBER.fullmatch(value.replace(",", "."))
        for name, value in zip(names, values, strict=False)
    )


def _names(header: list[str], path: str) -> list[str]:
    names = [name or f"column{index}" for index, name in enumerate(header)]
    if len(names) > MAX_COLUMNS:
        raise DataError(f"{path} has more columns than the limit of {MAX_COLUMNS}")
    for name, count in Counter(names).most_common(1):
        if count > 1:
            raise DataError(
                f"{path}: its header has {count} columns named {name!r}; "
                "if that line is not the header, set source.csv.header_line"
            )
    return names


def _notation(sample: str, syntax: Syntax, options: CsvSpec) -> Notation:
    """Only what the sample proves: 1,234 and 01/02/2024 can each be read in two ways."""

    def has(pattern: str) -> bool:
        edge = re.escape(syntax.delimiter) + '"\r\n '
        return bool(re.search(f"[{edge}](?:{pattern})(?=[{edge}]|$)", sample))

    comma = r"-?(?![1-9]\d?\d?,\d{3}\b)\d+,\d+"
    has_commas = syntax.delimiter == ";" and has(comma) and not has(r"-?\d+\.\d+")
    day_first = options.day_first
    if day_first is None and has(r"\d\d?[./-]\d\d?[./-]\d{4}"):
        late_day = "(?:1[3-9]|[23][0-9])"
        day_leads = has(rf"(?:{late_day}[/-]\d\d?[/-]|\d\d?\.\d\d?\.)\d{{4}}")
        month_leads = has(rf"\d\d?[./-]{late_day}[./-]\d{{4}}")
        day_first = day_leads if day_leads != month_leads else None
    decimal = options.decimal or ("," if has_commas else ".")
    return Notation(decimal, options.decimal is not None, day_first)
