"""The guards against leaks follow labels through a `preprocessing_fn`."""

import pytest
from numpy.testing import assert_allclose

pytestmark = pytest.mark.slow


def test_a_statistic_of_a_label_needs_many_rows_for_each_key(under_tft):
    results = under_tft("labels")
    assert "the output x uses a statistic of a label per key" in results["by user"]
    assert "train has 3 rows for each key" in results["by user"]
    expected = results["rows"].groupby("shop").y.mean()
    assert_allclose(sorted(set(results["means"])), sorted(expected), rtol=1e-4)


def test_only_a_forecast_scales_its_labels_history_per_key(under_tft):
    results = under_tft("labels")
    assert "train has 3 rows for each key" in results["history"]
    assert results["forecast"] == {"train": 500, "val": 100}


def test_a_join_cannot_give_an_output_what_the_label_reads(under_tft):
    results = under_tft("labels")
    for job in ("joined label", "reused"):
        assert "a row could read its own label: join.same reads y" in results[job]
    assert results["joined other"] == {"train": 600}


def test_only_an_output_that_is_a_time_column_is_a_time(under_tft):
    assert under_tft("labels")["by shop"].times == ["at"]
