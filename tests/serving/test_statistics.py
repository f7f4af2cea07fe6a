import datetime

import numpy as np
from numpy.testing import assert_allclose

DATA = {"x": [1.0, 3.0, 8.0, np.nan], "k": ["b", "b", "a", "a"], "count": [1, 1, 1, 2]}


def test_each_expression_names_its_table(make_transform):
    features = {"a": "z_score(x, per=k)", "b": "min_max(x)", "c": "x - median(x)"}
    statistics = make_transform(
        features, DATA, filter=["x != max(x) + 1"], artifacts={"keys": "vocabulary(k)"}
    ).statistics
    assert statistics.keys() == {
        "z_score(x, per=k)", "z_score(x, per=k) over all keys", "min_max(x)", "median(x)",
        "max(x) in a filter", "keys", "vocabulary(k)",
    }  # fmt: skip
    assert statistics["z_score(x, per=k)"].to_pydict() == {
        "k": ["a", "b"], "count": [1, 2], "skipped": [1, 0], "sum": [8, 4], "min": [8, 1],
        "max": [8, 3], "mean": [8, 2], "var": [0, 1], "std": [0, 1],
    }  # fmt: skip
    assert statistics["keys"].to_pydict() == {"token": ["b", "a"], "id": [0, 1], "count": [2, 2]}
    assert statistics["median(x)"].to_pylist() == [
        {"sampled": 3, "probabilities": [0.5], "quantiles": [3]}
    ]


def test_keys_keep_their_type_and_hide_no_statistic(make_transform):
    data = DATA | {"day": np.array(["2020-01-02"] * 4, "M8[D]"), "raw": [b"\xff"] * 4}
    call = "sum(x, per=[count, day, raw, count % 2])"
    row = make_transform(call, data).statistics[call].to_pylist()[0]
    day = datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC)
    assert list(row.items())[:5] == [
        ("count_key", 1), ("day", day), ("raw", b"\xff"), ("count % 2", 1), ("count", 3)
    ]  # fmt: skip


def test_a_statistic_per_channel_has_only_that_axis(make_transform):
    images = np.random.default_rng(0).normal(size=(5, 2, 2, 3))
    (table,) = make_transform("z_score(x, axis=-1)", {"x": images}).statistics.values()
    assert_allclose(table["std"][0].as_py(), images.std(axis=(0, 1, 2)))
