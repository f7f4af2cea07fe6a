import csv
import io
import random

import pandas as pd
import pytest
from pydantic import ValidationError

from shardmill import DataError, Spec
from shardmill.etl.plan import make_plan
from shardmill.io.formats.format import Format
from shardmill.io.sources.source import Source
from shardmill.spec.source import SourceSpec
from tests.sources.reading import read, read_any_cut, write

pytestmark = pytest.mark.quick

PHRASES = ["Good; cheap", "so-so, but", 'the "best"', "a | b", "one;two;three", "tab\there", "ok"]


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("seed", range(12))
def test_reviews_of_several_lines_do_not_mislead(tmp_path, delimiter, seed):
    chance = random.Random(seed)
    lines = chance.choice([2, 9, 300])
    reviews = [
        "\n".join(chance.choices(PHRASES, k=chance.randint(1, lines)))
        for _ in range(chance.choice([1, 5, 250]))
    ]
    saved = io.StringIO()
    csv.writer(saved, delimiter=delimiter).writerows([("stars", "review"), *enumerate(reviews)])
    assert read(write(tmp_path / "a.csv", saved.getvalue())).columns == {
        "stars": list(range(len(reviews))),
        "review": [review.encode() for review in reviews],
    }


@pytest.mark.parametrize(
    ("content", "names"),
    [
        ("id,tags\n1,a;b;c\n2,d;e;f\n", ["id", "tags"]),
        ("Staff, 2020\nname\tage\nDoe, J\t31\nRoe, R\t44\n", ["name", "age"]),
        ("name, first;price\nx;1,5\ny;2,5\n", ["name, first", "price"]),
        ('text\n"a; b"\n"c; d"\n', ["text"]),
    ],
)
def test_another_delimiter_inside_the_fields(tmp_path, content, names):
    assert list(read(write(tmp_path / "a.csv", content)).columns) == names


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ("ham\tGo on\nspam\tWin now\nham\t645\nham\tOk\n", "'ham' recurs"),
        ("a,?\nb,1\nc,2\n", r"'\?' stands above numbers"),
        ("3,NA\n4,1\n5,2\n", "'3' looks like a value"),
        ("a;1,5\nb;2,5\nc;3\n", "'1,5' looks like a value"),
        ("a,other\nb,1\nc,2\nd,other\n", "'other' recurs"),
        ("2024-01-01,rain\n2024-01-02,sun\n", "'2024-01-01' looks like a value"),
        ("yes,yes\nno,yes\n", "'yes' recurs"),
        ("apple,red\nlime,green\nplum,blue\n", "it holds words"),
        ("Go.\tVa !\nRun now\tCours\n", "it holds words"),
        ("what is your name,greeting\nbye now,farewell\nthanks,thanking\n", "it holds words"),
        ("a,unknown\nb,1\nc,2\n", "'unknown' stands above numbers"),
        ("a,true\nb,false\n", "'true' looks like a value"),
    ],
)
def test_a_first_row_that_may_be_data_is_asked_about(tmp_path, content, reason):
    path = write(tmp_path / "a.csv", content)
    with pytest.raises(DataError, match=f"line 1 .*{reason}.*header_line to 1.*source.csv.names"):
        read(path)
    rows = content.count("\n")
    result = read_any_cut(path, csv={"names": ["x", "y"]}, schema={"y": "bytes"}, sizes=[1])
    assert (list(result.columns), len(result.records)) == (["x", "y"], rows)
    assert len(read(path, csv={"header_line": 0}, names=[]).records) == rows
    assert len(read(path, csv={"header_line": 1}, names=[]).records) == rows - 1


@pytest.mark.parametrize(
    "content",
    [
        "word,count\nthe,9\nword,5\n",
        "a,b\nx,y\na,b\nz,w\n",
        "name,city\nAnn,Paris\n",
        "airline,tweetText\nKLM,late again\n",
        "shop,open\nx,true\ny,false\n",
        "label,0,1\n1,0,1\n0,1,0\n",
        "state,18-24\nOhio,5\n",
        "Weather\nday,sky\n2024-01-01,rain\n",
    ],
)
def test_a_clear_header_is_not(tmp_path, content):
    assert ",".join(read(write(tmp_path / "a.csv", content)).columns) in content.split("\n")


def test_a_header_that_a_dataset_already_has_is_not(tmp_path):
    spec = SourceSpec(files=write(tmp_path / "a.csv", "word,tag\nthe,DET\nword,NOUN\n"))
    source, _ = Source.open(spec.expecting({"tag": "bytes"}))
    assert list(source.schema) == ["word", "tag"]


@pytest.mark.parametrize(
    "keys",
    [
        {"features": {"x": "lower(fruit)"}},
        {"features": {"x": 'col("its shade")'}},
        {"split": {"by": "fruit", "fractions": {"train": 1}}},
        {"labels": "fruit"},
    ],
)
def test_words_are_a_header_if_the_job_names_one(tmp_path, keys):
    path = write(tmp_path / "a.csv", "fruit,its shade\nlime,green\n")
    spec = Spec(source={"files": path}, output={"path": tmp_path / "out"}, **keys)
    assert list(make_plan(spec)[0].source.schema) == ["fruit", "its shade"]


@pytest.mark.parametrize("sampled", [1, 64])
def test_a_later_file_without_the_header_is_asked_about(tmp_path, monkeypatch, sampled):
    monkeypatch.setattr(Format, "sampled_files", sampled)
    write(tmp_path / "raw/a.csv", "fruit,shade\nlime,green\n")
    write(tmp_path / "raw/b.csv", "lower,blue\nfig,brown\n")
    features = {"x": "lower(fruit) == 'blue'"}
    spec = Spec(source={"files": tmp_path / "raw"}, features=features, output={"path": "out"})
    with pytest.raises(DataError, match=r"b\.csv: line 1 may be the header"):
        source, inputs = Source.open(spec.in_job(spec.source))
        list(source.read(*source.cut(inputs[1], 1 << 20), ["fruit"]))
    assert len(read(tmp_path / "raw", csv={"names": ["fruit", "shade"]}).records) == 3


def test_a_lone_row_of_words_is_asked_about(tmp_path):
    with pytest.raises(DataError, match="line 1 may be the header"):
        read(write(tmp_path / "a.csv", "Ann,Paris\n"))


def test_a_file_with_only_the_header_of_other_files_has_no_rows(tmp_path):
    write(tmp_path / "a.csv", "fare,tip\n")
    write(tmp_path / "b.csv", "fare,tip\n1,2\n")
    assert read(tmp_path).columns == {"fare": [1], "tip": [2]}


def test_names(tmp_path):
    write(tmp_path / "a.csv", "1,a\n")
    write(tmp_path / "b.csv", "x,y\n2,b\n")
    assert read(tmp_path, csv={"names": ["x", "y"]}).columns == {"x": [1, 2], "y": [b"a", b"b"]}
    renamed = read(tmp_path / "b.csv", csv={"names": ["p", "q"], "header_line": 1})
    assert renamed.columns == {"p": [2], "q": [b"b"]}
    for names in (["x"], ["x", "y", "z"]):
        with pytest.raises(DataError, match=f"has 2 columns .*csv.names has {len(names)}"):
            read(tmp_path, csv={"names": names})
    with pytest.raises(ValidationError, match="'x' is listed 2 times"):
        read(tmp_path, csv={"names": ["x", "x"]})


@pytest.mark.parametrize("header", ["id,score,score", "a,a,a", "a,a,a_1"])
def test_repeated_names_are_numbered_as_pandas_does(tmp_path, header):
    path = write(tmp_path / "a.csv", f"{header}\n1,2,3\n")
    expected = pd.read_csv(io.StringIO(path.read_text().replace("_", "."))).to_dict("list")
    assert read(path).columns == {name.replace(".", "_"): expected[name] for name in expected}
