"""Summaries that are too large to be elements, merged through the exchange."""

import mmap
from collections import Counter

import numpy as np
import pandas as pd
import pytest

from shardmill.core.columns import Column, Texts
from shardmill.etl import statistics_store
from shardmill.etl.exchange import local, shuffle, spills
from shardmill.etl.fit import statistics, summary_blocks
from shardmill.etl.passes import passes
from shardmill.etl.statistics_store import Statistics
from shardmill.transforms.analyzers.grouping import with_fallback
from shardmill.transforms.expressions.table import Table
from tests import stages

pytestmark = pytest.mark.quick

ROWS = 6000


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "token": [f"a long token {number}" for number in rng.zipf(1.2, ROWS) % 3000],
            "number": rng.integers(-2000, 2000, ROWS),
            "kind": rng.choice(["a", "b", "c"], ROWS, p=[0.9, 0.08, 0.02]),
            "x": rng.normal(size=ROWS),
        }
    )


@pytest.fixture(params=[local.LocalExchange, shuffle.ShuffleExchange])
def fit(request, frame, tmp_path, monkeypatch):
    """Gives the job of a feature, and the table of its first analyzer as a frame."""
    monkeypatch.setattr(spills, "READ_BYTES", 1 << 14)
    monkeypatch.setattr(summary_blocks, "_BIN_BITS", 6)
    monkeypatch.setattr(summary_blocks, "_STRETCH_BYTES", 1 << 9)
    monkeypatch.setattr(summary_blocks, "_MERGED_BYTES", 1 << 11)
    monkeypatch.setattr(statistics, "_PART_BYTES", 1 << 11)
    for form in (local, shuffle):
        monkeypatch.setattr(form, "MIN_RANGE_BYTES", 1 << 15)
    frame.to_parquet(tmp_path / "rows.parquet", row_group_size=500)

    def fitted(feature):
        source = {"files": f"{tmp_path}/rows.parquet"}
        job = stages.prepared(tmp_path, request.param, source=source, features={"y": feature})
        (position, sent), *_ = stages.run_pass(job, passes(job.plan)[0])
        assert len(sent.spills) > 1
        return job, job.statistics.all()[position].to_arrow().to_pandas()

    return fitted


def most_frequent(tokens, top_k, min_count=1):
    counts = Counter(tokens)
    ranked = sorted(counts, key=lambda token: (counts[token], str(token)), reverse=True)
    return [token for token in ranked if counts[token] >= min_count][:top_k]


@pytest.mark.parametrize(
    ("column", "top_k", "min_count"), [("token", 400, 1), ("token", 5000, 2), ("number", 50, 1)]
)
def test_a_vocabulary_keeps_the_most_frequent(fit, frame, column, top_k, min_count):
    _, table = fit(f"vocabulary({column}, top_k={top_k}, min_count={min_count})")
    tokens = table.key_0.str.decode("ascii") if column == "token" else table.key_0
    assert list(tokens) == most_frequent(frame[column], top_k, min_count)
    assert list(table["id"]) == list(range(len(table)))


def test_each_key_keeps_its_own_most_frequent(fit, frame):
    _, table = fit("vocabulary(number, top_k=20, per=kind)")
    for kind, rows in frame.groupby("kind"):
        assert list(table.key_1[table.key_0 == kind.encode()]) == most_frequent(rows.number, 20)


def test_moments_are_those_of_pandas(fit, frame):
    _, table = fit("z_score(x, per=number)")
    groups = frame.groupby("number").x
    assert list(table.key_0) == list(groups.groups)
    np.testing.assert_allclose(table["mean"], groups.mean())
    np.testing.assert_allclose(table["var"], groups.var(ddof=0), atol=1e-12)


def test_a_key_may_fill_many_blocks(fit, frame):
    _, table = fit("quantiles(x, 4, per=kind)")
    expected = frame.groupby("kind").x.quantile([0.25, 0.5, 0.75])
    np.testing.assert_allclose(np.concatenate(table["quantiles"]), expected)


def test_a_summary_without_keys_is_sent_too(fit, frame):
    _, table = fit("quantiles(x, 4)")
    np.testing.assert_allclose(table["quantiles"][0], frame.x.quantile([0.25, 0.5, 0.75]))


def test_processes_map_one_copy_of_a_large_table_and_of_what_is_derived(frame, tmp_path):
    frame.to_parquet(tmp_path / "rows.parquet")
    source = {"files": f"{tmp_path}/rows.parquet"}
    job = stages.prepared(tmp_path, source=source, features={"y": "mean(x)"})
    position, means = job.plan.phases[0][0], np.arange(2.0**21)
    job.statistics.end_phase(0, [job.statistics.save({position: Table([], {"mean": means})})])
    first, second = (Statistics(job.plan, job.scratch, "").all()[position] for _ in range(2))
    first.derive("doubled", lambda: 2 * first.values["mean"])
    doubled = second.derive("doubled", pytest.fail)
    np.testing.assert_array_equal(doubled, 2 * means)
    assert is_mapped(doubled)
    assert is_mapped(second.values["mean"])


def test_only_tables_with_the_same_keys_share_an_index(frame, tmp_path, monkeypatch):
    monkeypatch.setattr(statistics_store, "_SHARED_BYTES", 0)
    frame.assign(other=frame.number + 1).to_parquet(tmp_path / "rows.parquet")
    features = {"a": "sum(x, per=number)", "b": "sum(x * 2, per=number)", "c": "sum(x, per=other)"}
    job = stages.prepared(tmp_path, source={"files": f"{tmp_path}/rows.parquet"}, features=features)
    stages.run_pass(job, passes(job.plan)[0])
    tables = job.statistics.all()
    first, second, third = (table.index for table in tables.values())
    assert first is second is not third
    sums = frame.groupby("number").x.transform("sum")
    found = pd.DataFrame(stages.features_of(job, tables))
    np.testing.assert_allclose(found[["a", "b", "c"]], np.outer(sums, [1, 2, 1]), atol=1e-5)


@pytest.mark.parametrize("way", ["ascending", "descending"])
@pytest.mark.parametrize("stem_sizes", [(0, 5), (0, 7, 8)])
def test_text_sorts_as_python_sorts_bytes(way, stem_sizes):
    rng = np.random.default_rng(0)
    stems, letters = [b"a" * size for size in stem_sizes], np.array([0, 1, 97, 128, 255], np.uint8)
    texts = [stem + rng.choice(letters, at % 4).tobytes() for stem in stems for at in range(200)]
    table = Table([], {"place": np.arange(len(texts))})
    places = table.sorted((Column("bytes", Texts.from_list(texts)), way)).values["place"]
    assert [texts[place] for place in places] == sorted(texts, reverse=way == "descending")


def test_a_large_table_with_its_fallback_is_as_if_computed_whole():
    counts, means = np.arange(200_000) % 7, np.arange(200_000.0)
    table = Table([Column("int64", np.arange(200_000))], {"count": counts, "mean": means})
    found = with_fallback(table, table, lambda part: 2 * part.values["mean"], -1)
    np.testing.assert_array_equal(found, [*np.where(counts, 2 * means, -1), -1])


def is_mapped(array):
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array.obj, mmap.mmap)
