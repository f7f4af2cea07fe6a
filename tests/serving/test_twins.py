"""Own functions in every serving form."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import shardmill
from shardmill.core.errors import SpecError
from shardmill.transforms.own.function import load_functions
from tests.jobs import run_job
from tests.transforms.fitting import fit

SOURCE = """
import pyarrow.compute as pc
import tensorflow as tf
import shardmill

class Codes(tf.Module):
    def __init__(self):
        pairs = tf.lookup.KeyValueTensorInitializer(["a", "b"], [5, 6])
        self.table = tf.lookup.StaticHashTable(pairs, 0)

    def __call__(self, words):
        return self.table.lookup(words)

@shardmill.function(returns="int64[?]", tensorflow=Codes())
def codes(words):
    return [[{b"a": 5, b"b": 6}.get(word, 0) for word in row or ()] for row in words.to_pylist()]

@shardmill.function(returns="float64", tensorflow=lambda text, k: tf.strings.to_number(text) * k)
def number(text, k):
    return pc.multiply(text.cast("string").cast("float64"), k)

@shardmill.function(returns="bytes[?]", tensorflow=tf.strings.bytes_split)
def digits(text):
    return [one and list(one.decode()) for one in text.to_pylist()]

@shardmill.function(returns="int64", tensorflow=tf.strings.length)
def size(text):
    return pc.binary_length(text).fill_null(-1)

@shardmill.function(returns="int64", tensorflow=lambda text: text)
def wrong(text):
    return pc.binary_length(text)

@shardmill.function(returns="bytes", tensorflow=tf.strings.lower)
def small(text):
    return pc.utf8_lower(text.cast("string"))

@shardmill.function(returns="float64", tensorflow=lambda x: x - tf.reduce_mean(x))
def centred(x):
    return pc.subtract(x, pc.mean(x))

@shardmill.function(returns="float64", tensorflow=lambda x: tf.cast(x, "float32"))
def same(x):
    return x

@shardmill.function(returns="float64", tensorflow=lambda x: x + tf.random.normal([], dtype=x.dtype))
def noisy(x):
    return pc.add(x, pc.random(len(x)))

@shardmill.function(returns="int64")
def lonely(text):
    return pc.binary_length(text)
"""
DATA = {"text": ["a b c", "b", ""], "amount": ["1.5", None, "20"]}
TENSORS = {
    "text": tf.constant(DATA["text"]),
    "amount": tf.ragged.constant([["1.5"], [], ["20"]]),
}
FEATURES = {
    "codes": "codes(tokens(text))",
    "twice": "fill_missing(number(amount, k=2), -1)",
    "digits": "digits(amount)",
}
EXPECTED = {
    "codes": [[5, 6, 0], [6], []],
    "twice": [3, -1, 40],
    "digits": [[b"1", b".", b"5"], [], [b"2", b"0"]],
}


@pytest.fixture
def saved(tmp_path):
    (tmp_path / "own.py").write_text(SOURCE)

    def saved(features):
        fit(features, DATA, functions=tmp_path / "own.py").save(str(tmp_path / "fit"))
        return shardmill.load_transform(
            tmp_path / "fit", functions=tmp_path / "own.py", sample=DATA
        )

    return saved


def as_lists(tensors):
    return {
        name: tf.ragged.stack(list(tensor)).to_list()
        if tensor.shape.rank > 1
        else list(tensor.numpy())
        for name, tensor in tensors.items()
    }


def test_every_form_gives_what_the_function_does(saved, tmp_path):
    transform = saved(FEATURES)
    arrays = transform.apply(DATA)
    assert [list(row) for row in arrays["codes"]] == EXPECTED["codes"]
    assert list(arrays["twice"]) == EXPECTED["twice"]
    assert as_lists(transform.apply_tensors(TENSORS)) == EXPECTED

    transform.export(tmp_path / "export")
    inputs = transform.keras_inputs()
    keras.Model(inputs, transform.keras_layer()(inputs)).save(tmp_path / "model.keras")
    with pytest.raises((SpecError, TypeError), match=r"custom_objects=\{'codes': codes\}"):
        keras.saving.load_model(tmp_path / "model.keras")
    functions = dict(load_functions("own.py", str(tmp_path)))
    model = keras.saving.load_model(tmp_path / "model.keras", custom_objects=functions)
    assert as_lists(model(TENSORS)) == EXPECTED

    (tmp_path / "own.py").unlink()
    assert as_lists(tf.saved_model.load(tmp_path / "export")(TENSORS)) == EXPECTED


def test_a_missing_value_that_the_function_would_fill_is_refused(saved):
    transform = saved("fill_missing(size(amount), 0)")
    assert list(transform.apply(DATA)["out"]) == [3, -1, 2]
    with pytest.raises(tf.errors.InvalidArgumentError, match="twin of size gets no missing"):
        transform.apply_tensors(TENSORS)
    assert as_lists(saved('size(fill_missing(amount, ""))').apply_tensors(TENSORS)) == {
        "out": [3, 0, 2]
    }


def test_a_twin_that_is_absent_or_wrong_is_named(saved, tmp_path):
    with pytest.raises(SpecError, match=r"the twin of wrong in .*own.py.*must be int64"):
        saved("wrong(text)").apply_tensors(TENSORS)
    transform = saved("lonely(text)")
    for form in (transform.keras_layer, lambda: transform.export(tmp_path / "export")):
        with pytest.raises(SpecError, match=r"lonely in .*own.py has no TensorFlow form"):
            form()
    twinned = SOURCE.replace(
        '"int64")\ndef lonely', '"int64", tensorflow=tf.strings.length)\ndef lonely'
    )
    (tmp_path / "own.py").write_text(twinned)
    transform = shardmill.load_transform(
        tmp_path / "fit", functions=tmp_path / "own.py", sample=DATA
    )
    assert as_lists(transform.apply_tensors(TENSORS)) == {"out": [5, 1, 0]}


def test_a_fit_opens_without_its_code_and_refuses_other_code(saved, tmp_path):
    saved({"id": "vocabulary(lonely(text))"})
    (tmp_path / "own.py").write_text(SOURCE.replace("binary_length(text)\n", "utf8_length(text)\n"))
    with pytest.raises(SpecError, match=r"lonely in .*own.py has changed"):
        shardmill.load_transform(tmp_path / "fit", functions=tmp_path / "own.py")
    transform = shardmill.load_transform(tmp_path / "fit")
    assert (str(transform.outputs["id"]), transform.cardinalities) == ("int64", {"id": 3})
    np.testing.assert_array_equal(transform.invert("id", [0, 1, 2]), [5, 1, 0])
    with pytest.raises(SpecError, match=r"lonely is an own function.*functions="):
        transform.apply(DATA)


@pytest.mark.parametrize(
    ("expression", "agrees"),
    [
        ("small(text)", True),
        ("small(replace(text, 'b', 'É'))", False),
        ("centred(length(text) * 1.0)", False),
        ("same(length(text) * 0.1)", True),
        ("same(length(text) + 1e9)", False),
        ("noisy(length(text) * 1.0)", True),
    ],
)
def test_a_twin_must_agree_with_its_function(saved, tmp_path, expression, agrees):
    transform = saved(expression)
    if agrees:
        (features,) = tf.data.Dataset.from_tensors(TENSORS).map(transform.apply_tensors)
        assert len(features["out"]) == 3
        return
    forms = transform.keras_layer, lambda: transform.export(tmp_path / "export")
    for form in (*forms, lambda: transform.apply_tensors(TENSORS)):
        with pytest.raises(SpecError, match=r"differs from the function in \d of 3 rows"):
            form()
    assert not (tmp_path / "export").exists()


def test_the_rows_come_from_the_raw_files_or_else_the_caller(tmp_path, caplog):
    own, raw, served = tmp_path / "own.py", tmp_path / "raw.csv", tmp_path / "served"
    own.write_text(SOURCE)
    raw.write_text("name\n" + "Ann\n" * 9 + "Émile\n")
    source = {"files": str(raw), "steps": [{"columns": {"name": "small(name)"}}]}
    dataset, _ = run_job(tmp_path / "out", source, features={"id": "name"}, functions=str(own))
    with pytest.raises(SpecError, match=r"in 1 of 10 rows.*Correct the twin"):
        shardmill.load_transform(dataset, functions=own).export(served)

    moved = raw.rename(tmp_path / "moved.csv")
    shardmill.load_transform(dataset, functions=own).keras_layer()
    assert "give some real rows" in caplog.text
    with pytest.raises(SpecError, match=r"in 1 of 10 rows"):
        shardmill.load_transform(dataset, functions=own, sample=moved).keras_layer()
    own.write_text(SOURCE.replace("=tf.strings.lower", '=lambda x: tf.strings.lower(x, "utf-8")'))
    shardmill.load_transform(dataset, functions=own, sample=moved).export(served)
    assert tf.saved_model.load(served)({"name": tf.constant(["É"])})["id"] == "é"
