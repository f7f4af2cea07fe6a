"""A checkpoint of `load` or `load_npy` resumes on the rows that it began with, or is refused."""

import itertools
import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import shardmill
from shardmill.training.tfdata.reader import SpanTable
from shardmill.training.tfdata.slabs import SlabDatasets
from tests.training.partitions import append

pytestmark = pytest.mark.slow

FIXTURES = Path(__file__).parents[1] / "fixtures"
SAVED = FIXTURES / "load-checkpoints"
# Each was saved after one batch, and its JSON lists the batches that the release then gave.
CASES = {
    **json.loads((SAVED / "d3dfb5e.json").read_text()),
    **json.loads((SAVED / "18ac348-workers.json").read_text()),
}


def restored(dataset, saved):
    iterator = iter(dataset)
    tf.train.Checkpoint(input=iterator).read(str(saved))
    return iterator


def listed(batches):
    return [batch.numpy().tolist() for batch in batches]


@pytest.mark.parametrize("options", [{}, {"shuffle": False}, {"cache": True, "epochs": 2}])
def test_a_checkpoint_is_refused_after_a_backfill_and_the_advice_works(tmp_path, options):
    def load(**more):
        return shardmill.load(path, "train", batch_size=8, columns="id", **options, **more)

    path = append(tmp_path, "day-2", np.arange(1000, 1400))
    iterator = iter(load())
    list(itertools.islice(iterator, 3))
    tf.train.Checkpoint(input=iterator).write(str(tmp_path / "saved"))
    append(tmp_path, "day-1", np.arange(2000, 2400))
    with pytest.raises(tf.errors.OpError, match=r"checkpoint is of other rows.*`partitions`"):
        restored(load(), tmp_path / "saved")
    assert listed(restored(load(partitions="day-2"), tmp_path / "saved")) == listed(iterator)


@pytest.mark.parametrize("release", ["4f2076c", "18ac348"])
def test_checkpoints_of_the_releases_resume(release, monkeypatch):
    """Each release saved its iterator after one batch, and then the batches that remained."""
    monkeypatch.chdir(Path(__file__).parents[1] / "fixtures")
    for name, rest in json.loads(Path(f"load-checkpoints/{release}.json").read_text()).items():
        fixture, _, order = name.removeprefix(f"{release}-").rpartition("-")
        options = {"batch_size": 2, "epochs": 2, "prefetch": False, "shuffle": order == "shuffled"}
        column = "id" if fixture == "format-1" else "row"
        dataset = shardmill.load(f"{fixture}/dataset", "train", columns=column, **options)
        assert listed(restored(dataset, f"load-checkpoints/{name}")) == rest != []


def test_a_checkpoint_of_load_npy_is_refused_once_other_files_match(tmp_path):
    def load():
        return shardmill.load_npy(tmp_path / "*.npy", batch_size=8, prefetch=False)

    np.save(tmp_path / "b.npy", np.zeros(8_000_000))
    next(iterator := iter(load()))
    tf.train.Checkpoint(input=iterator).write(str(tmp_path / "saved"))
    np.save(tmp_path / "a.npy", np.ones(10))
    with pytest.raises(tf.errors.OpError, match="checkpoint is of other rows"):
        restored(load(), tmp_path / "saved")


def input_of(name, **more):
    source, options = CASES[name]["source"], {**CASES[name]["options"], "columns": "id", **more}
    if source == "npy":
        return shardmill.load_npy({"id": SAVED / "id.npy"}, **options)
    path = {"new": SAVED / "dataset", "old": FIXTURES / "format-1" / "dataset"}[source]
    return shardmill.load(path, "train", **options)


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("d3dfb5e")])
def test_checkpoints_of_0_3_0_resume(name):
    assert listed(restored(input_of(name), SAVED / name)) == CASES[name]["rest"] != []


@pytest.mark.parametrize("case", ["halved", "dropped", "plain"])
def test_a_workers_checkpoint_from_before_0_3_resumes_or_is_refused_with_advice(case):
    name = f"18ac348-worker-{case}"
    if case != "plain":
        with pytest.raises(tf.errors.OpError, match="even=False for a checkpoint from before"):
            restored(input_of(name), SAVED / name)
    dataset = input_of(name, even=case == "plain")
    assert listed(restored(dataset, SAVED / name)) == CASES[name]["rest"] != []


def saved_after_a_batch(dataset, folder):
    next(iterator := iter(dataset))
    return tf.train.Checkpoint(input=iterator).write(str(folder / "saved")), iterator


def test_a_checkpoint_is_refused_with_another_even(tmp_path):
    saved, _ = saved_after_a_batch(input_of("d3dfb5e-npy-halved"), tmp_path)
    with pytest.raises(tf.errors.OpError, match="the `even` that it began with"):
        restored(input_of("d3dfb5e-npy-halved", even=False), saved)


@pytest.mark.parametrize("options", [{}, {"shuffle": False}, {"cache": True}])
def test_old_partitions_are_checked_when_no_file_is_open(tmp_path, options):
    def load(**more):
        path = FIXTURES / "format-2" / "dataset"
        dataset = shardmill.load(path, "train", batch_size=1, epochs=2, **options, **more)
        return dataset.map(lambda batch: batch["row"]).prefetch(1)

    saved, iterator = saved_after_a_batch(load(partitions="2"), tmp_path)
    with pytest.raises(tf.errors.OpError, match=r"checkpoint is of other rows.*`partitions`"):
        restored(load(), saved)
    assert listed(restored(load(partitions="2"), saved)) == listed(iterator) != []


@pytest.mark.parametrize("changed", ["a.npy", "b.npy"], ids=["added", "rewritten"])
def test_arrays_are_checked_when_no_file_is_open(tmp_path, changed):
    def load():
        return shardmill.load_npy(tmp_path / "*.npy", batch_size=2, epochs=2, columns="x")

    np.save(tmp_path / "b.npy", np.arange(10))
    saved, iterator = saved_after_a_batch(load(), tmp_path)
    resumed = iter(load())
    tf.train.Checkpoint(input=resumed).read(saved).assert_consumed()
    assert listed(resumed) == listed(iterator) != []
    np.save(tmp_path / changed, np.arange(10)[::-1])
    with pytest.raises(tf.errors.OpError, match="checkpoint is of other rows"):
        restored(load(), saved)


def test_an_old_checkpoint_gets_advice_after_this_release_has_appended(tmp_path):
    folder = shutil.copytree(FIXTURES / "format-2", tmp_path / "copy")
    (folder / "day-0.csv").write_text("row,item\n7,tea\n")
    shardmill.run(folder / "job.yaml", variables={"day": "0"}, append="0", workers=1)
    name, options = "18ac348-format-2-ordered", {"batch_size": 2, "epochs": 2, "shuffle": False}
    load = partial(shardmill.load, folder / "dataset", "train", columns="row", **options)
    with pytest.raises(tf.errors.OpError, match=r"checkpoint is of other rows.*`partitions`"):
        restored(load(), SAVED / name)
    rest = json.loads((SAVED / "18ac348.json").read_text())[name]
    assert listed(restored(load(partitions=["1", "2"]), SAVED / name)) == rest


@pytest.mark.parametrize("cache", [False, True])
def test_an_old_checkpoint_with_an_open_file_resumes_unless_it_has_moved(tmp_path, cache):
    """Such a checkpoint holds megabytes and a whole path, so it is made here, as before 0.3."""

    def load(files="*.npy"):
        return shardmill.load_npy(tmp_path / files, batch_size=10**5, columns="x", cache=cache)

    np.save(tmp_path / "b.npy", np.arange(3_000_000))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SpanTable, "stamp", "")
        patch.setattr(SlabDatasets, "_whole", lambda slabs, *_: slabs._read(slabs._locators, 1))
        next(iterator := tf.data.Dataset.__iter__(load()))  # Which saves no note.
    saved = tf.train.Checkpoint(input=iterator).write(str(tmp_path / "saved"))
    np.save(tmp_path / "a.npy", np.arange(10))
    with pytest.raises(tf.errors.OpError, match="checkpoint is of other rows"):
        restored(load(), saved)
    rest = np.concatenate(list(restored(load("b.npy"), saved)))
    assert np.array_equal(rest, np.arange(10**5, 3_000_000))
