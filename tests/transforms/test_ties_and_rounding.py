"""Scalers and buckets on values that are equal, or equal but for rounding."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.preprocessing import StandardScaler

from shardmill.core.schema import ColumnType
from shardmill.dataset.fitted import Fitted
from shardmill.serving.served import Served
from shardmill.serving.transform import Transform
from shardmill.transforms.analyzers.grouping import Grouping
from shardmill.transforms.analyzers.quantiles import bucketize, fit_quantiles
from shardmill.transforms.expressions.builder import Builder
from tests.transforms.fitting import compute, fit, precisely

pytestmark = pytest.mark.quick

QUANTITIES = np.random.default_rng(0).integers(1, 1000, 3000)
SALES = {"total": (QUANTITIES * 1.99).round(2), "qty": QUANTITIES, "shop": QUANTITIES % 3}
DEARER = {"total": np.array([20.9]), "qty": np.array([10]), "shop": np.array([1])}


def in_dtype(data, dtype):
    return data | {"total": data["total"].astype(dtype)}


def test_a_price_that_is_constant_up_to_rounding_equals_scikit_learn():
    prices = (SALES["total"] / SALES["qty"])[:, None]
    assert len(np.unique(prices)) > 1
    oracle = StandardScaler().fit(prices)
    found = precisely("z_score(total / qty)", SALES)
    assert_allclose(found, oracle.transform(prices)[:, 0], atol=1e-12)
    assert_allclose(precisely("z_score(total / qty)", SALES, DEARER), oracle.transform([[2.09]])[0])


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize(
    "expression",
    [
        "z_score(total / qty)",
        "z_score(total / qty - 1, per=shop)",
        "z_score(stack(total / qty, qty), elementwise=True)[0]",
        'z_score(cast(total / qty, "float32"))',
        "z_score(total / qty, over=[total / qty, total * 3 / qty / 3])",
        "min_max(total / qty)",
        "min_max(total / qty * 100) / 100",
        "robust_scale(total / qty, quantile_range=[0, 1])",
        "robust_scale(total / qty, per=shop)",
    ],
)
def test_no_scaler_magnifies_rounding(expression, dtype):
    train, test = in_dtype(SALES, dtype), in_dtype(DEARER, dtype)
    assert_allclose(precisely(expression, train), 0, atol=1e-5)
    assert_allclose(precisely(expression, train, test), 0.1, atol=1e-5)


def test_a_key_that_is_constant_up_to_rounding_gives_the_midpoint():
    assert set(compute("min_max(total / qty, per=shop)", SALES)) == {0.5}


@pytest.mark.parametrize(
    ("x", "values"),
    [
        ("x", 1e9 + np.linspace(0, 1, 100_000)),
        ("x", np.linspace(0, 1e-30, 100)),
        ("x", np.linspace(1000, 1000.01, 100, dtype=np.float32)),
        ("x", 10**15 + np.arange(100)),
        ("x + 1.7e9", np.arange(100, dtype=np.float32)),
    ],
)
def test_a_small_real_spread_is_scaled(x, values):
    assert precisely(f"z_score({x})", {"x": values}).std() == pytest.approx(1)


def test_a_stored_scaler_without_an_allowance_for_rounding_keeps_its_values():
    fitted = fit("z_score(total / qty)", SALES)
    for node in fitted.program.graph.nodes:
        node.options.pop("rounding", None)
    assert Transform(Served(fitted)).apply(DEARER)["out"][0] > 1e14


def sizes_of(values, buckets):
    return np.bincount(compute(f"bucketize(x, {buckets})", {"x": np.array(values)})).tolist()


@pytest.mark.parametrize(
    ("values", "buckets", "sizes"),
    [
        ([0] * 80 + [*range(1, 21)], 4, [80, 7, 6, 7]),
        ([0] * 80 + [*range(1, 21)], 2, [80, 20]),
        ([0] * 30 + [*range(1, 70)], 4, [30, 23, 23, 23]),
        ([*range(21)] + [50] * 80, 4, [7, 7, 7, 80]),
        ([*range(-10, 0)] + [0] * 70 + [*range(1, 21)], 4, [10, 70, 10, 10]),
        ([-1] + [0] * 70 + [*range(1, 21)], 4, [1, 70, 10, 10]),
        ([*range(-20, 0)] + [0] * 70 + [1], 4, [10, 10, 70, 1]),
        ([0] * 40 + [*range(1, 21)] + [99] * 40, 4, [40, 10, 10, 40]),
        ([0] * 80 + [1] * 10 + [*range(2, 12)], 4, [80, 10, 5, 5]),
        ([*range(-5, 0)] + [0] * 80 + [*range(1, 16)], 2, [85, 15]),
        ([0] * 99 + [1], 10, [99, 1]),
        ([0.3, 0.1 + 0.2] * 40 + [1, 2, 3], 4, [80, 1, 1, 1]),
        ([0.3, 0.1 + 0.2] * 40, 4, [0, 0, 0, 80]),
    ],
)
def test_a_value_that_fills_a_bucket_has_its_own(values, buckets, sizes):
    assert sorted(sizes_of(values, buckets)) == sorted(sizes)


@pytest.mark.parametrize("buckets", [3, 4, 10])
def test_buckets_rise_and_are_all_used_for_each_key_and_position(buckets):
    random = np.random.default_rng(buckets)
    keys = np.repeat(np.arange(40), 100)
    x = random.integers(0, 2 + keys[:, None], (4000, 2)).astype(float)
    common = random.integers(0, 2 + np.arange(40)[:, None], (40, 2))[keys]
    x = np.where(random.random(x.shape) < 0.6, common, x)
    x[keys == 5, 1] = np.nan
    data = {"x": x, "k": keys}
    found = np.array(compute(f"bucketize(x, {buckets}, per=k, elementwise=True)", data))
    for key, position in set(np.ndindex(40, 2)) - {(5, 1)}:
        values, ids, tie = (array[keys == key, position] for array in (x, found, common))
        assert (np.diff(ids[values.argsort()]) >= 0).all()
        assert_array_equal(np.unique(ids), np.arange(min(buckets, len(set(values)))))
        assert_array_equal(ids == ids[values == tie][0], values == tie)


def test_ties_leave_quantiles_as_numpy_has_them_and_buckets_are_stored(tmp_path):
    x = np.array([0] * 80 + [1] * 20)
    fit({"q": "quantiles(x, 4)", "b": "bucketize(x, 4)"}, {"x": x}).save(str(tmp_path))
    found = Transform(Served(Fitted.load(str(tmp_path)))).apply({"x": [-1, 0, 1, 9]})
    assert_array_equal(found["q"][0], np.quantile(x, [0.25, 0.5, 0.75]))
    assert found["b"].tolist() == [0, 0, 1, 1]


def test_a_reused_fit_whose_buckets_are_plain_quantiles_keeps_them():
    build = Builder({"x": ColumnType("int64")}, list)
    x = build.input("x")
    plain = fit_quantiles(build, x, [0.5], Grouping(), is_exact=False)
    stored = build.op("bucket", x, *plain, unseen="global")
    again = Builder(build.schema, list)
    again.earlier = build.graph
    edited = bucketize(again, again.input("x"), 2)
    assert again.graph.digests[edited.position] == build.graph.digests[stored.position]


@pytest.mark.parametrize("scaler", ["z_score", "min_max", "robust_scale"])
def test_a_scaler_of_constant_values_is_inverted(scaler):
    transform = Transform(Served(fit(f"{scaler}(total / qty)", in_dtype(SALES, "float32"))))
    assert_allclose(transform.invert("out", [0.0, 0.1]), [1.99, 2.09], atol=1e-6)
