"""`refit` and `checks` through the commands."""

from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import shardmill
from tests.jobs import read_split

FEATURES = "features: {id: 'vocabulary(item, oov_buckets=1)', z: z_score(price)}\n"
DAYS = {
    "1": "item,price\ntea,1\ntea,3\njam,2\n",
    "2": "item,price\nrye,102\ntea,104\n",
    "bad": "item,price\ntea,1\n,-2\noat,\nfree,-9\n",
}


def write(day, text, path="out"):
    Path(f"{day}.csv").write_text(DAYS[day])
    Path("job.yaml").write_text(f"source: {{files: {day}.csv}}\noutput: {{path: {path}}}\n{text}")
    return "job.yaml"


def test_a_refit_is_planned_reported_and_served(cli, table_of):
    cli("run", write("1", FEATURES, "first"))
    features = FEATURES.replace("}", ", middle: median(price)}")
    refused = cli("plan", write("2", f"{features}fitted: first"), code=2)
    assert "add `refit: new`" in refused.output
    for command in ("plan", "run"):
        output = cli(command, write("2", f"{features}fitted: first\nrefit: new")).stdout
        changes = table_of(output.replace("\nWrote", "\n\nWrote"), "Refit")
        assert changes["vocabulary(item, oov_buckets=1)"] == ["2", "1", "0"]
        assert (changes["z_score(price)"], changes["median(price)"]) == (
            ["1", "0", "0"],
            ["0", "1", "0"],
        )
    rows = read_split("out", "train").sort_values("z")
    assert (list(rows.id), list(rows.middle)) == ([3, 0], [103, 103])
    np.testing.assert_allclose(rows.z, np.array([100, 102]) / np.std([1, 3, 2]))

    cli("run", write("2", "fitted: out\nrefit: all", "again"))
    assert sorted(read_split("again", "train").z) == [-1, 1]
    transform = shardmill.load_transform("again")
    transform.export("served")
    inputs = {"item": tf.constant(["tea", "jam", "oat", "rye"]), "price": tf.zeros(4, tf.int64)}
    for form in (tf.saved_model.load("served"), transform.keras_layer()):
        assert form(inputs)["id"].numpy().tolist() == [0, 1, 2, 3]


def test_what_a_refit_cannot_do_is_refused(cli, table_of):
    cli("run", write("1", f"{FEATURES}refit: new"), "--append", "1")
    output = cli("plan", write("2", f"{FEATURES}refit: new"), "--append", "2").stdout
    assert table_of(output, "Refit")["vocabulary(item, oov_buckets=1)"] == ["2", "1", "0"]
    for text, flags, message in [
        ("refit: all", [], "`fitted` names"),
        ("refit: all\nfitted: out", ["--append", "2"], "with --append, use"),
        ("refit: new\npreprocessing_fn: a:b", [], "preprocessing_fn"),
        ("refit: new\nfeatures: {a: one_hot(vocabulary(item))}", [], "give it a depth"),
    ]:
        assert message in cli("plan", write("2", text, "other"), *flags, code=2).output
    empty = write("2", "refit: all\nfitted: out\nfilter: price < 0", "other")
    assert "the train split is empty" in cli("run", empty, code=3).output


def test_failed_checks_are_named_and_commit_nothing(cli):
    checks = """checks:
      - price >= 0
      - mean(is_missing(item)) < 0.1
      - count(price) == 2
      - warn: max(price) < 0
    """
    job = write("bad", f'filter: is_missing(item) or item != "free"\n{checks}')
    assert cli("plan", job).stdout.count("FAILED") == 3
    assert cli("run", job, code=4).output.endswith(
        f"the check `price >= 0` failed: 2 rows, the first at {Path.cwd()}/bad.csv, record 1: "
        f"price is -2; the check `mean(is_missing(item)) < 0.1` failed: mean(is_missing(item)) is "
        f"{1 / 3:.12}. Nothing was committed\n"
    )
    assert not [path for path in Path("out").rglob("*") if path.is_file()]
    no_rows = write("1", "filter: price > 9\nchecks: count(item) > 0")
    assert "count(item) is 0" in cli("run", no_rows, code=4).output


def test_a_checks_statistic_is_this_runs_and_a_feature_keeps_its_fit(cli):
    features = FEATURES.replace("}", """, all: 'mean(price, fit="all")'}""")
    cli("run", write("1", features, "first"))
    checks = """checks:
      - mean(price, fit="all") > all
      - price <= max(price, per=item)
      - warn: mean(z) < {{ limit }}
    """
    job = write("2", f"fitted: first\nsplit: {{where: {{val: price > 103}}}}\n{checks}")
    assert "FAILED  mean(z) < 3" in cli("run", job, "--set", "limit=3").stdout
    (partition,) = shardmill.Manifest.read("out").partitions.values()
    assert [(check.passed, list(check.values.values())) for check in partition.checks] == [
        (True, [103, 2]),
        (True, []),
        (False, [pytest.approx(101 / np.std([1, 3, 2]))]),
    ]
    stored = [shardmill.load_transform(name).statistics.keys() for name in ("first", "out")]
    assert stored[0] == stored[1]


@pytest.mark.parametrize(
    ("checks", "message"),
    [
        ("checks: [price]", "line 3: checks[0]: one true or false"),
        ("checks:\n- price > 0\n- warn: prize > 0", "line 5: checks[1]: no column 'prize'"),
        ("checks:\n- warning: price > 0", "did you mean 'warn'"),
        ('checks:\n- lookup(item, {"a": 1}) > 0', "single quotes"),
        ("checks: target_encode(item, price) > 0", "a check cannot fit"),
    ],
)
def test_a_mistake_in_a_check_gets_its_line(cli, checks, message):
    assert message in cli("plan", write("1", checks), code=2).output
