"""The layout that a CSV's first rows show: delimiter, quoting, header, numbers and dates."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import count

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.core.errors import DataError
from shardmill.core.kernels.compiler import Ints
from shardmill.core.schema import MAX_COLUMNS
from shardmill.io.formats.bad_records import ignore
from shardmill.io.formats.csv.header_words import is_known_header
from shardmill.io.formats.csv.quotes import check_not_merged, inner_lines, needs_quotes
from shardmill.io.formats.csv.rows import CsvRows, Syntax, first_rows, read_rows
from shardmill.io.formats.text.text_files import matches, open_text
from shardmill.io.formats.text.values import GROUPED_BY_POINT, MARKER, NUMBER, Notation
from shardmill.io.storage.files import File
from shardmill.spec.csv import MISSING, CsvSpec
from shardmill.spec.source import SourceSpec

_DELIMITERS = ",;|\t"
_SAMPLED_ROWS = 200
_DECIMAL_COMMA = re.compile(rb"(?<=;)(-?\d+),(?=\d+(?:;|\r|$))|^(-?\d+),(?=\d+;)", re.MULTILINE)

ScanSample = Callable[[Syntax], CsvRows]

_MAX_TITLE_ROWS = 50
_COMPARED_ROWS = 20
_FOLLOWS_TEXT = "a narrower line is above it, as if source.csv.delimiter were another"
_YEAR = re.compile(r"(19|20)\d\d")
_LOOKS = re.compile(
    rf"(?P<number>{NUMBER}|[-+]?(\d+,\d+|\d{{1,3}}([.,' ]\d{{3}})+([.,]\d+)?))"
    rf"|(?P<gap>{MARKER}|{'|'.join(MISSING)}|(?i:none|null|unknown|missing|n\.a\.)|\\N|)"
    r"|(?P<truth>(?i:true|false))"
    r"|(?P<figure>[$€£]?\d[\d .,:/%TZ+-]*|\d\d?[ -][A-Za-z]{3,9}[ -]\d{4}.*)"  # A date, or a price.
)

_SAMPLE_BYTES = 256 << 10


def find_syntax(sample: bytes, is_whole: bool, options: CsvSpec) -> Syntax:
    """The syntax of a file that starts with `sample`."""
    if not options.delimiter and b";" in sample:
        sample = _DECIMAL_COMMA.sub(rb"\1\2.", sample)

    @cache
    def scan(syntax: Syntax) -> CsvRows:
        return first_rows(sample, is_whole, syntax, _SAMPLED_ROWS)

    padding = _padding(sample) if options.header_line != 0 and not options.names else "\t"
    others = (mark for mark in _DELIMITERS[1:] if mark.encode() in sample)
    delimiters = [options.delimiter] if options.delimiter else [",", *others]
    quote = '"' if options.quote is None else options.quote
    syntaxes = (Syntax(mark, quote, False, padding) for mark in delimiters)
    candidates = [_with_quoting(scan, sample, syntax, options) for syntax in syntaxes]
    if len(candidates) == 1:
        return candidates[0]
    return max(candidates, key=lambda syntax: _merit(scan(syntax), syntax))


def table_width(fields: Ints, filled: Ints) -> tuple[int, int]:
    """The commonest number of fields in a row, and how many of them ever hold a value."""
    tally = np.bincount(fields.clip(0), minlength=1)
    usual = int(np.flatnonzero(tally == tally.max())[-1])
    return usual, int(filled[fields == usual].max(initial=1))


def _merit(rows: CsvRows, syntax: Syntax) -> tuple[float, ...]:
    """A syntax's rank: higher if the table has several columns, starts early and is even."""
    _, width = table_width(rows.fields, rows.filled)
    if width < 2:
        return 0, max(rows.fields[:1].sum(), 1)  # Its rows are short, or it has one column.
    fits = rows.fit(width)
    start = int(np.argmax(fits & np.r_[fits[1:], True]))
    # Where two do equally well, the one that text holds less often wins.
    rarity = _DELIMITERS.index(syntax.delimiter)
    if fits.mean() >= 0.9:
        return 2, -start, fits.mean(), syntax.delimiter == "\t", width, rarity
    return 1, fits.mean(), width, rarity


def _padding(sample: bytes) -> str:
    """The delimiter that ends the header and every row, as a spreadsheet may add it, or a tab."""
    lines = sample.split(b"\n", _SAMPLED_ROWS)[:-1]
    endings = {line.rstrip()[-1:].decode("latin-1") for line in lines} - {""}
    return endings.pop() if len(endings) == 1 and endings <= set(_DELIMITERS) else "\t"


def _with_quoting(scan: ScanSample, sample: bytes, syntax: Syntax, options: CsvSpec) -> Syntax:
    if not syntax.quote or syntax.quote.encode() not in sample:
        return syntax
    escaping = replace(syntax, backslash_escapes=True)
    has_escapes = f"\\{syntax.quote}".encode() in sample
    if has_escapes and _broken(scan(escaping)) < _broken(scan(syntax)):
        syntax = escaping
    may_be_text = syntax.delimiter == "\t" and options.quote is None
    if may_be_text and _quotes_are_text(scan(syntax), sample):
        return replace(syntax, quote="", backslash_escapes=False)
    return syntax


def _broken(rows: CsvRows) -> int:
    """How many rows have a quote out of place, or another number of fields than most."""
    usual, _ = table_width(rows.fields[rows.fields > 0], rows.filled[rows.fields > 0])
    return int(np.count_nonzero(rows.fields != usual))


def _quotes_are_text(rows: CsvRows, sample: bytes) -> bool:
    """Whether so many quotes are out of place that they must be plain text, as in many a TSV."""
    scanned = sample[: rows.stops[-1]] if len(rows) else sample
    openings = len(re.findall(rb'(?:^|[\t\r\n]) *"', scanned))
    return b'"' in scanned and 10 * int(np.count_nonzero(rows.fields < 0)) >= openings


class HeaderSearch:
    """The search for the header among the first rows of a file."""

    def __init__(self, rows: CsvRows, syntax: Syntax, path: str, spec: SourceSpec) -> None:
        self._rows, self._syntax, self._path, self._spec = rows, syntax, path, spec
        self._texts, self._faults = rows.texts()
        self._usual, self._width = table_width(rows.fields, rows.filled)

    def find(self) -> tuple[int | None, list[str]]:
        """The header's row, or None if there is none, and the names of the columns."""
        line, given = self._spec.csv.header_line, self._spec.csv.names
        if line:
            if line not in self._rows.lines:
                message = f"source.csv.header_line is {line}, but no row starts there"
                raise DataError(f"{self._path}: {message}")
            top = int(np.searchsorted(self._rows.lines, line))
            names = self._names(top)
            self._check_count(len(names), max(len(names), self._rows.fields[top]))
            return top, given or _distinct(names, self._path)
        if given:
            self._check_count(self._width, self._usual)
            return 0 if 0 not in self._faults and self._fields(0) == given else None, given
        if line == 0:
            usual = int(np.bincount(self._rows.fields.clip(0)).argmax())
            return None, _distinct([""] * usual, self._path)
        top, names = self._guess()
        return top, _distinct(names, self._path)

    def is_above_words(self, top: int) -> bool:
        """Whether no column sets this row apart from those below, as a word above numbers would."""
        columns = zip(self._fields(top), self._columns_below(top), strict=False)
        return not any(
            _look(name) == "word" and _usual_look(_looks(column)) != "word"
            for name, column in columns
        )

    def _check_count(self, least: int, most: int) -> None:
        given = self._spec.csv.names
        if given and not least <= len(given) <= most:
            raise DataError(
                f"{self._path} has {least} columns with the delimiter {self._syntax.delimiter!r}, "
                f"but source.csv.names has {len(given)}; name each, or set source.csv.delimiter"
            )

    def _guess(self) -> tuple[int, list[str]]:
        """The first row that is not a title, which is narrower than the table, or sparser."""
        rows = self._rows
        for top in np.flatnonzero(rows.filled[:_MAX_TITLE_ROWS] >= self._width).tolist():
            names = self._fields(top)
            is_index = top == 0 and len(names) == 2 and not names[0]
            if 2 * sum(map(bool, names)) <= self._width and not is_index:
                continue
            if not (doubt := self._doubt(top, names)):
                return top, names
            above = self._partial_header(top)
            if above is not None and doubt != _FOLLOWS_TEXT and self._is_clear(above, top):
                return above, self._names(above)
            raise DataError(f"{self._path}: {self._question(top, above, doubt)}")
        if 0 in self._faults:
            self._fields(0)
        raise DataError(
            f"{self._path}: with the delimiter {self._syntax.delimiter!r}, no line is clearly the "
            "header; set source.csv.header_line to its line, or to 0 if there is none, or "
            "source.csv.delimiter"
        )

    def _names(self, top: int) -> list[str]:
        """A header's fields, with an empty one for each column that it does not name."""
        rows, names = self._rows, self._fields(top)
        if top + 1 == len(rows):
            return names
        usual, width = table_width(rows.fields[top + 1 :].clip(0), rows.filled[top + 1 :])
        if rows.fields[top] < usual and len(names) == width - 1:
            return ["", *names]  # R writes no field above the names of the rows.
        return names + [""] * (min(width, rows.fields[top]) - len(names))

    def _partial_header(self, top: int) -> int | None:
        """The row above the table that names all its columns but the first, or the last few."""
        rows, found = self._rows, None
        for row in reversed(range(top)):
            if rows.fields[row] < self._usual:
                is_one_short = rows.filled[row] == self._width - 1
                return row if is_one_short else found
            if 2 * rows.filled[row] > self._width:
                found = row
        return found

    def _is_clear(self, above: int, top: int) -> bool:
        """Whether a partial header can be neither data nor the title of a header at `top`."""
        names = self._names(above)
        header_text, row_text = self._texts[above].as_py(), self._texts[top].as_py()
        spaced = f"{self._syntax.delimiter} "
        is_prose = spaced in header_text and spaced not in row_text
        if (
            is_prose
            or self._has_years_as_names(top)
            or any(_look(name) != "word" for name in names if name)
        ):
            return False
        if self._rows.fields[above] >= self._usual:
            return not self._doubt(above, names)
        # One column of numbers such as 1,5 looks like two.
        if self._width == 2 and _look(row_text) == "number":
            return False
        row_names = self._columns_below(above)[0]
        return len(row_names.unique()) == len(row_names)

    def _has_years_as_names(self, top: int) -> bool:
        """Whether the row's numbers are all years, above other values: `country,2019,2020`."""
        columns = zip(self._fields(top), self._columns_below(top), strict=False)
        numbers = [(name, column) for name, column in columns if _look(name) == "number"]
        return bool(numbers) and all(
            _YEAR.fullmatch(name) and not matches(column, f"^{_YEAR.pattern}$").all()
            for name, column in numbers
        )

    def _question(self, top: int, above: int | None, doubt: str) -> str:
        """The advice for a doubtful row, which is offered as the header only if it is the first."""
        lines = self._rows.lines
        if top == 0:
            advice = f"if it is the header, set source.csv.header_line to {lines[top]}"
        elif above is not None and self._rows.fields[above] < self._usual:
            advice = (
                f"if line {lines[above]} names all columns but the first, set "
                f"source.csv.header_line to {lines[above]}, and otherwise to the header's line"
            )
        else:
            advice = "set source.csv.header_line to the line that names all the columns"
        return (
            f"line {lines[top]} may be the header or a row of data, since {doubt}; {advice}; "
            "if the file has none, list the columns under source.csv.names, or set "
            "source.csv.header_line to 0"
        )

    def _doubt(self, top: int, names: list[str]) -> str:
        """The reason why a row could be data, or nothing if it is clearly the header."""
        rows, doubts = self._rows, []
        follows_text = top > 0 and rows.lines[top] - rows.lines[top - 1] == 1
        if self._spec.types.keys() & names:  # Named by the user, or by the dataset that it joins.
            return ""
        for name, column in zip(names, self._columns_below(top), strict=False):
            look = _look(name)
            usual = _usual_look(below := _looks(column))
            if look == "gap" and usual != "word" and name:
                doubts.append(f"{name!r} stands above numbers")
            elif look == "number" or (look == usual and look in ("figure", "truth")):
                doubts.append(f"{name!r} looks like a value")
            elif name and pc.index(column, name).as_py() >= 0:
                doubts.append(f"{name[:80]!r} recurs in its column")
            elif name and usual != "word":
                # A word above numbers makes a header, unless it may be a stray value in a row.
                is_numeric = "number" in map(_look, names) and not self._has_years_as_names(top)
                return _FOLLOWS_TEXT if is_numeric and self._partial_header(top) is not None else ""
            elif name and below["number"] and self._partial_header(top) is None:
                follows_text = False
        doubts += [f"{name!r} looks like a value" for name in names if _look(name) == "number"]
        if follows_text:
            doubts.append(_FOLLOWS_TEXT)
        return doubts[0] if doubts else ""

    def _columns_below(self, top: int) -> list[pa.Array]:
        """The sampled values, without the repeated headers of files that were joined end to end."""
        below = (self._rows.fields == self._usual) & (np.arange(len(self._rows)) > top)
        texts = pc.ascii_trim_whitespace(self._texts)
        below &= np.asarray(pc.not_equal(texts, texts[top]))
        below[list(self._faults)] = False
        return self._split(np.flatnonzero(below), self._usual)

    def _fields(self, row: int) -> list[str]:
        if row in self._faults:
            raise DataError(str(self._rows.bad(self._path, row, *self._faults[row])))
        columns = self._split(np.array([row]), self._rows.filled[row])
        return [(column[0].as_py() or "").strip() for column in columns]

    def _split(self, rows: Ints, width: int) -> list[pa.Array]:
        return list(self._rows.columns(rows, range(min(width, MAX_COLUMNS + 1)), missing=[]))


def _look(text: str) -> str:
    found = _LOOKS.fullmatch(text[:100].strip())
    return (found and found.lastgroup) or "word"


def _looks(column: pa.Array) -> Counter[str]:
    looks = Counter(map(_look, column[:_COMPARED_ROWS].drop_null().to_pylist()))
    del looks["gap"]
    return looks


def _usual_look(looks: Counter[str]) -> str:
    return looks.most_common(1)[0][0] if looks else "word"


def _distinct(header: list[str], path: str) -> list[str]:
    """Names for all columns: `column2` where there is none, and `score_1` for a second `score`."""
    if len(header) > MAX_COLUMNS:
        raise DataError(f"{path} has more columns than the limit of {MAX_COLUMNS}")
    names = [name or f"column{index}" for index, name in enumerate(header)]
    taken = set(names)
    numbers: dict[str, Iterator[int]] = {}
    for index, name in enumerate(names):
        if name in numbers:
            spare = (f"{name}_{number}" for number in numbers[name])
            names[index] = next(other for other in spare if other not in taken)
        else:
            numbers[name] = count(1)
    return names


@dataclass(frozen=True)
class Dialect:
    syntax: Syntax
    notation: Notation
    names: list[str]
    header: bytes  # As it is written, or empty if there is none.
    data_offset: int  # Of the first row of data.
    data_line: int
    needs_quotes: bool  # Whether the first rows prove that the file puts fields in quotes.
    doubted_line: int | None  # That of a header which only other files can tell from data.


def read_dialect(file: File, spec: SourceSpec) -> Dialect | None:
    """The file's dialect, or None if it has not a single row."""
    with open_text(file.path, spec.encoding, 0, file.size) as window:
        window.extend(_SAMPLE_BYTES)
        sample = window.data[:_SAMPLE_BYTES].tobytes()
        syntax = find_syntax(sample, len(sample) < _SAMPLE_BYTES, spec.csv)
        blocks = read_rows(window, file.path, syntax, ignore, block_bytes=_SAMPLE_BYTES)
        if (rows := next(blocks, None)) is None:
            return None
    search, doubted_line = HeaderSearch(rows, syntax, file.path, spec), None
    top, names = search.find()
    is_guessed = spec.csv.header_line is None and not spec.csv.names
    if is_guessed and not is_known_header(names, spec) and search.is_above_words(top or 0):
        doubted_line = int(rows.lines[top])
    start, line = int(rows.offsets[top or 0]), int(rows.lines[top or 0])
    header = b""
    if top is not None:
        if spec.csv.quote is None and (inner := inner_lines(rows, syntax)):
            lines, owners = inner
            check_not_merged(rows, file.path, owners, lines.fit(len(names)) & (owners <= top))
        header = rows.data[start - rows.data_offset : rows.stops[top] - rows.data_offset].tobytes()
        start, line = int(rows.stops[top]), line + len(header.splitlines())
    notation = _notation(sample.decode(errors="replace"), syntax, spec.csv)
    is_quoted = needs_quotes(rows, syntax, len(names))
    if spec.window:  # Skipping a row without values would shift the rest of its window.
        syntax = replace(syntax, empty_width=len(names))
    return Dialect(syntax, notation, names, header, start, line, is_quoted, doubted_line)


def _notation(sample: str, syntax: Syntax, options: CsvSpec) -> Notation:
    """The notation that the sample proves. 1,234 and 01/02/2024 alone prove nothing."""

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
    # Semicolons suggest a country that groups with points, unless some number shows otherwise.
    may_group = syntax.delimiter == ";" and not options.decimal and has(GROUPED_BY_POINT)
    doubts_points = may_group and not has(rf"(?!{GROUPED_BY_POINT}\b)[-+]?\d*\.\d+([eE].\d*)?")
    return Notation(decimal, options.decimal is not None, day_first, doubts_points)
