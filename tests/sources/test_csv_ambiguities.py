"""CSV files that can be misread without an error: each gives its right value, or is refused."""

import csv
import io

import pandas as pd
import pytest

from shardmill import DataError
from tests.sources.reading import read, read_any_cut, write

pytestmark = pytest.mark.quick


def as_lists(frame):
    """A frame's columns as `read` gives them."""
    return {
        name: [value.encode() if isinstance(value, str) else value for value in column]
        for name, column in frame.astype(object).where(frame.notna(), None).to_dict("list").items()
    }


@pytest.mark.parametrize("delimiter", "\t,|")
@pytest.mark.parametrize("layout", ["{n}:{text}", "{text}:{n}", "w{n}:{text}:x"])
@pytest.mark.parametrize(("before", "between"), [(0, 2), (3, 40), (30_000, 2)])
def test_stray_quotes_do_not_merge_rows(tmp_path, delimiter, layout, before, between):
    texts = ["plain"] * before + ['"Great', *["fine"] * between, 'it is 5"', "last"]
    lines = [layout.format(n=n, text=text) for n, text in enumerate(texts)]
    header = layout.format(n="id", text="text").replace(":x", ":other")
    path = write(tmp_path / "a.tsv", "\n".join([header, *lines]).replace(":", delimiter))
    options = {"header_line": 1}
    with pytest.raises(DataError, match=f'quote on line {before + 2} .*csv.quote to ""'):
        read(path, csv=options, collect=True)
    assert read(path, csv=options | {"quote": ""}).columns["text"] == list(map(str.encode, texts))
    assert len(read(path, csv=options | {"quote": '"'}).records) == before + 2


@pytest.mark.parametrize("delimiter", ",\t;")
@pytest.mark.parametrize(
    "lines",
    [
        ["label,text", 'pos,"Great', 'neg,it is 5"'],
        ["label, text", 'pos, "Great', "neg, fine", 'neg, it is 5"'],
        ["text,label", '"Great,pos', 'it is 5",neg'],
        ["id,text", "0,a", '1,"Great', ",fine", '-3,it is 5"'],
        ["id,text", "0,a", '1,"Great', '2.5,it is 5"'],
        ["id,text", "b1,a", '3fa,"Great', 'ab2,it is 5"'],
        ["id,text", '1,"Great', "2", "3", "4", "5,a,b", '6,it is 5"', "7,a"],
        ["id,text", "0,a", '1,"Great,really', "2,fine", '3,it is 5"', "4,a"],
        ["id,text", "0,a", '1,"Great', "", '2,say ""hi""', '3,it is 5"'],
        ["id,text,note", "0,a,b", '1,"Great,b', '2,a,it is 5"', "3,a,b"],
        ["name,text,n", '"Doe,J",a,0', '"Roe,R","Great,1', 'Poe,it is 5",2'],
        ['id,"text', "1,fine", '2,it is 5"', "3,a"],
    ],
)
def test_rows_between_stray_quotes_are_never_one_record(tmp_path, delimiter, lines):
    path = write(tmp_path / "a.csv", "\n".join(lines).replace(",", delimiter))
    options = {"header_line": 1, "delimiter": delimiter}
    with pytest.raises(DataError, match=r'closes on a later line.*csv.quote to ""'):
        read(path, csv=options, collect=True)
    plain = read(path, csv=options | {"quote": ""}, collect=True)
    assert len(plain.records) + len(plain.rejected) == len([line for line in lines[1:] if line])


@pytest.mark.parametrize(
    "rows",
    [
        [("name", "address"), ("Ann", "1 Main St\nSpringfield, IL")],
        [("name", "text"), ("Ann", "Dear Bo,\nthanks, Ann")],
        [("text", "id"), ("two\nlines", 1), ("and\n\nmore", 2)],
        [("id", "text"), (1, "red\ngreen,blue"), (2, "x")],
        [("id", "text"), (1, "a, b"), (2, "We were\nabout\n10,000 people")],
        [("label", "text"), ("pos", "a, b"), ("neg", "good\nbad,ugly")],
        [("text",), ("a, b",), ("two\nlines",)],
        [("id", "total\n(USD)"), (1, 2)],
    ],
)
def test_quoted_lines_that_cannot_be_rows_are_one_field(tmp_path, rows):
    saved = io.StringIO()
    csv.writer(saved).writerows(rows)
    path = write(tmp_path / "a.csv", saved.getvalue())
    assert read(path).columns == as_lists(pd.read_csv(path))


@pytest.mark.parametrize("name", ["a.tsv", "a.csv"])
def test_stray_quotes_in_a_lone_column(tmp_path, name):
    path = write(tmp_path / name, 'text\n"Great\nfine\nit is 5"\n')
    with pytest.raises(DataError, match="quote on line 2"):
        read(path)
    assert len(read(path, csv={"quote": ""}).records) == 3
    assert len(read(path, csv={"quote": '"'}).records) == 1


@pytest.mark.parametrize("ending", ["\t", "\t\t\t", " \t", ";;;"])
@pytest.mark.parametrize("last", ["{}", "w{}", '"w {}"'])
def test_what_pads_the_rows_is_no_delimiter(tmp_path, ending, last):
    lines = ["a,b,c", *(f"{n},{n}.5,{last.format(n)}" for n in range(30))]
    expected = as_lists(pd.read_csv(io.StringIO("\n".join(lines))))
    assert (
        read_any_cut(write(tmp_path / "a.csv", f"{ending}\n".join([*lines, ""]))).columns
        == expected
    )
    if "\t" in ending:
        some = [line + ending * (n > 5) for n, line in enumerate(lines)]
        assert read(write(tmp_path / "a.csv", "\n".join(some))).columns == expected


@pytest.mark.parametrize(
    "content",
    [
        "Ad,Media\nVisit,9806,13104\nSign-up,3065,6096\n",
        '"mpg"\t"name"\n"1"\t21.5\t"a"\n"2"\t22.5\t"b"\n',
        "x,y\n1,5,6\n2,7,8\n",
        "x,y\nr1,5,\nr2,7,8\nr3,9,1\n",
        "x\nr1,5\nr2,7\n",
        "year,v\nr1,2019,a\nr2,2020,b\n",
        "x,y\nr1,5,6\n",
    ],
)
@pytest.mark.parametrize("options", [{}, {"header_line": 1}])
def test_a_header_without_a_field_for_the_row_names(tmp_path, content, options):
    frame = pd.read_csv(io.StringIO(content), sep="\t" if "\t" in content else ",")
    expected = as_lists(frame.reset_index(names="column0"))
    assert read(write(tmp_path / "a.csv", content), csv=options).columns == expected


def test_a_header_that_does_not_name_the_last_column(tmp_path):
    path = write(tmp_path / "a.csv", "a,b,\n1,2,3\n4,5,6\n")
    assert read(path).columns == {"a": [1, 4], "b": [2, 5], "column2": [3, 6]}


@pytest.mark.parametrize(
    "content",
    [
        "a,b\nx,y,z\np,q,r\n",
        "a,b\n1,2,3,4\n5,6,7,8\n",
        "a,b\n1,2,3\n1,4,5\n",
        "a,b\nr1,about 5,6\nr2,7,8\n",
        "1,2,\n3,4,5\n6,7,8\n",
        "price\n1,5\n2,5\n3,7\n",
        "Sales, by year\ncountry,2019,2020\nPeru,5,6\n",
        "Sales,yearly\ncountry,2019,2020\nPeru,5,6\n",
    ],
)
def test_no_advice_offers_a_later_line_that_may_be_data_as_the_header(tmp_path, content):
    with pytest.raises(DataError, match="line 2 may be the header") as error:
        read(write(tmp_path / "a.csv", content))
    assert "header_line to 2" not in str(error.value)


def test_the_advice_for_a_short_header_above_words_keeps_every_row(tmp_path):
    path = write(tmp_path / "a.csv", "a,b\nx,y,z\np,q,r\n")
    with pytest.raises(DataError, match="header_line to 1"):
        read(path)
    assert read(path, csv={"header_line": 1}).columns["b"] == [b"z", b"r"]


def test_a_missing_word_in_quotes_is_a_word_in_a_text_column(tmp_path):
    path = write(tmp_path / "a.csv", 'code,n\n"NA","NA"\nNA,1\n"null",2\n"FR",3\n')
    assert read(path).columns == {"code": [b"NA", None, b"null", b"FR"], "n": [None, 1, 2, 3]}
    assert read(path, csv={"missing": "NA"}).columns["code"] == [None, None, b"null", b"FR"]


def test_a_row_of_empty_fields_keeps_its_place_in_a_window(tmp_path):
    for columns in (["x"], ["x", "y"]):
        frame = pd.DataFrame({name: [0.5, 1.5, None, 3.5, 4.5, 5.5] for name in columns})
        frame.to_csv(tmp_path / "a.csv", index=False)
        found = read_any_cut(tmp_path / "a.csv", window={"size": 2}, sizes=[1])
        assert found.columns["x"] == [[0.5, 1.5], None, [4.5, 5.5]]


@pytest.mark.parametrize(
    "values",
    [["7E410", "12345"], ["7E410", "1.5"], ["7e410", "1"], ["12E34", "56789"], ["7E210", "3"]],
)
def test_a_code_with_an_e_is_text(tmp_path, values):
    path = write(tmp_path / "a.csv", "\n".join(["code", *values, *["1"] * 300]))
    assert read(path).columns["code"][:2] == list(map(str.encode, values))


def test_exponents_are_still_numbers_but_never_overflow(tmp_path):
    values = ["1e5", "1e+300", "2E3", "1e-400", "-inf", "12e3", "1.5"]
    path = write(tmp_path / "a.csv", "\n".join(["v", *values]))
    assert read(path).columns["v"] == list(map(float, values))
    assert read(path, schema={"v": "float32"}, collect=True).faults == [(1, "wrong type")]
