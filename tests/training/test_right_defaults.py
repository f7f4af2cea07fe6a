"""With default options, readers leak no label, give no damaged value and repeat no row."""

import json
import os
import shutil
import socket
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

import shardmill
from shardmill import DataError, SpecError, training
from shardmill.training import carve
from tests.jobs import save_arrays, shard_paths
from tests.training.partitions import append

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    folder, ids = tmp_path_factory.mktemp("labelled"), np.arange(200)
    spec = {
        "source": save_arrays(folder, x=ids / 2, a=ids % 2, b=ids % 3),
        "split": {"fractions": {"train": 1}},
        "features": {"x": "x", "a": "a", "b": "b"},
        "labels": ["a", "b"],
        "downsample": {"by": "a", "keep": {0: 0.5}},
        "output": {"path": folder / "out"},
    }
    shardmill.run(spec, workers=1)
    return folder / "out"


@pytest.mark.parametrize("reader", ["load", "batches"])
@pytest.mark.parametrize("where", [None, lambda rows: rows["b"] > 0])
def test_default_features_are_those_that_are_served(labelled, reader, where):
    def first(**options):
        read = getattr(shardmill, reader)
        return next(iter(read(labelled, "train", batch_size=8, where=where, **options)))

    assert list(shardmill.load_transform(labelled).outputs) == ["x"]
    for options in ({"label": "a"}, {"label": ["b"], "weight": "weight"}, {"autoencode": True}):
        assert list(first(**options)[0]) == ["x"]
    assert set(first()) == {"x", "a", "b", "weight"}
    assert list(first(label="a", columns=["x", "b"])[0]) == ["x", "b"]


def test_load_npy_with_a_transform_gives_only_served_features(labelled):
    files = {name: labelled.parent / f"{name}-*.npy" for name in "xab"}
    features, _ = next(iter(shardmill.load_npy(files, transform=labelled, label="a")))
    assert list(features) == ["x"]


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kinds")
    for kind in ("dense", "gzip", "two layouts"):
        (folder / kind).mkdir()
        output = {"compression": "gzip"} if kind == "gzip" else {}
        append(folder / kind, "day-2", np.arange(120), **output)
    append(folder / "two layouts", "day-3", np.arange(1000, 1120))
    return folder


@pytest.fixture(params=["dense", "gzip", "two layouts"])
def path(request, datasets, tmp_path):
    return shutil.copytree(datasets / request.param / "out", tmp_path / "out")


def flip(shard, at):
    content = bytearray(shard.read_bytes())
    content[at] ^= 0x40
    shard.write_bytes(content)


@pytest.mark.parametrize("options", [{}, {"shuffle": False, "worker": (1, 2)}, {"cache": True}])
def test_a_flipped_bit_names_its_file_before_a_value_is_given(path, options):
    stored = json.loads((path / "manifest.json").read_text())["partitions"]
    shard = path / stored[max(stored)]["splits"]["train"]["shards"][-1]["path"]
    for at in (20, shard.stat().st_size // 2, -1):
        flip(shard, at)
        with pytest.raises(tf.errors.OpError, match=f"{shard.name} is damaged"):
            for batch in shardmill.load(path, "train", batch_size=8, **options):
                assert np.all(batch["x"] == 1)
        flip(shard, at)


def test_damage_after_a_sound_epoch_is_found_and_the_check_can_be_waived(datasets, tmp_path):
    path = shutil.copytree(datasets / "dense" / "out", tmp_path / "out")
    batches = shardmill.load(path, "train", batch_size=500, columns="x")
    assert np.all(next(iter(batches)) == 1)
    shard = shard_paths(path, "train")[0]
    flip(shard, shard.read_bytes().index(np.float32(1).tobytes() * 64) + 3)
    with pytest.raises(tf.errors.OpError, match=shard.name):
        list(batches)
    [x] = shardmill.load(path, "train", batch_size=500, columns="x", verify_checksums=False)
    assert np.isinf(x).sum() == 1


def test_readers_explain_an_overwrite(path):
    batches, dataset = shardmill.batches(path, "train"), shardmill.load(path, "train")
    for shard in shard_paths(path, "train"):
        shard.unlink()
    with pytest.raises(DataError, match=r"the file is gone.*overwritten"):
        list(batches)
    with pytest.raises(tf.errors.OpError, match=r"the file is gone.*overwritten"):
        list(dataset)


def test_unfinished_iterators_print_nothing_at_exit(datasets):
    script = """
import sys, shardmill
sys.kept_to_the_last = dict(sys.modules)
unfinished = sys.unfinished = [
    iter(read(sys.argv[1], "train", batch_size=2, epochs=None))
    for read in (shardmill.batches, shardmill.load)
]
[next(iterator) for iterator in unfinished]
sys.kept_to_the_last.update(sys.modules)
print("the end", file=sys.stderr)
"""
    command = [sys.executable, "-c", script, datasets / "dense" / "out"]
    ended = subprocess.run(command, capture_output=True, text=True, check=True)
    assert ended.stderr.partition("the end\n")[2] == ""


def test_carving_refuses_a_dataset_that_changes_only_after_its_start():
    dataset = tf.data.Dataset.range(50).concatenate(tf.data.Dataset.range(50, 99).shuffle(49))
    with pytest.raises(SpecError, match="would leak"):
        carve(dataset, [3, 1])


def test_load_npy_refuses_to_round_integers_or_to_pair_lists_against_their_order(tmp_path):
    np.save(tmp_path / "x-0.npy", [0.5])
    np.save(tmp_path / "x-1.npy", [2**60 + 1])
    with pytest.raises(tf.errors.OpError, match=r"x-1\.npy.*would round"):
        list(shardmill.load_npy(tmp_path / "x-*.npy"))
    paths = [tmp_path / "x-0.npy", tmp_path / "x-1.npy"]
    with pytest.raises(SpecError, match="paired in sorted order"):
        shardmill.load_npy({"x": paths, "y": paths[::-1]})
    assert len(shardmill.load_npy({"x": paths[::-1], "y": paths[::-1]})) == 2


def test_carving_refuses_a_repeated_dataset_and_the_advice_works(labelled):
    def load(**options):
        return shardmill.load(labelled, "train", columns="x", shuffle=False, **options)

    for repeated in (load(epochs=2).map(tf.abs), tf.data.Dataset.range(9).repeat(2).batch(3)):
        with pytest.raises(SpecError, match=r"would leak.*epochs=1"):
            carve(repeated, [1, 1])
    first, second = (set(part.as_numpy_iterator()) for part in carve(load(epochs=1), [1, 1]))
    assert first and second and not first & second


def test_carving_keeps_both_zeros_of_a_key_together():
    rows = tf.data.Dataset.from_tensor_slices({"key": [0.0, -0.0]})
    assert sorted(len(list(part)) for part in carve(rows, [1] * 8, by="key")) == [0] * 7 + [2]


def test_a_fraction_is_no_class():
    rows = tf.data.Dataset.from_tensor_slices({"label": [1.0, -0.5, 0.5]})
    known, others = training.separate_classes(rows, 2)
    assert [row["label"].numpy().tolist() for row in [*known, *others]] == [[0, 1], -0.5, 0.5]


def test_load_npy_gives_the_labels_that_the_job_wrote(tmp_path):
    y = np.arange(20)
    spec = {
        "source": save_arrays(tmp_path, x=y / 2, y=y),
        "split": {"fractions": {"train": 1}},
        "features": {"x": "x", "y": "log1p(y)", "is_large": "y > 9"},
        "labels": ["y", "is_large"],
        "output": {"path": tmp_path / "out"},
    }
    shardmill.run(spec, workers=1)
    files = {name: tmp_path / f"{name}-*.npy" for name in "xy"}
    for label, expected in {"y": np.log1p(y), "is_large": y > 9}.items():
        options = {"transform": tmp_path / "out", "batch_size": 20, "label": label}
        [(features, found)] = shardmill.load_npy(files, **options)
        assert list(features) == ["x"]
        np.testing.assert_allclose(found, expected, 1e-6)
    with pytest.raises(SpecError, match="need the array 'y'"):
        shardmill.load_npy(files["x"], **options)


@pytest.fixture(scope="module")
def tokens(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokens")
    (folder / "rows.jsonl").write_text('{"words": ["a", "a", "b"]}\n{"words": ["a"]}\n')
    spec = {
        "source": {"files": str(folder / "rows.jsonl")},
        "split": {"fractions": {"train": 1}},
        "features": {"bare": "vocabulary(words)", "reserved": "vocabulary(words, reserve=1)"},
        "output": {"path": folder / "out"},
    }
    shardmill.run(spec, workers=1)
    return folder / "out"


@pytest.mark.parametrize(
    "padded",
    [
        lambda _, **options: training.padded_batches(2, **options),
        lambda name, **options: training.bucket_by_length(name, [], [2], **options),
        lambda name, **options: training.batch_by_budget({name: 9}, **options),
    ],
    ids=["padded_batches", "bucket_by_length", "batch_by_budget"],
)
def test_padding_is_never_a_real_id(tokens, padded):
    def rows(name, change=lambda records: records, **options):
        records = shardmill.load(tokens, "train", columns=[name])
        records = records.apply(training.drop_by_length({name: 5})).apply(change)
        [batch] = records.apply(padded(name, **options))
        return sorted(batch[name].numpy().tolist())

    with pytest.raises(SpecError, match=r"padding 0 is also an id of 'bare'.*reserve=1.*-1"):
        rows("bare")
    assert rows("bare", padding=-1) == [[0, -1, -1], [0, 0, 1]]
    shifted = rows("bare", lambda records: records.map(lambda record: {"bare": record["bare"] + 1}))
    assert rows("reserved") == shifted == [[1, 0, 0], [1, 1, 2]]


def test_in_a_cluster_the_order_does_not_follow_a_workers_own_global_seed(labelled):
    """`tf.distribute` has each worker keep its part of every batch, so all need the same ones."""
    script = """
import sys, shardmill, tensorflow as tf
tf.distribute.MultiWorkerMirroredStrategy()
for seed in (1, 2):
    tf.random.set_seed(seed)
    rows = shardmill.load(sys.argv[1], "train", batch_size=500, columns="x", epochs=2)
    print([batch.numpy().tolist() for batch in rows])
"""
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    cluster = {"cluster": {"worker": [address]}, "task": {"type": "worker", "index": 0}}
    environment = os.environ | {"TF_CONFIG": json.dumps(cluster)}
    command = [sys.executable, "-c", script, labelled]
    ended = subprocess.run(command, capture_output=True, text=True, check=True, env=environment)
    tf.random.set_seed(None)
    rows = shardmill.load(labelled, "train", batch_size=500, columns="x", epochs=2)
    assert ended.stdout.splitlines() == [str([batch.numpy().tolist() for batch in rows])] * 2
