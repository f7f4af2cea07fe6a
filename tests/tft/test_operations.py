"""Our operations beside real TFT's, on the same rows. See docs/coming-from-tft.md."""

import numpy as np
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit

import shardmill
from tests.tft.operations import DIFFERENT, LISTED, SAME, TRAIN_ROWS, table

TRAIN, LATER = slice(TRAIN_ROWS), slice(TRAIN_ROWS, None)
X = table()["x"].to_numpy().astype(np.float64)


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    folder, expressions = tmp_path_factory.mktemp("ours"), [*SAME, *DIFFERENT]
    pq.write_table(table()[TRAIN], folder / "train.parquet")
    (folder / "listed.txt").write_text("\n".join(LISTED))
    spec = shardmill.Spec(
        source={"files": "train.parquet"},
        features={f"f{at}": expression for at, expression in enumerate(expressions)},
        output={"path": "out"},
    )
    shardmill.run(spec.relative_to(str(folder)))
    features = shardmill.load_transform(folder / "out").apply(table()).to_pydict()
    return {expression: features[f"f{at}"] for at, expression in enumerate(expressions)}


@pytest.fixture(scope="module")
def both(ours, under_tft):
    theirs = under_tft("operations")
    return lambda expression: (ours[expression], theirs[expression])


@pytest.mark.parametrize("expression", SAME)
def test_same_as_tft(both, expression):
    ours, theirs = both(expression)
    assert [np.shape(row) for row in ours] == [np.shape(row) for row in theirs]
    assert_allclose(np.hstack(ours), np.hstack(theirs), rtol=1e-5, atol=1e-5)


def test_min_max_shifts_a_constant_column_where_tft_takes_a_sigmoid(both):
    ours, theirs = both("min_max(flat)")
    assert (ours[0], ours[-1]) == (3 - 3, 5 - 3)
    assert_allclose([theirs[0], theirs[-1]], expit([3, 5]), rtol=1e-6)


def test_min_max_gives_a_constant_key_the_midpoint_where_tft_takes_a_sigmoid(both):
    ours, theirs = both("min_max(flat, per=key)")
    assert set(ours) == {0.5}
    assert_allclose([theirs[0], theirs[-1]], expit([3, 5]), rtol=1e-6)


def test_min_max_gives_an_unseen_key_the_midpoint_where_tft_takes_a_sigmoid(both):
    ours, theirs = both("min_max(x, per=new_key)")
    assert_allclose(ours[TRAIN], theirs[TRAIN], atol=1e-6)
    assert set(ours[LATER]) == {0.5}
    assert_allclose(theirs[LATER], expit(X[LATER]), atol=1e-6)


def test_z_score_scales_an_unseen_key_globally_where_tft_leaves_it_unscaled(both):
    ours, theirs = both("z_score(x, per=new_key)")
    assert_allclose(ours[TRAIN], theirs[TRAIN], atol=1e-5)
    assert_allclose(ours[LATER], (X[LATER] - X[TRAIN].mean()) / X[TRAIN].std(), rtol=1e-6)
    assert_array_equal(theirs[LATER], X[LATER])


def test_bucketize_uses_global_boundaries_for_an_unseen_key_where_tft_gives_minus_one(both):
    ours, theirs = both("bucketize(x, 2, per=new_key)")
    assert_array_equal(ours[LATER], X[LATER] >= np.median(X[TRAIN]))
    assert set(theirs[LATER]) == {-1}


def test_two_buckets_per_key_are_halves_where_tfts_are_uneven(both):
    ours, theirs = both("bucketize(x, 2, per=new_key)")
    train = table()[TRAIN].to_pandas()
    assert_array_equal(ours[TRAIN], train.x >= train.groupby("key").x.transform("median"))
    assert train.assign(upper=theirs[TRAIN]).groupby("key").upper.mean().max() > 0.7


def test_nan_and_infinity_are_left_out_where_tft_takes_them_in(both):
    ours, theirs = both("min(holes)")
    assert ours[0] == 1
    assert np.isnan(theirs[0])
    assert [side[0] for side in both("max(spikes)")] == [3, np.inf]
    assert [side[0] for side in both("count(holes)")] == [TRAIN_ROWS * 2 // 3, TRAIN_ROWS]


def test_the_variance_of_large_integers_is_exact_where_tft_rounds_them_to_float32(both):
    ours, theirs = both("var(large)")
    assert ours[0] == np.var([0, 3, 6])
    assert theirs[0] != pytest.approx(ours[0], rel=0.5)


def test_quantiles_are_interpolated_where_tft_picks_a_value_next_to_them(both):
    ours, theirs = both("quantiles(x, 3)")
    assert_allclose(ours[0], np.quantile(X[TRAIN], [1 / 3, 2 / 3]), rtol=1e-6)
    assert set(theirs[0]) <= set(X[TRAIN])
    assert not set(ours[0]) & set(X[TRAIN])
    ranks = np.searchsorted(np.sort(X[TRAIN]), [ours[0], theirs[0]])
    assert np.abs(ranks[0] - ranks[1]).max() <= 1


def test_empty_and_newline_tokens_get_ids_where_tft_drops_them(both):
    ours, theirs = both("vocabulary(odd)")
    assert sorted(ours[:5]) == [0, 1, 2, 3, 4]
    assert theirs[:5] == [-1, -1, -1, 0, 1]
