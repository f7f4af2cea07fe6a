"""A cardinality is one more than the highest id that the feature can hold."""

import numpy as np
import pytest

from shardmill.serving.served import Served
from shardmill.serving.transform import Transform
from tests.transforms.fitting import fit

pytestmark = pytest.mark.quick

TRAIN = {
    "k": ["a", "b", "c", "c"],
    "n": [1, 1, 2, 3],
    "x": [0.0, 1.0, 2.0, 3.0],
    "ks": [["a"], ["a", "b"], ["d", "e"], []],
}
# Every token, many unseen ones, and a missing value: together they reach every id.
WORDS = [*"abcde", *(f"new{number}" for number in range(58)), None]
SERVED = {
    "k": WORDS * 4,
    "n": np.repeat([1, 2, 3, 4], 64),
    "x": np.linspace(-1, 4, 256),
    "ks": [[word] * 2 if word else [] for word in WORDS] * 4,
}


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("vocabulary(k)", 3),
        ("vocabulary(k, top_k=2, oov_buckets=3, reserve=2)", 7),
        ("vocabulary(k, min_count=9, oov_buckets=2, reserve=1)", 3),
        ("vocabulary(k, per=n, oov_buckets=2)", 4),
        ("vocabulary(k, over=[k, ks])", 5),
        ("hash_bucket(k, 7)", 7),
        ("cross(k, n, num_buckets=5)", 5),
        ("bucketize(x, 4)", 4),
        ("bucketize(x, 2, per=k, unseen=2)", 3),
        ("bucketize(x, boundaries=[1, 2])", 3),
        ('lookup(k, ["b", "a"])', 2),
        ('lookup(k, {"a": 4}, default=6)', 7),
        ("fill_missing(vocabulary(k), 8)", 9),
        ("vocabulary(k) if x > 1 else bucketize(x, boundaries=[-5, -4, -3, -2])", 5),
        ('cast(vocabulary(k) + 1, "int32")', 4),
        ("clip(hash_bucket(k, 9), 1, 4)", 5),
        ("vocabulary(ks, reserve=1)[:1]", 5),
        ("reshape(hash_bucket(k, 7), [1, 1])[0]", 7),
        ("pad(vocabulary(ks, reserve=1), 3)", 5),
        ("pad(vocabulary(ks), 3, value=7)[-1:]", 8),
        ("vocabulary(ks)[-1]", 4),
        ("concat(9, vocabulary(ks), hash_bucket(k, 2))", 10),
        ("concat(pad(vocabulary(ks), 2, 0), pad(hash_bucket(ks, 6), 2, 0))", 6),
        ("stack(vocabulary(k), bucketize(x, 2), hash_bucket(k, 5))", [3, 2, 5]),
        ("stack(vocabulary(k), bucketize(x, 2), hash_bucket(k, 5))[1:] + 1", [3, 6]),
        ("stack(vocabulary(k), bucketize(x, 2))[1]", 2),
        ("fill_missing(stack(vocabulary(k), hash_bucket(k, 5)), 3)", [4, 5]),
        ("concat(stack(vocabulary(k), bucketize(x, 2)), pad(vocabulary(ks), 2, 0))", [3, 2, 4, 4]),
        ("concat(stack(vocabulary(k), hash_bucket(k, 5)), vocabulary(ks))", 5),
    ],
)
def test_it_is_the_size_that_the_ids_need(expression, expected):
    transform = Transform(Served(fit(expression, TRAIN)))
    assert transform.cardinalities == {"out": expected}
    rows = [row for row in transform.apply(SERVED)["out"].tolist() if row is not None]
    if isinstance(expected, list):
        highest = np.array([row for row in rows if None not in row]).max(axis=0)
    else:
        highest = max(item for row in rows for item in np.ravel(row) if item is not None)
    assert (highest + 1).tolist() == expected


@pytest.mark.parametrize(
    "expression",
    [
        "n",
        "3",
        "k in ['a']",
        "count(x, per=k)",
        "one_hot(vocabulary(k))",
        "vocabulary(k) + n",
        "fill_missing(vocabulary(k), n)",
        "fill_missing(vocabulary(k), 0.5)",
        'lookup(k, {"a": 0.5})',
        'lookup(k, {"a": -4})',
        "stack(vocabulary(k), n)",
        "length(vocabulary(ks))",
    ],
)
def test_other_features_have_none(expression):
    assert Transform(Served(fit(expression, TRAIN))).cardinalities == {}
