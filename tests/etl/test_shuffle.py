import google_crc32c
import numpy as np
import pytest
from scipy import stats

import shardmill
from shardmill.core.kernels.ordered import order_of
from shardmill.etl.exchange import local, shuffle, spills
from shardmill.etl.progress import ProgressTracker
from shardmill.io.storage import files
from shardmill.runners import run_watched
from shardmill.runners.local.runner import LocalRunner
from shardmill.runners.remote import RemoteRunner
from tests.jobs import read_records, read_split, run_job, save_arrays, shard_paths, write_examples

SPLIT = {"by": "id", "fractions": {"train": 0.9, "val": 0.1}}


def contents(dataset):
    return [path.read_bytes() for split in ("train", "val") for path in shard_paths(dataset, split)]


@pytest.fixture
def small_buffers(monkeypatch):
    """The sizes at which a job needs many pieces, spill files and writers, scaled down."""
    for runner in (LocalRunner, RemoteRunner):
        monkeypatch.setattr(runner, "piece_bytes", 20_000)
    for module, form in ((local, local.LocalExchange), (shuffle, shuffle.ShuffleExchange)):
        monkeypatch.setattr(form, "buffer_bytes", 15_000)
        monkeypatch.setattr(module, "MIN_RANGE_BYTES", 1000)
    monkeypatch.setattr(spills, "READ_BYTES", 15_000)
    monkeypatch.setattr(shuffle, "PART_BYTES", 500)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shuffle")
    rows = [
        {"id": row, "tokens": np.arange(row % 9 + 2), "k": f"k{row % 7}"} for row in range(4000)
    ]
    write_examples(folder / "0.tfrecord", rows[:3000])
    write_examples(folder / "1.tfrecord", rows[3000:])
    job = {
        "source": {"files": f"{folder}/*.tfrecord"},
        "split": SPLIT,
        "features": {"id": "id", "tokens": "tokens", "k": "vocabulary(k)"},
        "output": {"shards": 11},
    }
    return job, contents(run_job(folder / "out", **job)[0])


@pytest.mark.parametrize("workers", [1, 3])
def test_pieces_buffers_and_workers_change_no_byte(tmp_path, reference, small_buffers, workers):
    job, expected = reference
    assert contents(run_job(tmp_path, workers=workers, **job)[0]) == expected


def test_merging_many_spill_files_changes_no_byte(tmp_path, reference, small_buffers, monkeypatch):
    monkeypatch.setattr(local, "MAX_SPILLS", 3)
    job, expected = reference
    assert contents(run_job(tmp_path, **job)[0]) == expected


def test_beams_shuffle_changes_no_byte(tmp_path, reference, small_buffers):
    job, expected = reference
    shardmill.run(job | {"output": job["output"] | {"path": tmp_path}}, runner="FnApiRunner")
    assert contents(tmp_path) == expected


def test_spill_is_deleted_as_shards_are_written(tmp_path, reference, small_buffers):
    def note(progress):
        if progress.stage == "write":
            files.wait_for_discards()
            spilled.append(sum(path.stat().st_size for path in tmp_path.rglob("*.spill")))

    (job, expected), spilled = reference, []
    output = job["output"] | {"path": tmp_path}
    run_watched(job | {"output": output}, ProgressTracker(note), workers=1)
    assert contents(tmp_path) == expected
    assert spilled == sorted(spilled, reverse=True)
    assert spilled[len(spilled) // 3] < 0.6 * spilled[0] and spilled[-1] < 0.1 * spilled[0]


@pytest.mark.parametrize("bits", [0, 3, 20, 64])
@pytest.mark.parametrize("outlier", [False, True])
def test_keys_are_ordered_however_close_they_lie(bits, outlier):
    keys = np.random.default_rng(0).integers(0, 2**bits, 1000, np.uint64)
    keys[0] = 2**64 - 1 if outlier else keys[0]
    assert order_of(keys).tolist() == np.argsort(keys, kind="stable").tolist()


@pytest.mark.parametrize("rows", [0, 1, 24, 25, 50_000])
@pytest.mark.parametrize("keys", [1, 30, 2**64])
def test_ranks_order_equal_keys_as_numpy_does(rows, keys):
    rng = np.random.default_rng(rows)
    keys = rng.integers(0, keys, rows, np.uint64) * rng.integers(0, 2, rows, np.uint64)
    powers = rng.choice([-1, 1], rows) << rng.integers(0, 63, rows)
    ranks = np.stack([np.full(rows, 7), rng.integers(-1, 2, rows), powers], axis=1)
    assert order_of(keys, ranks).tolist() == np.lexsort([*ranks.T[::-1], keys]).tolist()


def test_another_seed_gives_another_order(tmp_path):
    source = save_arrays(tmp_path / "raw", id=np.arange(100))
    first, second = (
        read_split(run_job(tmp_path / str(seed), source, output={"seed": seed})[0], "train").id
        for seed in (0, 1)
    )
    assert sorted(first) == sorted(second) == list(range(100))
    assert (first != second).sum() > 90


@pytest.mark.parametrize(("rows", "asked"), [(10_007, 2000), (5, 8)])
def test_shards_are_even_and_never_empty(tmp_path, small_buffers, rows, asked):
    source = save_arrays(tmp_path / "raw", 3, id=np.arange(rows))
    dataset, manifest = run_job(tmp_path / "out", source, output={"shards": asked})
    counts = [len(read_records(path)) for path in shard_paths(dataset, "train")]
    assert len(counts) == min(rows, asked)
    assert min(counts) >= max(1, max(counts) - 1)
    assert counts == [shard.records for shard in manifest.select("train")[0].shards]
    assert sorted(read_split(dataset, "train").id) == list(range(rows))


@pytest.mark.parametrize("compression", ["none", "gzip"])
def test_shards_meet_a_target_size_and_their_checksums(tmp_path, compression):
    source = save_arrays(tmp_path / "raw", x=np.ones((3000, 16), np.float32))
    output = {"shard_bytes": "50KB", "compression": compression}
    dataset, manifest = run_job(tmp_path / "out", source, output=output)
    (train,) = manifest.select("train")
    for shard, path in zip(train.shards, shard_paths(dataset, "train"), strict=True):
        assert path.name.endswith(".tfrecord.gz" if compression == "gzip" else ".tfrecord")
        assert 40_000 < sum(len(record) + 16 for record in read_records(path)) <= 50_100
        assert (shard.bytes, shard.crc32c) == (
            path.stat().st_size,
            google_crc32c.value(path.read_bytes()),
        )


def test_sorted_labels_come_out_mixed_as_by_a_uniform_shuffle(tmp_path, small_buffers):
    count = 40 * 1024
    source = save_arrays(tmp_path / "raw", 8, id=np.arange(count))
    dataset, _ = run_job(tmp_path / "out", source, output={"shards": 10})
    ids = read_split(dataset, "train").id.to_numpy()
    labels = ids * 10 // count

    def p_value(groups):
        return stats.chi2_contingency([np.bincount(group, minlength=10) for group in groups]).pvalue

    # Too even a mix, as dealing rows out in turn would give, fails as well.
    assert 0.001 < p_value(labels.reshape(10, -1)) < 0.999
    assert 0.001 < p_value(labels.reshape(-1, 1024)) < 0.999
    windows = [
        np.bincount(labels[at : at + 1024], minlength=10) for at in range(0, count - 1024, 64)
    ]
    assert stats.chisquare(windows, axis=1).pvalue.min() > 0.001 / len(windows)
    assert abs(np.corrcoef(ids[:-1], ids[1:])[0, 1]) < 4 / np.sqrt(count)
