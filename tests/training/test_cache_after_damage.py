"""A pass that meets an error leaves no cache, which would lack rows ever after."""

import contextlib
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import shardmill

pytestmark = pytest.mark.slow

FIXTURES = Path(__file__).parents[1] / "fixtures"


def even_ids(shuffle, column="id"):
    def is_even(rows):
        return rows[column] % 2 == 0

    return {"cache": True, "shuffle": shuffle, "where": is_even, "columns": column, "batch_size": 9}


def read_past_errors(dataset):
    """As prefetching does."""
    iterator = iter(dataset)
    for _ in range(100):
        with contextlib.suppress(tf.errors.OpError):
            next(iterator, None)


def ids(dataset):
    return sorted(np.concatenate(list(dataset)))


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("written", ["now", "format-1", "format-2-joins"])
def test_after_damage_to_a_shard(make_dataset, tmp_path, written, shuffle):
    if written == "now":
        path = make_dataset({"id": np.arange(900), "name": np.arange(900).astype("S")}, shards=3)
    else:
        path = shutil.copytree(FIXTURES / written / "dataset", tmp_path / "dataset")
    stored = shardmill.read(path, "train", columns=["id"])["id"].to_numpy()
    shard = sorted(path.glob("train/*"))[-1]
    sound = shard.read_bytes()
    dataset = shardmill.load(path, "train", **even_ids(shuffle))
    shard.write_bytes(sound[:-1])
    read_past_errors(dataset)
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"{shard.name} is damaged"):
        list(dataset)
    shard.write_bytes(sound)
    assert ids(dataset) == ids(dataset) == sorted(stored[stored % 2 == 0])


@pytest.mark.parametrize("shuffle", [False, True])
def test_after_an_array_was_away(tmp_path, shuffle):
    for part in range(3):
        np.save(tmp_path / f"{part}.npy", np.arange(600) + 600 * part)
    dataset = shardmill.load_npy(tmp_path / "*.npy", **even_ids(shuffle, "x"))
    away = (tmp_path / "1.npy").rename(tmp_path / "away")
    read_past_errors(dataset)
    away.rename(tmp_path / "1.npy")
    assert ids(dataset) == ids(dataset) == list(range(0, 1800, 2))


def test_after_a_block_went_bad_in_the_cache_of_the_fast_path(make_dataset):
    """The fast path verifies a block only after the cache has taken it."""
    path = make_dataset({"id": np.arange(900)}, shards=3)
    shard = sorted(path.glob("train/*"))[1]
    sound = shard.read_bytes()
    shard.write_bytes(sound[:50] + bytes([sound[50] ^ 1]) + sound[51:])
    dataset = shardmill.load(path, "train", **even_ids(shuffle=False))
    read_past_errors(dataset)
    shard.write_bytes(sound)
    with pytest.raises(tf.errors.InvalidArgumentError, match="load it again"):
        list(dataset)
    assert ids(shardmill.load(path, "train", **even_ids(shuffle=False))) == list(range(0, 900, 2))
