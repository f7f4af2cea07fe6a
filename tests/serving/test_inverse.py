import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.preprocessing import StandardScaler

from shardmill import DataError, SpecError

random = np.random.default_rng(0)
DATA = {
    "x": random.gamma(2, size=30),
    "t": random.integers(0, 256, (30, 2, 3), np.uint8),
    "l": [random.normal(size=row % 3) for row in range(30)],
    "k": random.choice([b"a", b"b", b"\xff"], 30),
    "i": random.integers(5, 9, 30),
    "words": ["a b b", ""] * 15,
}


@pytest.mark.parametrize(
    ("expression", "source"),
    [
        ("x", "x"),
        ("z_score(log1p(x))", "x"),
        ("z_score(log(x))", "x"),
        ("exp(min_max(maximum(0, sqrt(x))))", "x"),
        ("min_max(sqrt(x), -1, 5, per=[k, i > 6])", "x"),
        ("robust_scale(x, per=vocabulary(k))", "x"),
        ("(x - mean(x, per=k)) / std(x)", "x"),
        ("1 - 2 / (3 + -x * 0.1)", "x"),
        ("z_score(clip(fill_missing(x, i), 0, 100))", "x"),
        ("z_score(t, axis=1, per=k)", "t"),
        ("min_max(reshape(rescale(t), 6), elementwise=True)", "t"),
        ("z_score(l, per=k)", "l"),
        ("vocabulary(i, per=k)", "i"),
        ("lookup(i, {5: 0.1, 6: 0.2, 7: 0.3, 8: 0.4})", "i"),
    ],
)
def test_a_label_goes_back_to_its_input(make_transform, expression, source):
    transform = make_transform(expression, DATA, labels=["out"])
    values = transform.apply(DATA, labels=True)["out"]
    found = transform.invert("out", values, keys={"k": DATA["k"], "i": DATA["i"]})
    for row, expected in zip(found, DATA[source], strict=True):
        assert_allclose(row, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("expression", "source"),
    [
        ("z_score(t, elementwise=True, per=k)[1, ::-2]", "t[1, ::-2]"),
        ("min_max(log1p(t), axis=1)[-1][2] * 3", "t[-1, 2]"),
        ("z_score(reshape(min_max(t, axis=0), 6), elementwise=True)[2:5]", "reshape(t, 6)[2:5]"),
        ("z_score(x * 0 + 1 + t, per=t > 99)[0]", "(1 + t)[0]"),
        ("z_score(log1p(t)[0], elementwise=True)", "t[0]"),
        ("z_score(l, per=k)[-1:]", "l[-1:]"),
        ("z_score(l, per=l > 0)[::-1][0]", "l[-1]"),
        ("vocabulary(t)[:, 1]", "t[:, 1]"),
    ],
)
def test_a_slice_goes_back_to_that_slice_of_its_input(make_transform, expression, source):
    transform = make_transform({"out": expression, "source": source}, DATA)
    features = transform.apply(DATA)
    found = transform.invert("out", features["out"], keys=DATA)
    for row, expected in zip(found.tolist(), features["source"].tolist(), strict=True):
        assert_allclose(np.array(row, float), np.array(expected, float), atol=1e-3)


def test_predictions_equal_scikit_learn(make_transform):
    transform = make_transform("z_score(x)", DATA)
    predictions = np.float32([[-9], [0.5]])
    oracle = StandardScaler().fit(DATA["x"][:, None])
    expected = oracle.inverse_transform(predictions.astype(float))[:, 0]
    assert_allclose(transform.invert("out", predictions), expected)
    found = transform.invert("out", pa.array([None, 0.5])).to_pylist()
    assert found == [None, pytest.approx(expected[1])]


@pytest.mark.parametrize(
    "expression",
    ["k", "vocabulary(k)", "one_hot(vocabulary(k))", r'lookup(k, ["a", "b", b"\xff"])'],
)
def test_ids_go_back_to_tokens(make_transform, expression):
    transform = make_transform(expression, DATA)
    assert transform.invert("out", transform.apply(DATA)["out"]).tolist() == DATA["k"].tolist()


def test_the_largest_ids_come_back_exactly(make_transform):
    transform = make_transform("vocabulary(x)", {"x": np.uint64([2**64 - 1])})
    assert transform.invert("out", [0]).tolist() == [2**64 - 1]
    transform = make_transform(f"lookup(x, [{2**64 - 1}])", {"x": np.uint64([1])})
    assert transform.invert("out", [0]).tolist() == [2**64 - 1]


def test_an_id_without_a_token_is_missing_or_blank(make_transform):
    features = {"id": "vocabulary(i, oov_buckets=1)", "ids": "vocabulary(tokens(words))"}
    transform = make_transform(features, DATA | {"i": [7] * 30})
    assert transform.invert("id", [0, 1, -1, None]).tolist() == [7, None, None, None]
    assert transform.invert("ids", pa.array([[1, -1, 0]])).to_pylist() == [[b"a", b"", b"b"]]
    with pytest.raises(DataError, match="row 1: an id is not an integer"):
        transform.invert("id", [0, 0.7])


def test_constant_and_unseen_keys(make_transform):
    features = {"range": "min_max(x, per=k)", "z": "z_score(x, per=k)"}
    transform = make_transform(features, {"x": [4, 4], "k": ["a", "a"]})
    keys = {"k": ["a", "new"]}
    assert_array_equal(transform.invert("range", [0.9, 0.5], keys=keys), [4, np.nan])
    assert_array_equal(transform.invert("z", [1, 2], keys=keys), [5, 6])
    with pytest.raises(SpecError, match="input 'k' is needed"):
        transform.invert("z", [1])
    with pytest.raises(DataError, match="1 values, but keys for 2 rows"):
        transform.invert("z", [1], keys=keys)


def test_a_scaled_expression_goes_back_to_that_expression(make_transform):
    transform = make_transform("z_score(x / i)", DATA)
    found = transform.invert("out", transform.apply(DATA)["out"])
    assert_allclose(found, DATA["x"] / DATA["i"], atol=1e-6)


@pytest.mark.parametrize(
    "expression",
    [
        "bucketize(x, 3)",
        "hash_bucket(k, 3)",
        "2 * abs(x)",
        "x + i",
        "x > 1",
        "i in [5]",
        "mean(x)",
        "one_hot(i, 9)[1:]",
        "reshape(z_score(l), [-1, 1])[0]",
        "min_max(bucketize(x, 3))",
        'cast(x, "int64")',
        'lookup(k, {"a": 1, "b": 1})',
    ],
)
def test_what_has_no_inverse_is_refused(make_transform, expression):
    with pytest.raises(SpecError, match=r"'out' cannot be inverted, since .* has no inverse"):
        make_transform(expression, DATA).invert("out", [1])
