import numpy as np
import pandas as pd
import pytest

from shardmill.io.formats.csv.rows import FIELDS, Syntax, scan
from tests.sources.reading import read, write

PIECES = [
    b"a",
    b"longer text",
    b",",
    b";",
    b"\t",
    b" ",
    b'"',
    b"\\",
    b"\n",
    b"\r",
    b"\r\n",
    b"\xff",
]


def places(data, syntax, is_last, needs_fields):
    spans, rows = np.empty(len(data) + 1, np.int64), np.empty((6, len(data) + 1), np.int64)
    count, *end = scan(data, 0, 0, is_last, needs_fields, syntax.marks, spans, rows)
    return rows[:FIELDS, :count].tolist(), end


@pytest.mark.parametrize(
    "syntax", [Syntax(",", '"', False), Syntax("\t", "", False), Syntax(";", '"', True, ",")]
)
@pytest.mark.parametrize("is_last", [False, True])
def test_rows_lie_in_the_same_places_when_their_fields_are_skipped(syntax, is_last):
    rng = np.random.default_rng(0)
    for _ in range(500):
        text = b"".join(PIECES[at] for at in rng.integers(len(PIECES), size=rng.integers(40)))
        data = np.frombuffer(text, np.uint8)
        assert places(data, syntax, is_last, False) == places(data, syntax, is_last, True), text


@pytest.mark.parametrize("odd", ["0", "-0", "NA", '"7"', " 8", "+9", "-999", "9" * 18])
@pytest.mark.parametrize("missing", [["NA"], ["NA", "-999"]])
def test_integers_are_the_same_whether_or_not_all_are_plain(tmp_path, odd, missing):
    numbers = np.random.default_rng(0).integers(-(10**15) + 1, 10**15, 150)
    lines = [f"{n},{n % 7 or ''},{odd if at == 99 else at}," for at, n in enumerate(numbers)]
    path = write(tmp_path / "a.csv", "\n".join(["a,b,c,d", *lines, "1,2,3,4"]))
    expected = pd.read_csv(path, na_values=missing, dtype="Int64").to_dict("list")
    assert read(path, csv={"missing": missing}).columns == expected
