import numpy as np
import pytest
import tensorflow as tf

from shardmill import SpecError
from shardmill.training import (
    as_numpy,
    carve,
    drop_unlabelled,
    select,
    separate_classes,
    separate_targets,
)

LABELS = np.array([3, -1, 0, 2, -1, -1, 1, 5])


@pytest.fixture(params=["records", "batches"])
def data(request):
    records = tf.data.Dataset.from_tensor_slices({"id": np.arange(8), "label": LABELS})
    return records if request.param == "records" else records.batch(2)


def ids(dataset):
    return [int(value) for element in dataset for value in np.ravel(element["id"])]


def numbered(count):
    return tf.data.Dataset.from_tensor_slices({"id": np.arange(count)})


def test_training_and_evaluation_have_their_own_predicates(data):
    early, late = (lambda row: row["id"] < 3), (lambda row: row["id"] > 5)
    assert ids(data.apply(select(early, evaluation=late))) == [0, 1, 2]
    assert ids(data.apply(select(early, evaluation=late, training=False))) == [6, 7]
    assert ids(data.apply(select(early, training=False))) == list(range(8))


def test_unlabelled_rows_go_and_leave_no_empty_batch(data):
    labelled = data.apply(drop_unlabelled())
    assert ids(labelled) == np.flatnonzero(LABELS != -1).tolist()
    assert all(np.size(element["id"]) for element in labelled)


def test_low_classes_are_one_hot_and_the_rest_untouched(data):
    supervised, pretext = separate_classes(data, 3)
    assert ids(supervised) == [2, 3, 6]
    assert np.array_equal(np.vstack([row["label"] for row in supervised]), np.eye(3)[[0, 2, 1]])
    assert np.hstack([row["label"] for row in pretext]).tolist() == [3, -1, -1, -1, 5]


def test_the_label_of_a_tuple_is_its_second_part(data):
    pairs = data.map(lambda row: ({"id": row["id"]}, row["label"], 0.5 + 0 * float(row["id"])))
    supervised, _ = separate_classes(pairs.apply(drop_unlabelled()), 2)
    assert ids(features for features, _, _ in supervised) == [2, 6]


@pytest.mark.parametrize(
    ("values", "threshold"),
    [
        (np.float32([0.1, 0.7, 0.9, np.nan]), 0.7),
        (np.int64([1, 2, 3]), 2.5),
        (np.int64([2**60, 2**60 + 1]), 2**60 + 1),
        (np.uint8([0, 255]), -1),
    ],
)
def test_a_threshold_separates_as_in_numpy(values, threshold):
    data = tf.data.Dataset.from_tensor_slices({"id": np.arange(len(values)), "y": values})
    below, above = separate_targets(data, threshold, target="y")
    assert ids(below) == np.flatnonzero(values < threshold).tolist()
    assert ids(above) == np.flatnonzero(values >= threshold).tolist()


@pytest.mark.parametrize("seed", [None, 0, 7])
def test_parts_by_position_are_exact_disjoint_complete_and_stable(seed):
    unknown_size = numbered(1000).filter(lambda row: True)
    parts = carve(unknown_size, [0.7, 0.2, 0.1], seed=seed)
    found = [ids(part) for part in parts]
    assert [len(part) for part in parts] == [len(each) for each in found] == [700, 200, 100]
    assert sorted(np.concatenate(found)) == list(range(1000))
    assert ids(parts[2]) == found[2]
    assert (found[2] == list(range(900, 1000))) == (seed is None)


def test_parts_by_key_are_stable_under_reshuffling():
    data = numbered(2000).shuffle(2000).batch(64)
    large, small = carve(data, [9, 1], by="id")
    assert sorted(ids(large) + ids(small)) == list(range(2000))
    assert sorted(ids(small)) == sorted(ids(small))
    assert 160 < len(ids(small)) < 240
    assert set(ids(carve(data, [9, 1], by="id", seed=1)[1])) != set(ids(small))


@pytest.mark.parametrize(
    ("dataset", "weights", "message"),
    [
        (lambda: numbered(99).shuffle(99), [1, 1], "would leak"),
        (lambda: numbered(9).repeat(), [1, 1], "endless"),
        (lambda: numbered(9), [2, -1], "weights"),
        (lambda: numbered(9), [], "weights"),
    ],
)
def test_carving_refuses_what_cannot_be_stable(dataset, weights, message):
    with pytest.raises(SpecError, match=message):
        carve(dataset(), weights)


def test_numpy_batches_are_writable_and_repeatable():
    columns = {"x": [1.0, 2.0, 3.0], "tokens": tf.ragged.constant([[1, 2], [], [3]])}
    batches = as_numpy(tf.data.Dataset.from_tensor_slices(columns).batch(2))
    assert len(batches) == 2
    for _ in range(2):
        first = next(iter(batches))
        assert [row.tolist() for row in first["tokens"]] == [[1, 2], []]
        assert first["x"].tolist() == [1, 2]
        first["x"][0] = 9
