import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

from shardmill import DataError
from shardmill.serving import TransformLayer

# float32 cannot tell these values of x apart, so any rounding by Keras would show.
DATA = {"x": [1e9 - 1, 1e9 + 1], "k": ["a", "b"], "age": [None, 4], "l": [[1], [2, 3]]}
FEATURES = {"z": "z_score(x)", "id": "one_hot(vocabulary(k))", "age": "fill_missing(age, 2) / 2"}
RAW = {"x": np.array(DATA["x"]), "k": tf.constant(DATA["k"]), "age": np.array([6, 4])}


def build(transform, inputs):
    features = transform.keras_layer()(inputs)
    columns = [keras.layers.Reshape((-1,))(features[name]) for name in FEATURES]
    output = keras.layers.Dense(
        1, kernel_initializer=keras.initializers.Constant([[1], [2], [4], [8]])
    )
    return keras.Model(inputs, output(keras.layers.Concatenate()(columns)))


@pytest.fixture
def transform(make_transform):
    return make_transform(FEATURES, DATA)


def test_a_model_with_the_layer_trains_saves_and_exports(transform, tmp_path):
    model = build(transform, transform.keras_inputs(dense=True))
    batches = tf.data.Dataset.from_tensors(RAW)
    assert model.predict(batches, verbose=0).ravel().tolist() == [-1 + 4 + 24, 1 + 2 + 16]
    model.compile("sgd", "mse")
    model.fit(batches.map(lambda raw: (raw, tf.zeros(2))), shuffle=False, verbose=0)
    expected = model.predict(batches, verbose=0)
    assert expected[0] < 27

    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert any(isinstance(layer, TransformLayer) for layer in loaded.layers)
    assert_allclose(loaded.predict(batches, verbose=0), expected)
    model.export(str(tmp_path / "served"), verbose=False)
    served = tf.saved_model.load(tmp_path / "served")
    assert_allclose(served.serve(RAW), expected)


def test_a_model_takes_missing_values_as_ragged_inputs(transform, tmp_path):
    model = build(transform, transform.keras_inputs())
    raw = RAW | {"x": tf.constant(RAW["x"]), "age": tf.ragged.constant([[], [4]], tf.int64)}
    assert model(raw).numpy().ravel().tolist() == [-1 + 4 + 8, 1 + 2 + 16]
    model.save(tmp_path / "model.keras")
    assert_allclose(keras.saving.load_model(tmp_path / "model.keras")(raw), model(raw))
    function = tf.function(lambda inputs: model(inputs))
    function(raw)
    archive = keras.export.ExportArchive()
    archive.track(model)
    archive.add_endpoint("serve", function)
    archive.write_out(str(tmp_path / "served"), verbose=False)
    served = tf.saved_model.load(tmp_path / "served")
    assert_allclose(served.serve(raw), model(raw))


def test_the_layer_alone_gives_lists_as_ragged(make_transform):
    transform = make_transform("l * 2", DATA)
    layer = transform.keras_layer()
    assert layer(transform.keras_inputs())["out"].ragged
    assert layer({"l": tf.ragged.constant(DATA["l"])})["out"].to_list() == [[2], [4, 6]]


def test_target_encode_is_served_from_all_of_train_without_its_label(make_transform, tmp_path):
    data = {"k": ["a", "a", "b", "b"], "y": [1, 1, 1, 0]}
    transform = make_transform({"rate": "target_encode(k, y, smoothing=2)"}, data)
    inputs = transform.keras_inputs(dense=True)
    transform.export(tmp_path)
    saved = tf.saved_model.load(str(tmp_path))
    for model in (keras.Model(inputs, transform.keras_layer()(inputs)), saved):
        served = model({"k": tf.constant(["a", "b", "unseen"])})
        assert_allclose(served["rate"], [(2 + 1.5) / 4, (1 + 1.5) / 4, 0.75])


def served_model(transform):
    inputs = transform.keras_inputs(dense=True)
    return keras.Model(inputs, transform.keras_layer()(inputs))


@pytest.mark.parametrize(
    ("expression", "data"),
    [
        ("z_score(x)", {"x": [1e9 - 1, 1e9 + 1]}),
        ("x - y", {"x": [1.7e9 + 3], "y": [1.7e9 + 1]}),
        ("x[1] - x[0]", {"x": np.array([[1.7e9 + 1, 1.7e9 + 3]])}),
        ("bucketize(x, boundaries=[4.99])", {"x": [4.99]}),
        ("x == 4.1", {"x": [4.1]}),
        ("sum(y, per=x)", {"x": [0.1, 0.2], "y": [1.0, 2.0]}),
        ("x % 2", {"x": [2**24 + 1]}),
    ],
)
def test_rounding_that_would_change_a_feature_is_refused(make_transform, expression, data):
    transform = make_transform(expression, data)
    model, expected = served_model(transform), transform.apply(data)["out"]
    arrays = {name: np.array(data[name], np.float64) for name in transform.inputs}
    with pytest.raises((DataError, tf.errors.InvalidArgumentError), match="from_tensor_slices"):
        model.predict(arrays, verbose=0)
    batches = tf.data.Dataset.from_tensor_slices(arrays).batch(32)
    assert model.predict(batches, verbose=0)["out"].tolist() == expected.tolist()
    assert model(arrays)["out"].numpy().tolist() == expected.tolist()


def test_rounding_that_changes_nothing_is_taken(make_transform):
    data = {"x": [0.1, 4.99, 250.3], "n": [1, 2, 3], "l": [[0.1, 0.7], [], [0.2]]}
    features = {"z": "z_score(log1p(x))", "dear": "x > 5", "odd": "n == 3", "l": "row_sum(l)"}
    transform = make_transform(features, data)
    arrays = {"x": np.array(data["x"])[:, None], "n": np.array(data["n"], np.float64)}
    arrays["l"] = tf.ragged.constant(data["l"], tf.float64)
    found = served_model(transform).predict(arrays, verbose=0)
    for name, expected in transform.apply(data).items():
        assert_allclose(found[name], expected, 1e-6)


def test_rounding_in_a_list_is_refused(make_transform):
    model = served_model(make_transform("fill_missing(row_std(l), 0)", {"l": [[1e9, 1e9 + 2]]}))
    model.compile("sgd", {"out": "mse"})
    inputs = {"l": tf.ragged.constant([[1e9, 1e9 + 2]], tf.float64)}
    with pytest.raises(tf.errors.InvalidArgumentError, match="could change the feature out"):
        model.evaluate(inputs, {"out": np.zeros(1)}, verbose=0)
