"""The commit itself, on a disk and in buckets, with small files in place of a job's."""

import json
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import shardmill
from shardmill.core import locations
from shardmill.core.errors import DataError, ShardmillError, SpecError
from shardmill.dataset.commit import bucket as cloud
from shardmill.dataset.commit import staging
from shardmill.dataset.commit.destination import Destination, new_run
from shardmill.dataset.commit.rules import Intent
from shardmill.dataset.manifest import Manifest
from shardmill.io.storage import files
from tests.commit.datasets import contents, strays
from tests.gcs import FORBIDDEN, REPLY_LOST, gcs, gcs_emulator  # noqa: F401
from tests.s3 import s3, s3_server  # noqa: F401

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(cloud, "POLL_SECONDS", 0.05)


@pytest.fixture(params=["local", "gcs", "s3"])
def dataset(request, tmp_path):
    root = tmp_path if request.param == "local" else request.getfixturevalue(request.param).root
    return f"{root}/data [1]"


@pytest.fixture(params=["gcs", "s3"])
def store(request):
    return request.getfixturevalue(request.param)


def destination(dataset, overwrite=False, append=None):
    fit = Manifest.read(dataset).fitted if append else None
    return Destination(dataset, new_run(), overwrite, Intent(append, reused_fit=fit))


def stage(where, text, shards=1):
    """Write a run's files, each holding `text`, and give their manifest."""
    paths = [f"train/part-{at:05}-of-{shards:05}-{where.run}.tfrecord" for at in range(shards)]
    for path in [*paths, f"{where.fitted}/state.json"]:
        files.write_bytes(locations.join(where.staging, path), text.encode())
    listed = [{"path": path, "records": 1, "bytes": len(text), "crc32c": 0} for path in paths]
    partition = {"run": where.run, "fingerprint": text, "inputs": [], "rows": {}}
    return Manifest(
        written_by="a test",
        spec={},
        features={},
        fitted=where.fitted,
        partitions={"base": partition | {"splits": {"train": {"shards": listed}}}},
    )


def write(dataset, text, **options):
    where = destination(dataset, **options)
    with where.running(text, outlives_launcher=False):
        where.commit(stage(where, text))


def texts(dataset):
    return {name: b"".join(data).decode() for name, (_, data) in contents(dataset)[0].items()}


def test_a_run_that_loses_the_race_is_refused_and_leaves_nothing(dataset):
    late = destination(dataset)
    with late.running("late", outlives_launcher=False):
        staged = stage(late, "late")
        write(dataset, "early")
        assert files.exists(f"{late.staging}/{staged.paths[0]}")  # A live run's files are kept.
        with pytest.raises(SpecError, match="--overwrite"):
            late.commit(staged)
    assert texts(dataset) == {"base": "early"} and strays(dataset) == []


def test_a_run_that_loses_to_its_twin_succeeds(dataset):
    late = destination(dataset)
    with late.running("same", outlives_launcher=False):
        staged = stage(late, "same")
        write(dataset, "same")
        late.commit(staged)
    assert not late.is_committed() and texts(dataset) == {"base": "same"} and strays(dataset) == []


def test_a_commit_may_run_again_but_never_brings_back_what_was_replaced(dataset):
    where = destination(dataset, overwrite=True)
    staged = stage(where, "old", shards=3)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(where.commit, [staged] * 3))
    assert texts(dataset) == {"base": "old" * 3} and strays(dataset) == []
    write(dataset, "new", overwrite=True)
    with pytest.raises(ShardmillError, match="nothing was committed"):
        where.commit(staged)
    where.discard()
    assert texts(dataset) == {"base": "new"} and strays(dataset) == []


def test_parallel_appends_all_land_while_a_reader_reads(dataset):
    write(dataset, "first")
    days = [f"day {number}" for number in range(3)]
    with ThreadPoolExecutor(3) as pool:
        appends = [pool.submit(write, dataset, day, append=day) for day in days]
        while not all(future.done() for future in appends):
            assert texts(dataset)["base"] == "first"
            time.sleep(0.05)
    assert [future.result() for future in appends] == [None] * 3
    assert texts(dataset) == {"base": "first"} | {day: day for day in days}
    assert strays(dataset) == []
    shardmill.drop_partitions(dataset, days[1:])
    assert texts(dataset) == {"base": "first", "day 0": "day 0"} and strays(dataset) == []


def test_an_append_is_refused_if_the_fit_was_replaced_under_it(dataset):
    write(dataset, "first")
    where = destination(dataset, append="day")
    with where.running("day", outlives_launcher=False):
        staged = stage(where, "day")
        write(dataset, "refitted", overwrite=True)
        with pytest.raises(ShardmillError, match=r"the fit in .* changed"):
            where.commit(staged)
    assert texts(dataset) == {"base": "refitted"} and strays(dataset) == []


def test_a_detached_job_keeps_its_files_and_commits_without_a_launcher(dataset):
    write(dataset, "same")
    job, reattached = destination(dataset, overwrite=True), destination(dataset, overwrite=True)
    with job.running("same", outlives_launcher=True):
        staged = stage(job, "same")
    with reattached.running("same", outlives_launcher=True):
        pass
    write(dataset, "day", append="day")
    job.commit(staged)
    assert Manifest.read(dataset).runs == [job.run] and strays(dataset) == []


def test_a_detached_job_that_never_commits_is_cleared_in_the_end(dataset, monkeypatch):
    monkeypatch.setattr(staging, "JOB_SECONDS", -1)
    job = destination(dataset)
    job.begin()
    stage(job, "failed")
    write(dataset, "other")
    assert strays(dataset) == []


def test_a_live_jobs_broken_commit_can_be_retried(dataset):
    job = destination(dataset, overwrite=True)
    job.begin()
    staged = stage(job, "job", shards=2)
    system, last = files.system(dataset), f"{job.staging}/{staged.paths[-1]}"
    system.delete(last)
    with pytest.raises(ShardmillError, match="has lost"):
        job.commit(staged)
    assert any(path.startswith("train/") for path in strays(dataset))
    write(dataset, "other")
    if system.can_move:
        assert all(path.startswith("_staging/") for path in strays(dataset))
    files.write_bytes(last, b"job")
    job.commit(staged)
    assert texts(dataset) == {"base": "jobjob"} and strays(dataset) == []


def test_the_users_own_files_survive(dataset):
    write(dataset, "old")
    own = [
        "_staging/notes/todo.txt",
        f"{Manifest.read(dataset).fitted}/notes.txt",
        "report.html",
        "train/part-00000-of-00001-0123456789ab.tfrecord",
    ]
    for path in own:
        files.write_bytes(f"{dataset}/{path}", b"mine")
    write(dataset, "new", overwrite=True)
    assert [path for path in own if not files.exists(f"{dataset}/{path}")] == []


def test_hostile_paths_in_a_manifest_are_not_followed(tmp_path):
    dataset, name = tmp_path / "out", "part-00000-of-00001-0123456789ab.tfrecord"
    write(str(dataset), "old")
    stored = json.loads((dataset / "manifest.json").read_text())
    victims = [tmp_path / name, dataset / "notes.txt"]
    for victim in victims:
        victim.write_text("mine")
    (dataset / "link").symlink_to(tmp_path)
    (dataset / stored["fitted"] / "link").symlink_to(tmp_path)
    stored["partitions"]["base"]["quarantine"] = [
        *map(str, victims),
        f"../{name}",
        f"link/{name}",
        "notes.txt",
        f"{stored['fitted']}/../../notes.txt",
        f"{stored['fitted']}/link/{name}",
    ]
    (dataset / "manifest.json").write_text(json.dumps(stored | {"fitted": ".."}))
    write(str(dataset), "new", overwrite=True)
    assert [victim.read_text() for victim in victims] == ["mine", "mine"]


def test_another_programs_manifest_is_never_replaced(tmp_path):
    (tmp_path / "manifest.json").write_text('{"name": "my web app"}')
    with pytest.raises(DataError, match="not a shardmill manifest"):
        shardmill.WriteDataset(tmp_path, overwrite=True)
    assert os.listdir(tmp_path) == ["manifest.json"]


def test_dropping_checks_all_names_first(tmp_path):
    with pytest.raises(DataError, match="not a finished dataset"):
        shardmill.drop_partitions(tmp_path / "out", "base")
    assert os.listdir(tmp_path) == []
    write(str(tmp_path), "first")
    with pytest.raises(SpecError, match="no partition 'bsae'; did you mean 'base'"):
        shardmill.drop_partitions(tmp_path, ["base", "bsae"])
    assert texts(str(tmp_path)) == {"base": "first"} and strays(tmp_path) == []


def lapse_leases(dataset):
    for file in files.glob(locations.resolve_glob("_staging/*.lease", dataset)):
        files.write_bytes(file.path, b'{"until": 0}')


def test_a_run_cut_off_from_its_bucket_leaves_one_whole_dataset(store):
    dataset, writes, seen = f"{store.root}/data", [], set()
    write(dataset, "0")

    def cut_off(request):
        if request.method not in ("GET", "HEAD"):
            writes.append(request)
        return FORBIDDEN if len(writes) > point else None

    for point in range(2, 100, 3):
        old, new, store.fault = texts(dataset)["base"], str(point), cut_off
        writes.clear()
        with suppress(PermissionError):
            write(dataset, new, overwrite=True)
        store.fault = lambda request: None
        if len(writes) <= point:
            break
        text = texts(dataset)["base"]
        assert text in (old, new)
        seen.add(text == new)
        lapse_leases(dataset)
        write(dataset, new, overwrite=text == old)
        assert texts(dataset) == {"base": new} and strays(dataset) == []
    assert 8 < point < 90 and seen == {False, True}


def test_every_write_may_lose_its_reply(store):
    dataset, last = f"{store.root}/data", {}
    write(dataset, "old")

    def lose_first_reply(request):
        if request.kind in ("upload", "move", "delete"):
            key = request.kind, request.name
            last[key] = not last.get(key)
            return REPLY_LOST if last[key] else None

    store.fault = lose_first_reply
    write(dataset, "new", overwrite=True)
    assert any(request.status == 412 for request in store.requests)
    assert texts(dataset) == {"base": "new"} and strays(dataset) == []


def test_the_precondition_catches_a_run_whose_lease_lapsed(store):
    dataset = f"{store.root}/data"
    write(dataset, "first")

    def overtake(request):
        if request.kind == "upload" and request.name == "data/manifest.json":
            store.fault = lambda request: None
            files.write_bytes(f"{dataset}/_staging/commit.lease", b'{"until": 0}')
            write(dataset, "quick", append="quick")

    store.fault = overtake
    write(dataset, "slow", append="slow")
    assert any(
        request.status == 412 and request.name == "data/manifest.json" for request in store.requests
    )
    assert texts(dataset) == {name: name for name in ("quick", "slow")} | {"base": "first"}
    assert strays(dataset) == []


def stall_next_commit(store, dataset):
    """Hold back a manifest until its lease has lapsed, and another run has cleared up."""

    def stall(request):
        if request.kind == "upload" and request.name == "data/manifest.json":
            store.fault = lambda request: None
            lapse_leases(dataset)
            destination(dataset).discard()

    store.fault = stall


def test_a_stalled_commit_cannot_land_after_its_files_were_cleared(store):
    dataset = f"{store.root}/data"
    write(dataset, "old")
    stall_next_commit(store, dataset)
    with pytest.raises(ShardmillError, match="run it again"):
        write(dataset, "stalled", overwrite=True)
    assert texts(dataset) == {"base": "old"}


def test_a_stalled_first_commit_lands_whole(store):
    dataset = f"{store.root}/data"
    stall_next_commit(store, dataset)
    write(dataset, "stalled")
    assert texts(dataset) == {"base": "stalled"}


@pytest.mark.parametrize("is_first", [True, False])
def test_a_manifest_that_arrives_after_its_run_gave_up_names_no_lost_file(
    store, is_first, monkeypatch
):
    dataset, late, publish = f"{store.root}/data", [], cloud.STORE.publish
    if not is_first:
        write(dataset, "old")

    def time_out(*request):
        late.extend(request)
        raise TimeoutError

    where = destination(dataset, overwrite=True)
    with monkeypatch.context() as patch, pytest.raises(TimeoutError):
        patch.setattr(cloud.STORE, "publish", time_out)
        where.commit(stage(where, "late"))
    where.discard()
    publish(*late)
    assert texts(dataset) == {"base": "late" if is_first else "old"}
    write(dataset, "next", overwrite=True)
    assert texts(dataset) == {"base": "next"} and strays(dataset) == []


def test_a_lease_is_renewed_while_it_is_held(store, monkeypatch):
    monkeypatch.setattr(cloud, "LEASE_SECONDS", 1.0)
    path = f"{store.root}/a.lease"
    with cloud.STORE.lease(path).held() as lease:
        first = json.loads(files.read_bytes(path))["until"]
        time.sleep(1.1)
        assert json.loads(files.read_bytes(path))["until"] > first
        files.write_bytes(path, b'{"until": 1e12}')
        time.sleep(0.6)
        with pytest.raises(ShardmillError, match="stalled"):
            lease.confirm()
    assert files.read_bytes(path) == b'{"until": 1e12}'


def test_shards_are_moved_in_parallel(gcs):  # noqa: F811
    where, together = destination(f"{gcs.root}/data"), threading.Barrier(9, timeout=30)
    staged = stage(where, "x", shards=8)
    gcs.fault = lambda request: request.kind == "move" and together.wait() and None
    where.commit(staged)
    assert not together.broken and texts(where.dataset) == {"base": "x" * 8}
