import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import shardmill
from shardmill import DataError, SpecError
from tests.transforms.fitting import fit

TRAIN = {"x": [1.0, 3.0], "k": ["a", "b"], "l": [[1, 2], [3]], "y": [10, 30], "z": [0, 8]}
FEATURES = {"x": "z_score(x) + min(z)", "id": "vocabulary(k)", "l": "l * 2", "k": "k", "y": "y + 1"}
BATCH = {"x": [5.0, None], "k": ["a", None], "l": [[4], None]}
EXPECTED = {"x": [3.0, None], "id": [1, None], "l": [[8], None], "k": [b"a", None]}


@pytest.fixture
def transform(make_transform):
    return make_transform(FEATURES, TRAIN, labels=["y"], filter=["z >= 0"])


def test_serving_needs_no_column_of_labels_filters_or_statistics(transform):
    assert repr(transform) == (
        "<Transform (x: float64, k: bytes, l: int64[?]) -> "
        "(x: float32, id: int64, l: int64[?], k: bytes)>"
    )
    assert transform.apply(TRAIN, labels=True)["y"].tolist() == [11, 31]


@pytest.mark.parametrize("container", [pa.table, pa.record_batch])
def test_arrow_gives_arrow(transform, container):
    features = transform.apply(container(BATCH))
    assert type(features) is type(container(BATCH))
    assert features.to_pydict() == EXPECTED


def test_numpy_keeps_missing_values_visible(transform):
    features = transform.apply(BATCH)
    assert {name: values.tolist() for name, values in features.items()} == EXPECTED
    assert np.isnan(np.asarray(features["x"])[1])
    masked = BATCH | {"x": np.ma.masked_array([5.0, 0.0], [False, True])}
    assert transform.apply(masked)["x"].tolist() == EXPECTED["x"]
    assert type(transform.apply(TRAIN)["x"]) is np.ndarray


def test_pandas_gives_pandas_with_the_same_index(transform):
    features = transform.apply(pd.DataFrame(BATCH, index=[7, 3]))
    assert features.isna().sum(axis=1).to_dict() == {7: 0, 3: 4}
    assert features.loc[7, ["x", "id", "k"]].tolist() == [3, 1, b"a"]
    assert features["id"].dtype == "Int64"


@pytest.mark.parametrize("rows", [0, 1])
def test_batches_without_values(transform, rows):
    batch = dict.fromkeys(BATCH, [None] * rows)
    assert transform.apply(pa.table(batch)).to_pydict() == dict.fromkeys(EXPECTED, [None] * rows)
    assert transform.apply(batch)["id"].tolist() == [None] * rows


def test_a_tensor_may_come_in_any_container(make_transform):
    images = np.arange(12, dtype=np.uint8).reshape(2, 2, 3)
    transform = make_transform("rescale(x)", {"x": images})
    nested, flat = images.tolist(), images.reshape(2, 6)
    for given in (images, nested, flat, flat.tolist(), {"x": pa.array(nested)}, list(images)):
        assert_allclose(transform.apply(given)["out"], images / 255)
    frame = transform.apply(pd.DataFrame({"x": [images[0], None]}))
    assert (frame["out"][0].shape, frame["out"][1]) == ((2, 3), None)
    with pytest.raises(DataError, match=r"a row has shape \[3, 2\]"):
        transform.apply(images.transpose(0, 2, 1).tolist())


def test_inputs_are_rounded_as_the_job_read_them(make_transform):
    transform = make_transform("bucketize(x, 2)", {"x": np.float32([0, 0.1, 1])})
    assert np.float32(0.1) > np.float64(0.1)
    assert transform.apply(np.array([0.1]))["out"].tolist() == [1]


def test_times_and_large_ids_stay_exact(make_transform):
    data = {"at": np.array(["2020-01-01T05"], "M8[s]"), "id": np.uint64([2**64 - 1])}
    transform = make_transform({"hour": "hour(at)", "id": "id"}, data)
    features = transform.apply({"at": [pd.Timestamp("2020-01-01T05:00+02:00")], "id": [2**64 - 1]})
    assert (features["hour"].tolist(), features["id"].tolist()) == ([3], [2**64 - 1])


def test_results_share_no_memory_with_the_fit(make_transform):
    transform = make_transform('cast(mean(x), "float64")', {"x": [1, 3]})
    transform.apply({"other": [0]})["out"][0] = 99
    assert_array_equal(transform.apply({"other": [0, 0]})["out"], [2, 2])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": ["high", "low"]}, "'x' must be float64 in each row, and this is bytes"),
        ({"x": 1.0}, "give a batch of rows"),
        ({"x": [1.0]}, "same number of rows"),
        ({"x": np.ones((2, 2))}, "shapes do not match"),
        ({"k": "ab"}, "give a batch of rows"),
        ({"l": [[1.5], []]}, "cannot hold 1.5"),
        ({"l": [[1, None], []]}, "missing value inside"),
        ({"l": [[], [2**62]]}, r"row 1: an integer overflows int64, in l \* 2"),
    ],
)
def test_bad_input_is_named(transform, change, message):
    with pytest.raises(DataError, match=message):
        transform.apply(BATCH | change)


def test_an_absent_input_is_named(transform):
    with pytest.raises(SpecError, match="input 'k' is needed"):
        transform.apply({"x": [1.0], "K": ["a"]})


def test_a_folder_without_a_fit_is_refused(tmp_path):
    with pytest.raises(DataError, match="not a finished dataset"):
        shardmill.load_transform(tmp_path)


def test_a_transform_can_go_to_other_processes(transform):
    assert pickle.loads(pickle.dumps(transform)).apply(pa.table(BATCH)).to_pydict() == EXPECTED


def test_neither_beam_nor_tensorflow_is_imported(tmp_path):
    fit(FEATURES, TRAIN).save(str(tmp_path))
    script = (
        "import shardmill, sys; t = shardmill.load_transform(sys.argv[1]);"
        f"t.apply({TRAIN}); t.statistics; t.invert('id', [0]);"
        "assert not {'apache_beam', 'tensorflow'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
