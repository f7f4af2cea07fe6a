import base64
import json

import apache_beam as beam
import numpy as np
import pandas as pd
import pytest
from sklearn.preprocessing import MinMaxScaler, StandardScaler

import shardmill
from shardmill.core.errors import DataError, SpecError
from shardmill.dataset.commit import Destination
from shardmill.dataset.commit.destination import new_run
from shardmill.etl.beam import pipeline
from shardmill.etl.beam.stages import Workers
from shardmill.etl.exchange.shuffle import ShuffleExchange
from shardmill.etl.job import Job
from shardmill.etl.plan import make_plan
from shardmill.etl.tasks import TaskSizes
from shardmill.io.storage.scratch import Scratch
from tests.jobs import read_split, run_job, save_arrays, write_examples

BY_ID = {"by": "id", "fractions": {"train": 0.7, "test": 0.3}}


def read_all(dataset, splits=("train", "test")):
    parts = [read_split(dataset, split).assign(split=split) for split in splits]
    return pd.concat(parts).sort_values("id", ignore_index=True)


@pytest.mark.parametrize("centre", [0, 1e9])
def test_scaling_matches_scikit_learn_on_the_train_rows(tmp_path, centre):
    x = centre + np.random.default_rng(0).uniform(-1, 1, (3000, 4))
    x[:, 3] = centre + 0.1
    source = save_arrays(tmp_path / "raw", 5, x=x, id=np.arange(3000))
    features = {"id": "id", "m": "min_max(x, elementwise=True)", "z": "z_score(x, axis=0)"}
    dataset, _ = run_job(tmp_path / "out", source, split=BY_ID, features=features, workers=2)
    rows = read_all(dataset)
    train = x[rows.split == "train"]
    # scikit-learn multiplies before it subtracts, which at 1e9 costs it some digits.
    np.testing.assert_allclose(rows.m.tolist(), MinMaxScaler().fit(train).transform(x), atol=1e-6)
    expected = StandardScaler().fit(train - centre).transform(x - centre)
    np.testing.assert_allclose(rows.z.tolist(), expected, atol=1e-6)


def test_keyed_job_matches_pandas_and_accounts_for_every_row(tmp_path):
    rng = np.random.default_rng(1)
    raw = pd.DataFrame(
        {
            "id": np.arange(2000),
            "key": rng.choice(list("abcde"), 2000),
            "x": np.where(rng.random(2000) < 0.1, np.nan, rng.normal(size=2000).astype("f4")),
            "label": rng.integers(-1, 3, 2000),
        }
    )
    records = raw.astype(object).where(raw.notna(), None).to_dict("records")
    for shard in range(3):
        write_examples(tmp_path / f"{shard}.tfrecord", records[shard::3])
    dataset, manifest = run_job(
        tmp_path / "out",
        {"files": f"{tmp_path}/*.tfrecord"},
        filter=["label != -1", "id < 1900"],
        split=BY_ID,
        features={"id": "id", "z": "z_score(x, per=key)", "key": "vocabulary(key)"},
    )
    rows, kept = read_all(dataset), raw.query("label != -1 and id < 1900").reset_index(drop=True)
    train = kept[rows.split == "train"]
    by_key = train.groupby("key").x
    expected = (kept.x - kept.key.map(by_key.mean())) / kept.key.map(by_key.std(ddof=0))
    np.testing.assert_allclose(rows.z, expected, atol=1e-6)
    ranked = sorted(train.key.value_counts().items(), key=lambda pair: pair[::-1], reverse=True)
    assert rows.key.tolist() == kept.key.map({k: at for at, (k, _) in enumerate(ranked)}).tolist()
    assert manifest.rows.read == 2000
    assert manifest.rows.filtered == {
        "label != -1": (raw.label == -1).sum(),
        "id < 1900": len(raw.query("label != -1 and id >= 1900")),
    }
    assert manifest.rows.written == rows.split.value_counts().to_dict()
    assert manifest.select("train")[0].missing == {"z": train.x.isna().sum()}


def test_changing_test_rows_changes_no_fitted_value(tmp_path):
    x, key = np.arange(400.0), np.arange(400) % 7
    features = {"id": "id", "a": "z_score(x, per=key)", "b": "min_max(x)", "c": "vocabulary(key)"}

    def fit(name):
        source = save_arrays(tmp_path / "raw", id=np.arange(400), x=x, key=key)
        dataset, manifest = run_job(tmp_path / name, source, split=BY_ID, features=features)
        return dataset, {
            file.name: file.read_bytes() for file in (dataset / manifest.fitted).iterdir()
        }

    dataset, before = fit("first")
    test = read_split(dataset, "test").id
    x[test], key[test] = 1e12, 99
    _, after = fit("second")
    # What later partitions' inputs are compared with. It covers all splits, and feeds no feature.
    assert after.pop("profile.json") != before.pop("profile.json")
    assert after == before and len(after) == 3


def test_inputs_that_come_split_report_unseen_keys(tmp_path):
    write_examples(tmp_path / "a", [{"k": "a", "x": 1.0}, {"k": "a", "x": 3.0}])
    write_examples(tmp_path / "b", [{"k": "b", "x": 1000.0}])
    source = {"files": {"train": tmp_path / "a", "test": tmp_path / "b"}}
    dataset, manifest = run_job(tmp_path / "out", source, features={"z": "z_score(x, per=k)"})
    assert read_split(dataset, "test").z.tolist() == [998]
    assert manifest.select("test")[0].unseen == {"z_score(x, per=k)": 1}


def test_features_are_fitted_after_a_filter_on_a_statistic(tmp_path):
    x = np.r_[np.random.default_rng(0).normal(size=200), 1e6]
    source = save_arrays(tmp_path / "raw", 2, id=np.arange(201), x=x)
    features = {"id": "id", "z": "z_score(x)", "v": "mean((x - mean(x)) ** 2) + mean(id)"}
    dataset, manifest = run_job(tmp_path / "out", source, filter="abs(z) < 4", features=features)
    rows = read_all(dataset, ["train"])
    assert manifest.rows.filtered == {"abs(z) < 4": 1}
    np.testing.assert_allclose(rows.z, (x[:200] - x[:200].mean()) / x[:200].std(), atol=1e-6)
    np.testing.assert_allclose(rows.v, x[:200].var() + 99.5, rtol=1e-6)


def graph_of(tmp_path, source, **spec):
    plan, inputs = make_plan(shardmill.Spec(source=source, output={"path": tmp_path / "x"}, **spec))
    destination = Destination(str(tmp_path / "x"), new_run())
    exchange = ShuffleExchange(Scratch(destination.scratch))
    job = Job(plan, destination, "", exchange, TaskSizes(1 << 20, 1 << 20), 0)
    graph = beam.Pipeline("FnApiRunner")
    pipeline.build(graph | beam.Impulse(), job.stage(inputs), Workers())
    return graph


def stage_names(tmp_path, source, **spec):
    return graph_of(tmp_path, source, **spec).applied_labels


def test_the_graph_grows_with_neither_files_nor_lookup_tables(tmp_path):
    def size(count):
        (folder := tmp_path / f"{count:04}").mkdir()
        (folder / "ids.txt").write_text("\n".join(map(str, range(count * 50))))
        source = save_arrays(folder / "raw", count, id=np.arange(count))
        features = {"id": f"z_score(lookup(id, file='{folder}/ids.txt'))"}
        return graph_of(folder, source, features=features).to_runner_api().ByteSize()

    assert size(300) == pytest.approx(size(2), rel=0.01)


def test_the_graph_depends_on_phases_and_not_on_columns(tmp_path):
    write_examples(tmp_path / "wide", [{f"c{at}": 1.0 for at in range(2000)}])
    source = {"files": tmp_path / "wide"}
    few, many = (
        stage_names(tmp_path, source, features={f"c{at}": f"z_score(c{at})" for at in range(count)})
        for count in (2, 2000)
    )
    assert few == many
    assert len(stage_names(tmp_path, source, features={"c": "z_score(z_score(c0))"})) > len(few)


def test_an_earlier_fit_is_reused_without_a_fit_phase(tmp_path):
    features = {"id": "id", "x": "min_max(x)", "k": "vocabulary(k)"}
    old = save_arrays(tmp_path / "old", id=[0, 1, 2], x=[0.0, 5, 10], k=["a", "b", "b"])
    first, _ = run_job(tmp_path / "first", old, features=features)
    new = save_arrays(tmp_path / "new", id=[3, 4], x=[20, 1], k=["a", "c"])
    for name, given in {"inherited": None, "repeated": features}.items():
        dataset, _ = run_job(tmp_path / name, new, fitted=first, features=given)
        rows = read_all(dataset, ["train"])
        assert (rows.x.round(6).tolist(), rows.k.tolist()) == ([2, 0.1], [1, -1])
    assert not any("Fit" in name for name in stage_names(tmp_path, new, fitted=first))
    with pytest.raises(SpecError, match=r"no statistic for z_score\(id\)"):
        run_job(tmp_path / "other", new, fitted=first, features={"id": "z_score(id)"})


def test_duplicates_stay_unless_asked_and_then_the_first_does(tmp_path):
    ids, values = np.arange(600), np.random.default_rng(0).integers(0, 200, 600)
    source = save_arrays(tmp_path / "raw", 4, id=ids, x=values)
    features = {"id": "id", "mean": "mean(x)"}
    dataset, manifest = run_job(tmp_path / "by", source, deduplicate="x", features=features)
    first = pd.Series(values).drop_duplicates()
    rows = read_all(dataset, ["train"])
    assert rows.id.tolist() == first.index.tolist()
    assert rows["mean"][0] == pytest.approx(first.mean())
    assert manifest.rows.filtered == {"duplicate": 600 - len(first)}

    source = save_arrays(tmp_path / "repeats", 4, x=values)
    assert sorted(read_split(run_job(tmp_path / "all", source)[0], "train").x) == sorted(values)
    dataset, _ = run_job(tmp_path / "whole", source, deduplicate=True)
    assert sorted(read_split(dataset, "train").x) == sorted(first)


def test_downsampling_is_stable_and_weighted_and_leaves_test_alone(tmp_path):
    def sample(name, count):
        label = (np.arange(count) % 10 == 0).astype(int)
        source = save_arrays(tmp_path / f"raw{name}", id=np.arange(count), label=label)
        thinning = {"by": "label", "keep": {0: 0.25}}
        dataset, manifest = run_job(tmp_path / name, source, split=BY_ID, downsample=thinning)
        return read_all(dataset), manifest

    rows, manifest = sample("large", 8000)
    thinned = (rows.split == "train") & (rows.label == 0)
    assert rows.weight.tolist() == np.where(thinned, 4, 1).tolist()
    assert rows.label.sum() == 800
    dropped = manifest.rows.filtered["downsample"]
    assert thinned.sum() / (thinned.sum() + dropped) == pytest.approx(0.25, abs=0.02)
    assert (rows.split == "test").sum() == pytest.approx(2400, rel=0.05)
    assert sample("small", 2000)[0].id.tolist() == rows.id[rows.id < 2000].tolist()


@pytest.fixture
def imperfect(tmp_path):
    rows = [{"id": None if row == 50 else row, "x": float(row)} for row in range(200)]
    write_examples(tmp_path / "a.tfrecord", rows)
    content = bytearray((tmp_path / "a.tfrecord").read_bytes())
    content[-6] ^= 1
    (tmp_path / "a.tfrecord").write_bytes(content)
    return {"files": tmp_path / "a.tfrecord"}


def test_a_bad_record_stops_the_run_with_its_place(tmp_path):
    write_examples(tmp_path / "a.tfrecord", [{"id": 1}, {"id": 2}])
    write_examples(tmp_path / "b.tfrecord", [{"id": 3}, {"id": None}])
    offset = (tmp_path / "a.tfrecord").stat().st_size // 2
    with pytest.raises(
        DataError, match=f"b.tfrecord, record 1 at byte {offset}: missing split key"
    ):
        run_job(tmp_path / "out", {"files": f"{tmp_path}/*.tfrecord"}, split=BY_ID)
    assert not (tmp_path / "out" / "manifest.json").exists()


def test_quarantine_saves_bad_records_and_fits_without_them(tmp_path, imperfect):
    spec = {"split": BY_ID, "on_error": "quarantine", "features": {"id": "id", "m": "mean(x)"}}
    dataset, manifest = run_job(tmp_path / "out", imperfect, **spec)
    rows = read_all(dataset)
    assert set(range(200)) - set(rows.id) == {50, 199}
    assert rows.m[0] == pytest.approx(rows.id[rows.split == "train"].mean())
    assert manifest.rows.rejected == {"bad checksum": 1, "missing split key": 1}
    (file,) = (dataset / "quarantine").iterdir()
    saved = sorted(
        map(json.loads, file.read_text().splitlines()), key=lambda entry: entry["record"]
    )
    assert [entry["record"] for entry in saved] == [50, 199]
    damaged = (tmp_path / "a.tfrecord").read_bytes()[saved[1]["offset"] :]
    assert base64.b64decode(saved[1]["content"]) == damaged
    with pytest.raises(DataError, match="2 of 200 records are bad"):
        run_job(tmp_path / "strict", imperfect, max_bad_share=0.005, **spec)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (
            {"filter": "id > 9"},
            r"train split is empty: 3 rows read, 3 dropped by `id > 9`.*raw/id-",
        ),
        ({"features": {"y": 'cast(id - 1, "uint8")'}}, r"id-000.npy, record 0: .* not fit uint8"),
        (
            {"features": {"y": "mean(id * 2 ** 3 + id * 9000000000000000000)"}},
            "record 2: an integer",
        ),
    ],
)
def test_failures_name_their_cause_and_leave_no_manifest(tmp_path, spec, message):
    with pytest.raises(DataError, match=message):
        run_job(tmp_path / "out", save_arrays(tmp_path / "raw", id=[0, 1, 2]), **spec)
    assert not (tmp_path / "out" / "manifest.json").exists()


def test_reusing_a_fit_does_not_turn_padded_ids_into_numbers(tmp_path):
    (tmp_path / "old.csv").write_text("id,x\n7,1\n8,2\n")
    (tmp_path / "new.csv").write_text("id,x\n007,1\n")
    first, _ = run_job(tmp_path / "first", {"files": tmp_path / "old.csv"})
    with pytest.raises(DataError, match=r"new.csv, record 0.*007"):
        run_job(tmp_path / "second", {"files": tmp_path / "new.csv"}, fitted=first)


def test_a_nan_that_pandas_wrote_inside_a_list_stays_nan(tmp_path):
    frame = pd.DataFrame({"id": [0, 1], "v": [[1.0, np.nan], [2.0, 3.0]]})
    frame.to_parquet(tmp_path / "v.parquet")
    features = {"id": "id", "v": "v - mean(v)"}
    dataset, _ = run_job(tmp_path / "out", {"files": tmp_path / "v.parquet"}, features=features)
    np.testing.assert_array_equal(read_all(dataset, ["train"]).v.tolist(), [[-1, np.nan], [0, 1]])


def test_a_features_dtype_does_not_depend_on_how_it_is_written(tmp_path):
    (tmp_path / "rows.csv").write_text("x,at\n1,2024-01-01\n7,2024-01-02\n")
    features = {
        "number": 'cast(x > 5, "int64")',
        "flag": "x > 5",
        "begins_with_cast": 'cast(x, "float32") > 5',
        "nanoseconds": 'cast(at, "int64")',
        "at": "at",
    }
    _, manifest = run_job(tmp_path / "out", {"files": tmp_path / "rows.csv"}, features=features)
    assert (manifest.times, sorted(manifest.booleans)) == (["at"], ["begins_with_cast", "flag"])
