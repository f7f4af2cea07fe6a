"""Steps that would leak: each leak is shown with pandas, refused, and mended as the error says."""

import numpy as np
import pandas as pd
import pytest

import shardmill
from shardmill.core.errors import SpecError
from shardmill.etl.plan import make_plan
from shardmill.etl.spec_files import open_spec
from tests.jobs import read_split

HALVES = {"train": 0.5, "val": 0.5}
RANDOM = np.random.default_rng(0)
ROWS = 600
# The label `y` is noise, so whatever predicts it is a leak.
EVENTS = pd.DataFrame(
    {
        "n": np.arange(ROWS),
        "user": RANDOM.integers(0, 150, ROWS),
        "shop": RANDOM.integers(0, 2, ROWS),
        "item": RANDOM.integers(0, 20, ROWS),
        "t": pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(ROWS) * 7, "h"),
        "y": RANDOM.normal(size=ROWS),
    }
)
# Each document's label is noise too, and it has 20 parts.
DOCUMENTS = pd.DataFrame(
    {
        "n": np.arange(200),
        "author": np.arange(200) % 20,
        "y": RANDOM.normal(size=200),
        "words": [np.arange(20) + 20 * n for n in range(200)],
    }
)
DAILY = {"group": {"by": "shop", "time": "t", "every": "1d", "columns": {"total": "row_sum(y)"}}}
BY_USER = {"group": {"by": "user", "columns": {"usual": "row_mean(y)", "items": "item"}}}
WORDS = {"files": "documents.parquet", "steps": [{"explode": "words"}]}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    EVENTS.to_parquet("events.parquet")
    DOCUMENTS.to_parquet("documents.parquet")


def events(*steps, **keys):
    return {"files": "events.parquet", "steps": list(steps), **keys}


def job(source, out="out", **spec):
    return {"source": source, "output": {"path": out}, **spec}


def plan(source, **spec):
    with open_spec(job(source, **spec)) as opened:
        return make_plan(opened)[0]


def run(source, append=None, **spec):
    return shardmill.run(job(source, **spec), append=append, workers=1)


def rows(split="train", out="out"):
    return read_split(out, split)


def test_a_label_is_followed_through_the_steps():
    assert EVENTS.groupby("user").y.transform("mean").corr(EVENTS.y) > 0.4
    source = events({"columns": {"target": "y > 0", "doubled": "y * 2"}})
    features = {"target": "target", "usual": "mean(doubled, per=user)"}
    with pytest.raises(SpecError, match=r"label per key.*Use target_encode\(user, doubled\)"):
        run(source, features=features, labels="target")
    run(source, features=features | {"usual": "target_encode(user, doubled)"}, labels="target")
    assert rows().usual.corr(rows().target) < 0.15


def test_a_copy_of_the_label_that_a_step_joins_is_the_label():
    past = {"join": {"past": {"by": "user", "before": "t", "rows": "all"}}}
    source = events(past, {"columns": {"earlier": "row_sum(past.y)"}})
    with pytest.raises(SpecError, match="statistic of a label per key"):
        run(source, features={"y": "y", "x": "mean(earlier, per=user)"}, labels="y")


@pytest.mark.parametrize(
    ("source", "table", "feature"),
    [
        (events(), events(BY_USER), "other.usual"),
        (events({"columns": {"y": "y * 2"}}), events(BY_USER), "other.usual"),
        (events(), {"rows": "all"}, "row_mean(other.y)"),
        (events(), {"rows": "all", "filter": "y > 0"}, "length(other.item)"),
        (events(), events({"filter": "y > 0"}, rows="all"), "length(other.item)"),
        (events(), events({"columns": {"z": "-y"}}, rows="all"), "row_sum(other.z)"),
        (events(), events({"columns": {"t": 't - duration("1ns")'}}, before="t"), "other.y"),
        (
            events(),
            events(
                {"group": {"by": "user", "columns": {"first": "t[0]", "usual": "row_mean(y)"}}},
                before={"t": "first"},
            ),
            "other.usual",
        ),
    ],
)
def test_a_join_to_the_same_files_cannot_give_a_row_its_label(source, table, feature):
    spec = {"join": {"other": {"by": "user", **table}}, "features": {"y": "y", "x": feature}}
    with pytest.raises(SpecError, match=r"features\.x: .*could read its own label"):
        plan(source, labels="y", **spec)


def test_the_same_files_are_known_inside_the_steps_of_any_table():
    pd.DataFrame({"user": range(150)}).to_parquet("users.parquet")
    inner = {"join": {"seen": events(BY_USER, by="user")}}
    spec = {"features": {"y": "y", "x": "usual"}, "labels": "y"}
    with pytest.raises(SpecError, match="could read its own label"):
        plan(events(inner, {"columns": {"usual": "seen.usual"}}), **spec)
    users = {"files": "users.parquet", "steps": [inner], "by": "user"}
    spec["features"]["x"] = "known.seen.usual"
    with pytest.raises(SpecError, match="could read its own label"):
        plan(events(), join={"known": users}, **spec)


def test_a_basket_lists_its_other_items_once_the_labels_are_named():
    features = {"n": "n", "y": "y", "others": "length(basket.item[basket.item != item])"}
    spec = {"join": {"basket": {"by": "user", "rows": "all"}}, "features": features}
    with pytest.raises(SpecError, match="or list the `labels`"):
        run(events(), **spec)
    run(events(), labels="y", **spec)
    sizes = [EVENTS.groupby(keys).n.transform("size") for keys in ("user", ["user", "item"])]
    assert list(rows().sort_values("n").others) == list(sizes[0] - sizes[1])


def test_other_rows_look_back_at_a_period_by_its_end():
    totals = EVENTS.groupby(["shop", EVENTS.t.dt.floor("D")]).y.sum().rename("total").reset_index()
    assert pd.merge_asof(EVENTS, totals.sort_values("t"), on="t", by="shop").corr().y.total > 0.4
    spec = {"features": {"n": "n", "y": "y", "x": "fill_missing(day.total, 0)"}, "labels": "y"}
    for direction in ("as_of", "before"):
        with pytest.raises(SpecError, match=r"write `as_of: \{t: period_end\}`"):
            plan(events(), join={"day": events(DAILY, by="shop", **{direction: "t"})}, **spec)
    run(events(), join={"day": events(DAILY, by="shop", as_of={"t": "period_end"})}, **spec)
    yesterday = zip(EVENTS.shop, EVENTS.t.dt.floor("D") - pd.Timedelta("1D"), strict=True)
    expected = totals.set_index(["shop", "t"]).total.reindex(list(yesterday), fill_value=0)
    np.testing.assert_allclose(rows().sort_values("n").x, expected, atol=1e-6)


@pytest.mark.parametrize(
    "time", ['t + duration("1h")', 't - duration("1h")', "where(total > 0, t, t)"]
)
def test_a_time_computed_from_a_periods_start_is_no_time_to_look_back_by(time):
    EVENTS.to_parquet("other.parquet", compression=None)

    def joined(time, right_time="known"):
        table = events(DAILY, {"columns": {"known": time}}, by="shop", as_of={"t": right_time})
        return {"join": {"day": table | {"files": "other.parquet"}}, "features": {"x": "day.total"}}

    with pytest.raises(SpecError, match=r"write `as_of: \{t: period_end\}`"):
        plan(events(), **joined(time))
    assert plan(events(), **joined(time, "period_end"))
    assert plan(events(), **joined('period_end + duration("2h")'))


def test_a_period_cannot_look_at_its_own_rows_by_a_computed_time():
    def planned(time):
        past = events(by="shop", rows="all", before={"until": "t"})
        features = {"total": "total", "x": "row_sum(past.y)"}
        source = events(DAILY, {"columns": {"until": time}})
        return plan(source, join={"past": past}, features=features, labels="total")

    for time in ('t + duration("12h")', 'period_end - duration("1s")'):
        with pytest.raises(SpecError, match="look back from the period's start"):
            planned(time)
    assert planned('t - duration("1h")')


def test_labels_look_forward_from_the_start_of_a_period():
    spec = {"features": {"y": "day.total"}, "labels": "y"}
    with pytest.raises(SpecError, match=r"write `after: \{t: t\}`"):
        plan(events(), join={"day": events(DAILY, by="shop", after={"t": "period_end"})}, **spec)
    assert plan(events(), join={"day": events(DAILY, by="shop", after={"t": "t"})}, **spec)


def test_the_start_of_a_period_as_a_key_is_the_future():
    spec = {
        "join": {"today": {"by": "t", "rows": "all"}},
        "features": {"x": "row_sum(today.total)"},
    }
    with pytest.raises(SpecError, match=r"the row's own period.*list it under `labels`"):
        plan(events(DAILY), **spec)
    assert plan(events(DAILY), labels="x", **spec)


def test_a_period_cannot_look_at_its_own_rows():
    spec = {"features": {"total": "total", "x": "row_sum(past.y)"}, "labels": "total"}
    past = events(by="shop", rows="all")
    with pytest.raises(SpecError, match="look back from the period's start"):
        plan(events(DAILY), join={"past": past | {"before": {"period_end": "t"}}}, **spec)
    assert plan(events(DAILY), join={"past": past | {"before": "t"}}, **spec)


def test_a_forecast_joins_its_own_periods():
    run(
        events({"filter": "item > 0"}, DAILY),
        join={"past": {"by": "shop", "before": "t", "within": "28d", "rows": "all"}},
        split={"where": {"val": 't >= "2024-06-01"'}},
        features={"usual": "z_score(row_mean(past.total), per=shop)", "total": "total"},
        labels="total",
    )
    firsts = EVENTS[EVENTS.item > 0].groupby("shop").t.min().dt.floor("D")
    assert len(rows()) == (pd.Timestamp("2024-06-01") - firsts).dt.days.sum()


def test_a_churn_table_of_customer_by_month():
    columns = {"visits": "length(n)", "spent": "row_sum(y)"}
    source = events({"group": {"by": "user", "time": "t", "every": "1mo", "columns": columns}})
    joins = {
        "past": {"by": "user", "before": "t", "rows": 3},
        "raw": events(by="user", before={"period_end": "t"}, rows="all"),
        "next": {"by": "user", "after": "t"},
    }
    features = {
        "visits": "visits",
        "lately": "row_sum(past.visits)",
        "ever": "length(raw.n)",
        "churns": "next.visits == 0",
    }
    run(
        source, join=joins, filter="not is_missing(next.visits)", features=features, labels="churns"
    )
    visits = pd.crosstab(EVENTS.user, EVENTS.t.dt.month)
    is_customer = (visits.cumsum(axis=1) > 0).to_numpy()[:, :-1]
    assert rows().churns.sum() == (visits.to_numpy()[:, 1:] == 0)[is_customer].sum()
    assert rows().ever.sum() == visits.cumsum(axis=1).to_numpy()[:, :-1].sum()


def test_the_parts_of_a_row_share_its_split():
    with pytest.raises(SpecError, match=r"parts of one row.*set `split\.by`"):
        run(WORDS, split={"fractions": HALVES})
    run(WORDS, split={"by": "n", "fractions": HALVES})
    assert len(rows("val")) and set(rows().n).isdisjoint(rows("val").n)


@pytest.mark.parametrize("split", [None, {"by": "words"}])
def test_the_parts_of_a_row_share_its_fold(split):
    # With a fold for each part, a document's other parts would give its label away.
    features = {"n": "n", "y": "y * 1", "x": "target_encode(n, y)"}
    run(WORDS, features=features, labels="y", split=split)
    assert (rows().groupby("n").x.nunique() == 1).all()
    assert rows().x.corr(rows().y) < 0.15


def test_the_parts_of_a_row_count_as_one_row_of_their_key():
    with pytest.raises(SpecError, match="train has 10 rows for each key"):
        run(WORDS, features={"y": "y", "x": "mean(y, per=author)"}, labels="y")


def test_the_parts_of_a_row_do_not_give_each_other_its_label():
    spec = {"join": {"past": {"by": "author", "before": "words"}}, "labels": "y"}
    with pytest.raises(SpecError, match="parts of one row match each other"):
        plan(WORDS, features={"y": "y", "x": "past.y"}, **spec)
    assert plan(WORDS, features={"y": "y", "x": "past.words"}, **spec)


def test_steps_move_no_row_of_a_split_by_content():
    spec = {"split": {"fractions": HALVES}, "features": {"n": "n"}}
    run(events(), out="plain", **spec)
    run(events({"columns": {"y": "y * 2", "more": "n + 1"}}), **spec)
    assert set(rows("val").n) == set(rows("val", "plain").n)


def test_a_group_keeps_its_split_when_it_gains_rows():
    EVENTS[:400].to_parquet("fewer.parquet")
    spec = {"split": {"fractions": HALVES}, "features": {"user": "user"}}
    run(events(BY_USER, files="fewer.parquet"), out="fewer", **spec)
    run(events(BY_USER), **spec)
    assert set() < set(rows("val", "fewer").user) <= set(rows("val").user)


def test_a_group_of_files_in_splits_needs_a_split():
    EVENTS[:400].to_parquet("train.parquet")
    EVENTS[400:].to_parquet("val.parquet")
    source = events(BY_USER, files={"train": "train.parquet", "val": "val.parquet"})
    with pytest.raises(SpecError, match="give the spec a `split`"):
        run(source)
    written = run(source, split={"fractions": HALVES}).rows.written
    assert written["val"] and sum(written.values()) == EVENTS.user.nunique()


def test_a_grouped_source_cannot_be_appended_but_a_grouped_table_can():
    with pytest.raises(SpecError, match=r"cannot be appended.*without --append"):
        run(events(BY_USER), "1")
    for day in (1, 2):
        pd.DataFrame({"user": [day]}).to_parquet(f"{day}.parquet")
        join, features = (
            {"seen": events(BY_USER, by="user")},
            {"user": "user", "x": "seen.usual * 1"},
        )
        run({"files": f"{day}.parquet"}, str(day), join=join, features=features)
    expected = EVENTS.groupby("user").y.mean()[[1, 2]]
    np.testing.assert_allclose(rows().sort_values("user").x, expected, rtol=1e-6)


def test_a_daily_forecast_of_joined_sales_is_accepted():
    pd.DataFrame({"item": range(20), "category": "a", "price": 2.5}).to_parquet("products.parquet")
    columns = {"sales": "row_sum(revenue)", "baskets": "row_distinct(user)"}
    source = events(
        {"filter": "n > 0"},
        {"join": {"product": {"files": "products.parquet", "by": "item"}}},
        {"columns": {"revenue": "product.price * n", "category": "product.category"}},
        {"group": {"by": ["shop", "category"], "time": "t", "every": "1d", "columns": columns}},
    )
    past = {"by": ["shop", "category"], "before": "t", "within": "28d", "rows": "all"}
    features = {"last_week": "past.sales[-7]", "usual": "row_mean(past.sales)", "sales": "sales"}
    planned = plan(source, join={"past": past}, features=features, labels="sales")
    assert {column.name for column in planned.origins["past.sales"].values} == {"price", "n"}
