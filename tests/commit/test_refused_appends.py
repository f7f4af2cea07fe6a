"""Specs that would leak or lose rows between partitions or splits, and the advice that they get."""

import numpy as np
import pandas as pd
import pytest

import shardmill
from shardmill.core.errors import SpecError
from shardmill.dataset.manifest import Manifest
from shardmill.etl.identity import plan_run
from tests.jobs import read_split


def write_days(folder):
    for day in (1, 2):
        rows = {"user": range(20), "day": day, "t": f"2024-01-0{day}T10:00:00", "x": day * 1.5}
        pd.DataFrame(rows).to_csv(folder / f"day-{day}.csv", index=False)


def job(folder, day, **spec):
    source, output = {"files": f"{folder}/day-{day}.csv"}, {"path": f"{folder}/out"}
    return {"source": source, "output": output, **spec}


def test_an_appended_self_join_needs_files_that_cover_the_other_partitions(tmp_path):
    def run(day, append, **files):
        join = {"past": {"by": "user", "before": "t", "fill": {"x": 0}, **files}}
        spec = job(tmp_path, day, join=join, features={"day": "day", "last": "past.x"})
        return shardmill.run(spec, append=append, workers=1)

    write_days(tmp_path)
    with pytest.raises(SpecError, match=r"join\.past: .*give it `files`"):
        run(1, "1")
    run(1, None)
    for files in ({}, {"files": f"{tmp_path}/day-1.csv"}):
        with pytest.raises(SpecError, match=r"join\.past: .*give it `files`"):
            run(2, "2", **files)
    run(2, "2", files=f"{tmp_path}/day-*.csv")
    rows = read_split(tmp_path / "out", "train")
    assert rows.groupby("day")["last"].agg(set).to_dict() == {1: {0}, 2: {1.5}}


@pytest.mark.parametrize(
    ("first", "now", "is_allowed"),
    [
        ('t >= "2024-01-01"', 't >= "2024-01-02"', True),
        ('t >= "2024-01-01" - duration("1d")', 't >= "2024-01-02" - duration("1d")', True),
        ("month(t) == 1", "month(t) == 2", True),
        ("1 <= day < 2 and user % 2 == 0", "2 <= day < 3 and user % 2 == 0", True),
        ("day >= 1 and user % 2 == 0", "day >= 2 and user % 2 == 1", False),
        ("hash_bucket(user, 10) < 2", "hash_bucket(user, 10) < 3", False),
        ("user in [1, 2]", "user in [3, 4]", False),
        ("user < 5", "user < 9", False),
    ],
)
def test_only_a_bound_in_time_may_move_between_appends(tmp_path, first, now, is_allowed):
    def spec(day, condition):
        split = {"by": "user", "where": {"val": condition}}
        return shardmill.Spec(**job(tmp_path, day, split=split))

    write_days(tmp_path)
    _, _, intent = plan_run(spec(1, first), None, "1")
    stored = Manifest(
        written_by="",
        spec=intent.spec,
        features={},
        columns=intent.columns,
        program=intent.program,
        partitions={},
    )
    if is_allowed:
        assert plan_run(spec(2, now), stored, "2")[2].program == stored.program
    else:
        with pytest.raises(SpecError, match="could now land in another split"):
            plan_run(spec(2, now), stored, "2")


def test_duplicates_in_two_partitions_share_a_split(tmp_path):
    write_days(tmp_path)
    split = {"fractions": {"train": 0.5, "val": 0.5}}
    with pytest.raises(SpecError, match=r"set `split\.by: \[user\]`"):
        shardmill.run(job(tmp_path, 1, split=split, deduplicate="user"), append="1", workers=1)
    for day in (1, 2):
        spec = job(tmp_path, day, split=split | {"by": ["user"]}, deduplicate="user")
        shardmill.run(spec, append=str(day), workers=1)
    train, val = (set(read_split(tmp_path / "out", name).user) for name in ("train", "val"))
    assert train and val and train.isdisjoint(val)


def test_overlapping_windows_are_split_by_their_recording(tmp_path):
    for subject in range(8):
        pd.DataFrame({"x": range(subject * 100, subject * 100 + 30)}).to_csv(
            tmp_path / f"{subject}.csv", index=False
        )
    source = {"files": f"{tmp_path}/*.csv", "window": {"size": 10, "stride": 2}}
    split = {"fractions": {"train": 0.5, "val": 0.5}}
    spec = {"source": source, "split": split, "output": {"path": tmp_path / "out"}}
    with pytest.raises(SpecError, match=r"overlapping windows .* set `split\.by`"):
        shardmill.run(spec, workers=1)
    source["pattern"], split["by"] = "{subject}.csv", "subject"
    shardmill.run(spec, workers=1)
    train, val = (set(read_split(tmp_path / "out", name).x.explode()) for name in ("train", "val"))
    assert train and val and train.isdisjoint(val)


@pytest.mark.parametrize("is_append", [True, False])
def test_the_fits_rows_are_known_in_an_edited_file_under_a_new_name(tmp_path, is_append):
    random = np.random.default_rng(0)
    first, second = (
        pd.DataFrame({"user": random.integers(0, 200, 600), "y": random.integers(0, 2, 600)})
        for _ in range(2)
    )

    def run(day, rows, **options):
        rows.to_csv(tmp_path / f"day-{day}.csv", index=False)
        spec = job(tmp_path, day, features={"rate": "target_encode(user, y, 0)", "y": "y"})
        if day > 1 and not is_append and not options:
            spec |= {"fitted": f"{tmp_path}/out", "output": {"path": f"{tmp_path}/later"}}
        append = str(day) if is_append and not options else None
        shardmill.run(spec | {"labels": "y"}, append=append, workers=1, **options)
        written = read_split(spec["output"]["path"], "train")
        return abs(written.rate.corr(written.y))

    run(1, first)
    both = pd.concat([first[1:], second])
    with pytest.raises(SpecError, match=r"labels of about \d+ of these rows, from .*day-1\.csv"):
        run(2, both)
    assert run(2, second) < 0.15
    assert run(3, both, overwrite=True) < 0.15
