"""However the rows are cut, and in whatever order the parts meet, a statistic is the same."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from shardmill.dataset.fitted import Fitted
from shardmill.transforms.analyzers.summaries import BUCKETS, by_bucket
from shardmill.transforms.expressions import registry
from shardmill.transforms.expressions.analyzer import Accumulator
from shardmill.transforms.expressions.table import Table
from tests.transforms.fitting import fit, rows_of

pytestmark = pytest.mark.quick

random = np.random.default_rng(4)
SIZE = 120


def some(*choices):
    return [choices[place] for place in random.integers(0, len(choices), SIZE)]


DATA = rows_of(
    {
        "x": some(None, np.nan, np.inf, *random.normal(1e6, 3, 9)),
        "t": np.array(some([np.nan, 1], *random.normal(size=(5, 2)))),
        "l": some(None, [], [1.0, np.nan], [4.0, -2.0]),
        "ks": some(None, ["a", "b"], ["b", "b"]),
        "k": some(None, b"", b"\xff", b"a", b"b"),
        "i": some(*range(12)),
    }
)
EXPRESSIONS = [
    *(
        f"{name}({arguments})"
        for name in ("mean", "median")
        for arguments in (
            "x",
            "x, per=[k, i]",
            "t, elementwise=True, per=k",
            "l, per=ks",
            "l, per=x",
        )
    ),
    "bucketize(i, 5, per=k)",
    "max(i)",
    "min(i, per=ks)",
    "target_encode(k, x)",
    "vocabulary(k)",
    "vocabulary(i, top_k=5, min_count=9)",
    "vocabulary(ks, per=i, top_k=1)",
]
WHOLE = fit({text: text for text in EXPRESSIONS}, DATA, deduplicate=True)


def fit_in_parts(whole, rows, batch_of_row, shuffle):
    """As a job does: workers merge their batches, and each bucket of keys is merged by itself."""
    program, tables = whole.program, {}
    batches = [rows.keep(batch_of_row == batch) for batch in range(batch_of_row.max() + 2)]
    for phase in program.phases():
        summaries = [program.summarise(batch, phase, tables) for batch in batches]
        for position in phase:
            analyzer, buckets = program.graph[position].analyzer, {}
            shuffle(summaries)
            for share in (summaries[::2], summaries[1::2]):
                worker = Accumulator(analyzer)
                for summary in share:
                    worker.add(summary[position])
                for bucket, part in by_bucket(worker.total(), BUCKETS):
                    merged = buckets.setdefault(bucket, Accumulator(analyzer))
                    merged.add(pickle.loads(pickle.dumps(part)))
            parts = [analyzer.conclude(bucket.total()) for bucket in buckets.values()]
            shuffle(parts)
            tables[position] = analyzer.arrange(Table.concatenate(parts))
    return tables


def assert_same_tables(found, expected, rtol):
    assert found.keys() == expected.keys()
    for position, table in expected.items():
        for key, expected in zip(found[position].keys, table.keys, strict=True):
            assert_array_equal(key.to_arrow().to_pylist(), expected.to_arrow().to_pylist())
        for name, values in table.values.items():
            assert found[position].values[name].dtype == values.dtype
            assert_allclose(found[position].values[name], values, rtol, rtol)


def test_every_analyzer_is_covered():
    assert {WHOLE.program.graph[at].op for at in WHOLE.tables} == registry.ANALYZERS.keys()


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.integers(1, 8), st.integers(0, 2**32))
def test_any_cut_and_any_order_give_the_same_statistics(batches, seed):
    generator = np.random.default_rng(seed)
    tables = fit_in_parts(WHOLE, DATA, generator.integers(0, batches, SIZE), generator.shuffle)
    assert_same_tables(tables, WHOLE.tables, 1e-9)


@pytest.mark.parametrize("rows", [SIZE, 0])
def test_saving_changes_no_bit(tmp_path, rows):
    fitted = fit({text: text for text in EXPRESSIONS}, DATA.keep(np.arange(SIZE) < rows))
    fitted.save(str(tmp_path))
    assert_same_tables(Fitted.load(str(tmp_path)).tables, fitted.tables, 0)


def test_sampled_quantiles_keep_their_rank_error_and_ignore_the_order():
    size = 400_000
    ranks, keys = np.arange(size), np.arange(size) % 3  # Sorted input is the hard case.
    rows = rows_of({"x": ranks, "k": keys})
    whole = fit("quantiles(x, 100, per=k)", rows)
    by_key, overall = (table.values for table in whole.tables.values())
    assert (by_key["count"].tolist(), overall["count"].tolist()) == ([2**14] * 3, [2**17])
    assert np.abs(overall["quantiles"] / size - np.arange(1, 100) / 100).max() < 0.0054
    assert np.abs(by_key["quantiles"] / size - np.arange(1, 100) / 100).max() < 0.016
    tables = fit_in_parts(whole, rows, ranks // 70_000, random.shuffle)
    assert_same_tables(tables, whole.tables, 0)


def test_rare_values_of_one_position_are_not_crowded_out_by_another():
    values = np.stack([np.arange(100_000.0), np.full(100_000, np.nan)], axis=1)
    values[:3, 1] = [1, 2, 6]
    rows = rows_of({"x": values})
    whole = fit("median(x, elementwise=True)", rows)
    (table,) = whole.tables.values()
    assert table.values["count"].tolist() == [[2**14, 3]]
    assert table.values["quantiles"][0, 1] == 2
    tables = fit_in_parts(whole, rows, np.arange(100_000) % 5, random.shuffle)
    assert_same_tables(tables, whole.tables, 0)
