"""With default options, readers leak no label, give no damaged value and repeat no row."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

import shardmill
from shardmill import DataError, SpecError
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
