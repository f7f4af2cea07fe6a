"""The guards against leaks that need a run's rows, through the commands."""

import json
import shutil
from pathlib import Path

import apache_beam as beam
import numpy as np
import pandas as pd
import pytest
import yaml

import shardmill
from tests.jobs import read_split

pytestmark = pytest.mark.slow

HASHED = {"fractions": {"train": 0.8, "val": 0.2}}
ENCODED = {
    "features": {"id": "id", "rate": "target_encode(user, y, 0)", "y": "y * 1"},
    "labels": "y",
}


def spec(files, path="out", **keys):
    content = {"source": {"files": files}, **keys, "output": {"path": path}}
    Path("job.yaml").write_text(yaml.safe_dump(content, sort_keys=False))
    return "job.yaml"


def write_day(name, day=0, rows=600, users=200):
    """Rows whose label is noise."""
    numbers = np.arange(rows)
    labels = np.random.default_rng(day).normal(size=rows)
    frame = pd.DataFrame({"id": numbers + day * rows, "user": numbers % users, "y": labels})
    frame.to_csv(name, index=False)
    return frame


def with_label(feature):
    return {"features": {"x": feature, "y": "y"}, "labels": "y"}


def assert_holds_no_label(dataset):
    for split in ("train", "val"):
        if len(rows := read_split(dataset, split)):
            assert abs(rows.rate.corr(rows.y)) < 0.25


PAST = {"past": {"by": "user", "before": "id", "rows": "all"}}


@pytest.mark.parametrize(
    "feature", ["mean(past.y, per=user)", "z_score(row_mean(past.y), per=user)"]
)
def test_a_self_joins_copy_of_a_label_is_the_label(cli, feature):
    write_day("1.csv", users=10)  # The histories hold 1,770 values for each user.
    job = spec("1.csv", join=PAST, split=HASHED, **with_label(feature))
    planned = cli("plan", job, code=2).output
    assert "rows for each key on average" in planned
    assert planned.strip() in cli("run", job, code=2).output
    assert not Path("out/manifest.json").exists()


def test_a_forecast_scales_its_series_and_its_fit_scores_new_rows(cli):
    write_day("1.csv", users=10)
    write_day("2.csv", day=1, users=10)
    keys = {"join": PAST, **with_label("z_score(row_mean(past.y), per=user)")}
    output = cli("run", spec("1.csv", split={"where": {"val": "id >= 500"}}, **keys)).output
    assert "per key" not in output
    cli("run", spec("2.csv", "scored", fitted="out", join=PAST))
    cli("plan", spec({"train": "1.csv", "val": "2.csv"}, "given", **keys))
    cli("plan", spec("1.csv", "unsplit", **keys), code=2)
    cli("plan", spec("2.csv", "hashed", fitted="out", join=PAST, split=HASHED), code=2)
    keys["features"]["x"] = 'z_score(row_mean(past.y), per=user, fit="all")'
    cli("plan", spec("1.csv", "all", split={"where": {"val": "id >= 500"}}, **keys), code=2)


def test_an_append_is_judged_by_the_fits_rows_and_by_the_keys_that_it_adds(cli):
    write_day("1.csv", users=5)
    write_day("2.csv", day=1, rows=20, users=5)
    write_day("3.csv", day=2, rows=30, users=6)
    keys = {"refit": "new", **with_label("mean(y, per=user)")}
    assert "per key" not in cli("run", spec("1.csv", **keys), "--append", "1").output
    cli("run", spec("2.csv", **keys), "--append", "2")
    output = cli("run", spec("3.csv", **keys), "--append", "3", code=2).output
    assert "30 rows for each new key" in output


def test_a_stored_statistic_is_refused_once_it_is_of_a_label(cli):
    write_day("1.csv")
    cli("run", spec("1.csv", features={"x": "mean(y, per=user)", "y": "y"}))
    job = spec("1.csv", "again", fitted="out", **with_label("mean(y, per=user)"))
    assert "train has 3 rows for each key" in cli("run", job, code=2).output


def test_plan_refuses_nothing_for_what_its_sample_lacks(cli):
    for day in range(600):
        Path(f"{day}.csv").write_text(f"user,y\n{day % 6},{day}\n")
    output = cli("plan", spec("*.csv", **with_label("mean(y, per=user)"))).output
    assert "Rows of a sample" in output and "if all rows are like this sample" in output


@pytest.mark.parametrize(
    ("split", "is_refused"), [(HASHED, True), ({"where": {"val": "id > 500"}}, False)]
)
def test_the_public_transforms_know_their_split(tmp_path, split, is_refused):
    write_day(tmp_path / "1.csv")
    source = shardmill.ReadSource(files=str(tmp_path / "1.csv"))
    features = {"x": "z_score(id, over=y, per=user)", "y": "y"}
    pipeline = beam.Pipeline("FnApiRunner")
    rows, fitted = (
        pipeline
        | source
        | shardmill.SplitRows(source.schema, **split)
        | beam.Map(lambda batch: batch)
        | shardmill.FitAndApply(source.schema, features, labels=["y"])
    )
    _ = rows | shardmill.WriteDataset(tmp_path / "out", fitted=fitted)
    if is_refused:
        with pytest.raises(Exception, match="rows for each key on average"):
            pipeline.run()
    else:
        pipeline.run()
    assert (tmp_path / "out/manifest.json").exists() != is_refused


@pytest.mark.parametrize("is_fitted", [True, False])
def test_rows_that_were_split_cannot_lose_their_splits(tmp_path, is_fitted):
    write_day(tmp_path / "1.csv")
    source, pipeline = (
        shardmill.ReadSource(files=str(tmp_path / "1.csv")),
        beam.Pipeline("FnApiRunner"),
    )
    rows = pipeline | source | shardmill.SplitRows(source.schema, **HASHED)
    rows |= beam.Map(lambda batch: batch.select(["id", "user", "y"]))
    if is_fitted:
        rows, _ = rows | shardmill.FitAndApply(source.schema, {"x": "z_score(y)"})
    _ = rows | shardmill.WriteDataset(tmp_path / "out")
    with pytest.raises(Exception, match="lacks the column shardmill:split"):
        pipeline.run()


def forget_rows(dataset):
    """Make the fit one of an earlier release, which did not record its rows."""
    (record,) = Path(dataset).glob("fitted/*/rows.json")
    record.unlink()
    manifest = json.loads(Path(dataset, "manifest.json").read_text())
    manifest["fitted_files"].remove(record.relative_to(dataset).as_posix())
    Path(dataset, "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize("is_recorded", [True, False])
def test_the_day_that_made_the_fit_cannot_come_again_in_other_folds(cli, is_recorded):
    first = write_day("1.csv")
    write_day("2.csv", day=1)
    keys = {"split": HASHED, **ENCODED}
    cli("run", spec("1.csv", **keys), "--append", "1")
    if not is_recorded:
        forget_rows("out")
    cli("run", spec("2.csv", **keys), "--append", "2")
    cli("run", spec("1.csv", **keys), "--append", "1", "--overwrite")
    assert_holds_no_label("out")

    first[1:].to_csv("fixed.csv", index=False)
    output = cli("run", spec("fixed.csv", **keys), "--append", "1", code=2).output
    assert "fixed.csv replaces" in output
    first[1:].to_csv("1.csv", index=False)
    for command in ("plan", "run"):
        output = cli(command, spec("1.csv", **keys), "--append", "1", code=2).output
        assert "the file has changed. Fit again, with --overwrite and without --append" in output
    if is_recorded:
        cli("drop", "out", "1")
        cli("plan", "job.yaml", "--append", "other", code=2)
    cli("run", "job.yaml", "--overwrite")
    assert_holds_no_label("out")


def test_a_day_that_added_keys_is_part_of_the_fit(cli):
    write_day("1.csv", users=100)
    second = write_day("2.csv", day=1)
    for day in "12":
        cli("run", spec(f"{day}.csv", refit="new", **ENCODED), "--append", day)
    second[1:].to_csv("2.csv", index=False)
    assert "has changed" in cli("plan", "job.yaml", "--append", "2", code=2).output


def test_fitted_takes_the_fits_rows_only_in_their_folds_and_splits(cli):
    write_day("1.csv")
    write_day("0.csv", day=1)
    cli("run", spec("1.csv", split=HASHED, **ENCODED))
    shutil.copy("1.csv", "copy.csv")
    (folder,) = Path("out/fitted").iterdir()
    shutil.copytree(folder, "fit")
    reseeded = HASHED | {"seed": 1}
    for files, fitted, split, fault in [
        ("1.csv", "out", reseeded, "another `split`"),
        ("1.csv", "fit", {"folds": 5}, "another `split`"),
        ("copy.csv", "out", reseeded, "copy.csv copies"),
        (["0.csv", "1.csv"], "out", HASHED, "was file 1 but is now file 2"),
        ({"val": "1.csv"}, "out", None, "now in val"),
    ]:
        assert fault in cli("plan", spec(files, "new", fitted=fitted, split=split), code=2).output
    cli("plan", spec("0.csv", "new", fitted="out", split=reseeded))
    cli("run", spec("copy.csv", "unsplit", fitted="out", filter="id > 7"))
    cli("run", spec("1.csv", "chained", fitted="unsplit", split=reseeded), code=2)
    cli("run", spec("1.csv", "refitted", fitted="out", split=reseeded, refit="all"))
    for dataset in ("unsplit", "refitted"):
        assert_holds_no_label(dataset)


def test_folds_by_the_splits_key_survive_a_changed_file(cli):
    first = write_day("1.csv")
    keys = {"split": HASHED | {"by": "id"}, **ENCODED}
    cli("run", spec("1.csv", **keys), "--append", "1")
    first[1:].to_csv("1.csv", index=False)
    cli("run", "job.yaml", "--append", "1")
    assert_holds_no_label("out")
    cli("plan", spec("1.csv", "new", fitted="out", split=keys["split"] | {"seed": 1}), code=2)


def test_a_fit_of_the_public_transforms_records_its_rows(cli):
    write_day("1.csv")
    source = shardmill.ReadSource(files="1.csv")
    with beam.Pipeline("FnApiRunner") as pipeline:
        rows, fitted = (
            pipeline
            | source
            | shardmill.SplitRows(source.schema, **HASHED)
            | shardmill.FitAndApply(source.schema, ENCODED["features"], labels=["y"])
        )
        _ = rows | shardmill.WriteDataset("out", fitted=fitted)
    cli("plan", spec("1.csv", "new", fitted="out", split=HASHED))
    cli("plan", spec("1.csv", "new", fitted="out", split=HASHED | {"seed": 1}), code=2)
    pd.read_csv("1.csv")[1:].to_csv("edited.csv", index=False)
    output = cli("plan", spec("edited.csv", "new", fitted="out", split=HASHED), code=2).output
    assert "the fit holds the labels of about" in output


@pytest.mark.parametrize("key", [True, "url"])
def test_train_loses_its_copy_of_a_held_out_row(cli, table_of, key):
    urls = {"train": "aabcd", "val": "be", "dev": "cf", "test": "df"}
    for split, letters in urls.items():
        Path(f"{split}.csv").write_text("\n".join(["url,n", *(f"{url},1" for url in letters)]))
    job = spec({split: f"{split}.csv" for split in urls}, deduplicate=key)
    planned = table_of(cli("plan", job).output, "Rows")
    assert planned.items() <= table_of(cli("run", job).output, "Rows").items()
    kept = {split: b"".join(sorted(read_split("out", split).url)) for split in urls}
    assert kept == {"train": b"a", "val": b"be", "dev": b"c", "test": b"df"}


@pytest.mark.parametrize("key", ["url", "score", ["site", "url"]])
def test_a_row_without_a_key_is_no_duplicate(cli, key):
    frame = pd.DataFrame({"id": range(103), "site": 1, "url": ["a", "a", "b", *[None] * 100]})
    frame["score"] = [1, 1, 2, *[np.nan] * 100]
    frame.to_csv("1.csv", index=False)
    cli("run", spec("1.csv", deduplicate=key, features={"id": "id"}))
    assert sorted(read_split("out", "train").id) == [0, *range(2, 103)]


def test_a_class_that_no_row_has_is_an_error_in_a_first_fit(cli):
    Path("1.csv").write_text("id,kind\n1,ham\n2,spam\n3,rare\n4,\n")
    Path("2.csv").write_text("id,kind\n5,ham\n")
    job = spec("1.csv", downsample={"by": "kind", "keep": {"spam": 0.5, "Ham": 0.5}})
    for command in ("plan", "run"):
        assert "`downsample.keep` lists 'Ham'" in cli(command, job, code=2).output
    downsample = {"by": "kind", "keep": {"spam": 0.5, "rare": 1e-9}}  # No rare row is written.
    assert "shardmill:" not in cli("plan", spec("1.csv", downsample=downsample)).output
    cli("run", "job.yaml", "--append", "1")
    cli("run", spec("2.csv", downsample=downsample), "--append", "2")
    assert list(shardmill.Manifest.read("out").rows.filtered) == ["downsample"]


def test_convert_takes_the_partitions_of_a_split_that_it_refuses_whole(cli):
    write_day("1.csv", users=5)
    split = {"by": "user", "groups": {"val": [1, 7]}}
    assert "lists 7 for val" in cli("run", spec("1.csv", split=split), "--append", "1").output
    assert "name their `partitions`" in cli("convert", "out", "copy", code=2).output
    cli("convert", "out", "copy", "--partition", "1")
    assert set(pd.read_parquet("copy/val").user) == {1}
