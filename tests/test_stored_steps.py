"""A dataset with steps, joins and a grown fit, as d3dfb5e wrote it, stays usable."""

import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import shardmill
import shardmill.serving
from tests.jobs import read_split

FIXTURE = Path(__file__).parent / "fixtures" / "format-3-steps"
DATASET = FIXTURE / "dataset"
DAYS = pd.concat(pd.read_csv(FIXTURE / f"day-{day}.csv") for day in "123").set_index("id")
DAYS = DAYS.assign(at=pd.to_datetime(DAYS["at"]).dt.as_unit("ns"))
WEIGHTS = pd.read_csv(FIXTURE / "items.csv").set_index("item").weight
FITTED_ON = DAYS.loc[read_split(DATASET, "train").query("id < 200").id]
SERVED = ["total", "is_most", "above_least", "user_top", "words", "item", "weight", "spent"]


def written(dataset):
    return pd.concat(read_split(dataset, split) for split in ("train", "val")).set_index("id")


def request(ids):
    rows = DAYS.loc[ids].reset_index()
    past = [
        DAYS.price[(DAYS.user == user) & (DAYS["at"] < time)].tolist()
        for user, time in zip(rows.user, rows["at"], strict=True)
    ]
    return rows.assign(**{"product.weight": rows.item.map(WEIGHTS).fillna(0), "past.price": past})


def assert_served(features, stored, names):
    stored = stored.assign(weight=np.frombuffer(b"".join(stored.weight)))  # float64 is stored raw.
    for name in names:
        np.testing.assert_allclose(
            np.stack(features[name]), np.stack(stored[name]), rtol=1e-6, err_msg=name
        )


def test_it_opens_whole():
    manifest = shardmill.Manifest.read(DATASET)
    assert (manifest.times, manifest.booleans) == (["at"], ["is_dear", "whole", "is_most"])
    ids = shardmill.read(DATASET, "train")["id"].to_pylist()
    assert sorted(ids) == sorted(read_split(DATASET, "train").id)


@pytest.mark.parametrize("day", [1, 2])
def test_each_partitions_fit_serves_its_stored_features(day):
    fit = shardmill.Manifest.read(DATASET).partitions[str(day)].fit
    stored = read_split(DATASET, "val").query(f"id // 100 == {day}")
    features = shardmill.load_transform(DATASET / fit).apply(request(stored.id))
    assert_served(features, stored, [*SERVED, "user_rate"])


def test_its_keras_model_predicts_the_stored_features():
    assert shardmill.serving.TransformLayer  # Importing it registers the layer.
    model = keras.saving.load_model(FIXTURE / "model.keras")
    stored = read_split(DATASET, "val").query("id >= 200")
    rows = request(stored.id)
    raw = {name: tf.constant(rows[name]) for name in ("id", "price", "quantity")}
    raw |= {name: tf.constant(rows[name].tolist()) for name in ("user", "item", "note")}
    raw["at"] = tf.constant(stored["at"])
    raw["product.weight"] = tf.ragged.constant([[x] for x in rows["product.weight"]], tf.float64)
    raw["past.price"] = tf.ragged.constant(rows["past.price"].tolist(), tf.float64)
    assert_served(model(raw), stored, [*SERVED, "user_rate"])


def test_its_readers_state_resumes():
    saved = json.loads((FIXTURE / "batches.json").read_text())
    batches = shardmill.batches(DATASET, "train", batch_size=8, shuffle=True, seed=3)
    batches.load_state_dict(saved["state"])
    assert [row for batch in batches for row in batch["id"].tolist()] == saved["ids_after"]


def test_it_accepts_an_append_that_moves_no_id(tmp_path):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    manifest = shardmill.run(tmp_path / "job.yaml", variables={"day": "3"}, append="3", workers=1)
    assert manifest.times == ["at"]
    rows = DAYS[DAYS.price > 0]
    stored = written(tmp_path / "dataset").loc[rows.index]
    total, fitted_total = rows.price * rows.quantity, FITTED_ON.price * FITTED_ON.quantity
    scaled = (total - fitted_total.mean()) / fitted_total.std(ddof=0)
    np.testing.assert_allclose(stored.total, scaled, atol=1e-6)
    np.testing.assert_array_equal(stored.is_most, rows.quantity == FITTED_ON.quantity.max())
    np.testing.assert_allclose(stored.above_least, rows.price - FITTED_ON.price.min(), rtol=1e-6)
    assert stored.item[rows.item.isin(FITTED_ON.item)].groupby(rows.item).nunique().max() == 1
    # The grown fit still serves the first day's tokens, and pads as it did.
    first = written(DATASET).loc[FITTED_ON.index]
    features = shardmill.load_transform(tmp_path / "dataset").apply(request(first.index))
    assert_served(features, first, SERVED)
