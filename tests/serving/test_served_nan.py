"""A dense input has no other way to say that a value is missing than NaN."""

from dataclasses import replace
from math import nan

import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
from numpy.testing import assert_array_equal

import shardmill
from shardmill import DataError
from tests.jobs import read_split, run_job
from tests.serving.test_export import example
from tests.transforms.fitting import fit

DATA = {"x": [1.0, None, 3.0], "n": [1, None, 3], "k": ["a", None, "a"], "v": np.ones((3, 2))}
FEATURES = {"filled": "fill_missing(z_score(x), 0)", "gap": "is_missing(x)"}
EXPECTED = {"filled": [0, 1], "gap": [1, 0]}


@pytest.fixture
def make(tmp_path):
    def make(features, nan_inputs=frozenset()):
        replace(fit(features, DATA), nan_inputs=nan_inputs).save(str(tmp_path / "fit"))
        return shardmill.load_transform(tmp_path / "fit")

    return make


def plain(features):
    return {name: np.asarray(values).tolist() for name, values in features.items()}


def test_it_is_missing_in_arrays_and_tensors(make):
    transform = make(FEATURES)
    for given in ([nan, 3], np.array([nan, 3]), np.float32([[nan], [3]])):
        assert plain(transform.apply({"x": given})) == EXPECTED
        assert plain(transform.apply_tensors({"x": given})) == EXPECTED
    assert transform.apply(pa.table({"x": [nan, 3]})).to_pydict() == EXPECTED
    assert plain(transform.apply_tensors({"x": tf.ragged.constant([[nan], [3]])})) == EXPECTED


def test_it_is_missing_in_a_saved_model(make, tmp_path):
    make(FEATURES).export(tmp_path / "export")
    model, x = tf.saved_model.load(tmp_path / "export"), tf.constant([nan, 3], tf.float64)
    assert plain(model({"x": x})) == EXPECTED
    assert plain(model.transform_examples([example(x=[nan]), example(x=[3.0])])) == EXPECTED
    splits = tf.range(3, dtype=tf.int64)
    assert plain(model.signatures["serving_default"](x=x, x_row_splits=splits)) == EXPECTED


def test_it_is_missing_in_a_saved_keras_model(make, tmp_path):
    transform = make(FEATURES)
    inputs = transform.keras_inputs(dense=True)
    keras.Model(inputs, transform.keras_layer()(inputs)).save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    assert plain(model.predict({"x": np.array([nan, 3])}, verbose=0)) == EXPECTED


def test_it_is_missing_among_integers_and_text(make):
    transform = make({"n": "fill_missing(n, 7)", "k": 'fill_missing(k, "?")'})
    odd = 2**24 + 1  # float32 cannot hold it.
    for numbers in ([nan, odd], np.array([nan, odd])):
        found = transform.apply({"n": numbers, "k": [nan, "b"]})
        assert plain(found) == {"n": [7, odd], "k": [b"?", b"b"]}
        found = transform.apply_tensors({"n": numbers, "k": ["a", "b"]})
        assert plain(found)["n"] == [7, odd]
    inputs = transform.keras_inputs(dense=True)
    model = keras.Model(inputs, transform.keras_layer()(inputs))
    found = model.predict({"n": np.array([nan, 2]), "k": tf.constant(["a", "b"])}, verbose=0)
    assert plain(found)["n"] == [7, 2]
    with pytest.raises(DataError, match="call its predict"):
        transform.keras_layer()({"n": tf.constant([-(2**63)]), "k": tf.constant(["a"])})
    with pytest.raises(DataError, match=r"cannot hold 1\.5"):
        transform.apply({"n": [nan, 1.5], "k": ["a", "b"]})


@pytest.mark.parametrize(
    ("features", "nan_inputs"),
    [
        (FEATURES, frozenset("x")),
        (FEATURES, None),
        (FEATURES | {"odd": "is_nan(x + 1)"}, frozenset()),
        ({"filled": "z_score(x)"}, frozenset()),
        ({"filled": "fill_missing(v, 0)"}, frozenset()),
    ],
)
def test_it_stays_a_value_where_it_may_be_one(make, features, nan_inputs):
    transform, raw = make(features, nan_inputs), {"x": [nan], "v": [[nan, nan]]}
    for found in (transform.apply(raw)["filled"], transform.apply_tensors(raw)["filled"]):
        assert not np.ma.is_masked(found) and np.isnan(found).all()


def test_dense_inputs_still_give_dense_features(make):
    transform = make(FEATURES | {"z": "z_score(x)", "ratio": "6 // n"})
    found = transform.apply_tensors({"x": [nan, 3], "n": [0, 3]})
    assert_array_equal(found["z"].numpy(), [nan, 1])
    assert found["ratio"].to_list() == [[], [2]]


def test_a_missing_integer_is_refused_until_the_input_is_ragged(make):
    transform = make(FEATURES | {"high": "x > 2"})
    with pytest.raises(tf.errors.InvalidArgumentError, match="give the input ragged"):
        transform.apply_tensors({"x": [nan, 3]})
    found = transform.apply_tensors({"x": tf.ragged.constant([[nan], [3]])})
    assert found["high"].to_list() == [[], [1]]


def test_a_job_records_whether_it_saw_one(tmp_path):
    features = {name: f"fill_missing({name}, 0)" for name in ("gaps", "nans")}
    pq.write_table(pa.table({"gaps": [1.0, None], "nans": [1.0, nan]}), tmp_path / "raw.parquet")
    dataset, _ = run_job(tmp_path / "out", {"files": tmp_path / "raw.parquet"}, features=features)
    found = shardmill.load_transform(dataset).apply({"gaps": [nan], "nans": [nan]})
    assert_array_equal([found["gaps"], found["nans"]], [[0], [nan]])


@pytest.mark.parametrize("held", [nan, None])
@pytest.mark.parametrize("name", ["gap", "x"])
def test_a_step_is_served_as_the_job_ran_it(tmp_path, held, name):
    pq.write_table(pa.table({"x": [held, 1.0], "y": [0.0, 0.0]}), tmp_path / "raw.parquet")
    steps = [{"columns": {"seen": "is_missing(x)"}}, {"columns": {name: "y"}}]
    source = {"files": tmp_path / "raw.parquet", "steps": steps}
    dataset, _ = run_job(tmp_path / "out", source, features={"seen": "seen", "y": name})
    assert sorted(read_split(dataset, "train").seen) == [0, held is None]
    transform, raw = shardmill.load_transform(dataset), {"x": [nan], "y": [0.0]}
    for found in (transform.apply(raw), transform.apply_tensors(raw)):
        assert plain(found)["seen"] == [held is None]
