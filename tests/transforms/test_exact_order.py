"""Order statistics of integers that float64 cannot tell apart, against Python's integers."""

from bisect import bisect_right
from fractions import Fraction
from statistics import median, quantiles

import numpy as np
import pyarrow as pa
import pytest

from shardmill.dataset.fitted import Fitted
from tests.transforms.fitting import compute, fit, rows_of
from tests.transforms.test_operations import OPERATORS

pytestmark = pytest.mark.quick

STEPS = [5, 0, 9, 2, 1, 7, 3, 8, 12]
KINDS = [
    (pa.int64(), 2**62 + 1),
    (pa.int64(), -(2**63)),
    (pa.int64(), 2**63 - 13),
    (pa.uint64(), 2**64 - 13),
    (pa.timestamp("ns", "UTC"), 1_700_000_000_000_000_001),
]


@pytest.fixture(params=KINDS, ids=str)
def column(request):
    kind, start = request.param
    values = [start + step for step in STEPS]
    return values, {"x": pa.array(values, kind), "k": list("aabbababa")}


@pytest.mark.parametrize("symbol", ["==", "!=", "<", "<=", ">", ">="])
@pytest.mark.parametrize("statistic", [min, max, median])
def test_a_comparison_tells_neighbours_apart(column, statistic, symbol):
    (values, data), name, test = column, statistic.__name__, OPERATORS[symbol]
    whole = statistic(map(Fraction, values))
    assert compute(f"x {symbol} {name}(x)", data) == [test(value, whole) for value in values]
    rows = list(zip(data["k"], map(Fraction, values), strict=True))
    own = [statistic(other for key, other in rows if key == k) for k, _ in rows]
    assert compute(f"{name}(x, per=k) {symbol} x", data) == list(map(test, own, values))


def test_quantiles_and_buckets_tell_neighbours_apart(column):
    values, data = column
    cuts = quantiles(map(Fraction, values), n=5, method="inclusive")
    assert compute("x < quantiles(x, 5)[1]", data) == [value < cuts[1] for value in values]
    assert compute("bucketize(x, 5)", data) == [bisect_right(cuts, value) for value in values]
    given = sorted(values)[2::3]
    expected = [bisect_right(given, value) for value in values]
    assert compute(f"bucketize(x, boundaries={given})", data) == expected


def test_a_common_large_value_has_its_own_bucket():
    steps = [0] * 80 + list(range(1, 21))
    buckets = compute("bucketize(x, 4)", {"x": [2**62 + step for step in steps]})
    assert np.bincount(buckets).tolist() == [80, 7, 7, 6]


def test_extremes_keep_their_type_and_are_stored_whole(column, tmp_path):
    values, data = column
    fit({"low": "min(x)", "high": "max(x, per=k, over=[x, x])"}, data).save(str(tmp_path))
    stored = Fitted.load(str(tmp_path))
    found, _ = stored.program.apply(rows_of({"k": ["b", "new"]}), stored.tables)
    assert found.columns["low"].values.tolist() == [min(values)] * 2
    assert found.columns["high"].values.tolist() == [values[2], max(values)]


def test_arithmetic_on_an_extreme_is_exact():
    data = {"x": [2**62 + step for step in STEPS]}
    assert compute("x - min(x)", data) == STEPS
    assert compute("fill_missing(x, max(x))", data, {"x": pa.nulls(1, pa.int64())}) == [2**62 + 12]
    tensors = {"x": np.array([[2**62 + 1, 7], [2**62, 9]])}
    assert compute("max(x, elementwise=True)", tensors)[0] == [2**62 + 1, 9]


def test_an_extreme_of_no_value_is_missing_or_what_unseen_says():
    empty, new = {"x": pa.nulls(1, pa.int64()), "k": ["a"]}, {"k": ["b"]}
    assert compute("max(x)", empty) == compute("max(x, per=k)", empty) == [None]
    assert compute("max(x, per=k, unseen=-1)", empty, new) == [-1]
    assert compute("max(x, per=k, unseen=0.5)", empty, new) == [0.5]
