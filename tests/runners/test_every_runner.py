"""Every kind of job gives the same bytes on every runner. A new feature adds its case to JOBS."""

import glob
import json
import os
import shutil
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import apache_beam as beam
import dask
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from apache_beam.options.pipeline_options import PipelineOptions

import shardmill
from shardmill.etl.join import planning
from shardmill.runners.dask import DaskRunner
from shardmill.runners.local.runner import LocalRunner
from shardmill.runners.remote import RemoteRunner
from tests.commit.datasets import strays
from tests.jobs import read_split

pytestmark = pytest.mark.slow

SPLIT = {"by": "user", "fractions": {"train": 0.7, "val": 0.3}}
FEATURES = {"row": "row", "z": "z_score(amount, per=town)", "id": "vocabulary(town)"}
CHECKS = ["count(row) == 900", {"warn": "amount < 80"}]
STEPS = [
    {"filter": "last_digit(row) != 3"},
    {"join": {"place": {"files": "raw/towns.csv", "by": "town", "fill": {"size": 1}}}},
    {"columns": {"amount": "amount * place.size", "word": "tokens(town)"}},
    {"explode": "word"},
    {"join": {"first": {"files": "raw/day-0-*.csv", "by": "user", "as_of": "row"}}},
    {
        "group": {
            "by": ["user", "word"],
            "time": "row",
            "every": 2000,
            "columns": {"total": "row_sum(amount)", "last": "first.amount[-1]"},
        }
    },
]
BY_USER = [{"group": {"by": "user", "columns": {"spread": "row_std(amount)"}}}]
OWN = """
import numpy as np
import shardmill

@shardmill.function(returns="int64")
def last_digit(numbers):
    return numbers.to_numpy() % 10

@shardmill.function(returns="int64")
def fickle(numbers):
    return 300 ** np.random.default_rng().integers(0, 5, len(numbers))
"""


def day(number, **keys):
    return {"source": {"files": f"raw/day-{number}-*.csv"}, "split": SPLIT, **keys}


# Each is a list of runs, as (spec, options). A run writes `out` unless its spec says otherwise.
JOBS = {
    "phases, deduplicate and quarantine": [
        (
            day(
                "*",
                deduplicate=["user", "town"],
                filter=["user != 3", "abs(z_score(amount)) < 2"],
                features=FEATURES | {"b": "bucketize(min_max(amount), 5)", "t": "tokens(town)"},
                on_error="quarantine",
            ),
            {},
        )
    ],
    "append": [(day(n, features=FEATURES), {"append": f"day {n}"}) for n in (1, 2)],
    "cols, target_encode and own functions": [
        (
            day(
                1,
                functions="raw/own.py",
                filter="last_digit(row) != 3",
                features={
                    "*_z": 'z_score(last_digit(cols("row", "user")), over=[row, user])',
                    "both": 'stack(cols("[ru]*"))',
                    "by_user": "target_encode(town, amount > 10)",
                    "by_place": "target_encode(user, amount > 10)",
                },
            ),
            {},
        )
    ],
    "overlapping windows, cut by where": [
        (
            {
                "source": {"files": "raw/day-1-*.csv", "window": {"size": 6, "stride": 2}},
                "split": {"where": {"val": "row[-1] % 100 >= 70"}},
                "features": {"row": "row[0]", "z": "z_score(user)"},
            },
            {},
        )
    ],
    "refit and checks": [
        (day(n, features=FEATURES, refit="new", checks=CHECKS), {"append": f"day {n}"})
        for n in (1, 2)
    ],
    "loaded and sorted joins, and a stratified split": [
        (
            day(
                2,
                join={
                    "place": {"files": "raw/towns.csv", "by": "town"},
                    "last": {"files": "raw/day-[13]-*.csv", "by": "user", "as_of": "row"},
                    "past": {"by": "user", "before": "row", "rows": 3},
                },
                split=SPLIT | {"stratify": "user % 3"},
                features={
                    "size": "z_score(place.size)",
                    "last": "last.amount",
                    "usual": "row_mean(past.amount)",
                    "route": "vocabulary(past.town, over=town)",
                },
                on_error="quarantine",
            ),
            {},
        )
    ],
    "steps of the source and of a joined table": [
        (
            {
                "source": {"files": "raw/day-[23]-*.csv", "steps": STEPS},
                "join": {"usual": {"files": "raw/day-1-*.csv", "by": "user", "steps": BY_USER}},
                "split": SPLIT,
                "functions": "raw/own.py",
                "on_error": "quarantine",
                "features": {name: name for name in ("word", "total", "last", "usual.spread")}
                | {"z": "z_score(total, per=word)"},
            },
            {},
        )
    ],
    "frames, for the source and a table": [
        (
            {
                "source": {"data": "raw/day-1-*.csv", "steps": [{"filter": "user != 3"}]},
                "join": {"last": {"data": "raw/day-0-*.csv", "by": "user", "as_of": "row"}},
                "split": SPLIT,
                "features": FEATURES | {"last": "last.amount"},
            },
            {},
        )
    ],
    "MakeDataset, twice in one pipeline": [
        (
            {
                "join": {"past": {"by": "town", "before": "user", "rows": 2}},
                "split": SPLIT,
                "features": {"row": "row", "id": "vocabulary(town)", "past": "past.row"},
            },
            {"elements": "raw/day-1-*.csv"},
        )
    ],
    "a summary of 14 MB, which goes through the exchange": [
        (day(1, features={"n": "sum(one_hot(user, 400), elementwise=True, per=row)"}), {})
    ],
    "fitted, with no rows left": [
        (day(1, features=FEATURES, output={"path": "first"}), {"runner": "local", "beam_args": []}),
        (day(2, fitted="first", filter="user < 0"), {}),
    ],
}


@pytest.fixture(scope="module")
def raw(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("raw"), np.random.default_rng(0)
    for number, part in np.ndindex(4, 3):
        table = pd.DataFrame(
            {
                "row": np.arange(300) + 1000 * (3 * number + part),
                "user": rng.integers(0, 200, 300),
                "amount": rng.normal(10 * number, 30, 300).round(3),
                "town": rng.choice([f"town {town}" for town in range(number + 4)], 300),
            }
        )
        table.to_csv(folder / f"day-{number}-{part}.csv", index=False)
    with open(folder / "day-3-1.csv", "a") as stream:
        stream.write("1,2\n")
    (folder / "own.py").write_text(OWN)
    (folder / "towns.csv").write_text("town,size\ntown 0,5\ntown 1,70\ntown 3,\n")
    return folder


@pytest.fixture
def routes(cluster, monkeypatch):
    """The options of `shardmill.run` for each runner, with a task for each file."""
    for runner in (LocalRunner, RemoteRunner, DaskRunner):
        monkeypatch.setattr(runner, "piece_bytes", 20_000)
    monkeypatch.setattr(planning, "LOADED_BYTES", 1000)  # Only towns.csv is so small.
    scheduler = [f"--scheduler={cluster.scheduler.address}", "--dask-npartitions=3"]
    processes = ["--direct_running_mode=multi_processing", "--direct_num_workers=2"]
    return {
        "local": {"runner": "local", "beam_args": []},
        "dask": {"runner": "dask", "beam_args": scheduler},
        "processes": {"runner": "FnApiRunner", "beam_args": processes},
    }


def result(dataset):
    """A dataset's content, without the names that differ from run to run."""
    assert strays(dataset) == []
    manifest = shardmill.Manifest.read(dataset)
    return manifest.features, {
        name: (
            part.rows,
            part.steps,
            (part.checks, part.refit, {join: rows.matched for join, rows in part.joins.items()}),
            {split: files.model_dump(exclude={"shards"}) for split, files in part.splits.items()},
            [(dataset / path).read_bytes() for path in part.paths if "quarantine" not in path],
            sorted(
                line for path in part.quarantine for line in (dataset / path).read_text().split()
            ),
        )
        for name, part in manifest.partitions.items()
    }


def frame_of(pattern):
    return pd.concat(map(pd.read_csv, sorted(glob.glob(pattern))))


def with_frames(section):
    return section | {"data": frame_of(section["data"])} if "data" in section else section


def make_datasets(spec, frame, runner="local", beam_args=()):
    """Make the spec's dataset and then a plain one, from dicts in an order of the runner's own."""
    flags = [flag.replace("--scheduler", "--dask_client_address") for flag in beam_args]
    flags = [flag.replace("--dask-npartitions", "--dask_npartitions") for flag in flags]
    runners = {"local": "FnApiRunner", "dask": "apache_beam.runners.dask.dask_runner.DaskRunner"}
    pipeline = beam.Pipeline(runners.get(runner, runner), PipelineOptions(flags))
    dicts = frame.sample(frac=1, random_state=len(runner)).to_dict("records")
    rows, schema = pipeline | beam.Create(dicts), pa.Schema.from_pandas(frame, False)
    _ = rows | shardmill.MakeDataset(spec, schema=schema)
    _ = rows | shardmill.MakeDataset({"output": {"path": "plain"}}, schema=schema)
    with dask.config.set({"dataframe.shuffle.method": "tasks"}):
        outcome = pipeline.run()
        with getattr(outcome, "client", nullcontext()):
            outcome.wait_until_finish()
    assert sorted(read_split(Path("plain"), "train").row) == sorted(frame.row)


def run_all(runs, route, raw, folder, monkeypatch):
    folder.mkdir()
    monkeypatch.chdir(folder)
    for spec, options in runs:
        text = json.dumps({"output": {"path": "out", "shards": 3}} | spec)
        spec = json.loads(text.replace('"raw/', f'"{raw}/'), object_hook=with_frames)
        if "elements" in options:
            make_datasets(spec, frame_of(options["elements"].replace("raw", str(raw))), **route)
        else:
            shardmill.run(spec, **(route | options))
    return folder / "out"


@pytest.mark.parametrize("kind", JOBS)
def test_the_bytes_are_the_same(kind, routes, raw, tmp_path, monkeypatch):
    local, *others = (
        result(run_all(JOBS[kind], route, raw, tmp_path / name, monkeypatch))
        for name, route in routes.items()
    )
    assert all(rows.read for rows, *_ in local[1].values())
    assert others == [local, local]


def test_a_function_that_is_not_deterministic_loses_nothing(routes, raw, tmp_path, monkeypatch):
    features = {"row": "row", "n": "fickle(row)"}
    spec = day(1, functions="raw/own.py", filter="fickle(user) > 1", features=features)
    for name, route in routes.items():
        dataset = run_all([(spec, {})], route, raw, tmp_path / name, monkeypatch)
        rows, counts = read_split(dataset, "train"), shardmill.Manifest.read(dataset).rows
        assert set(rows.n) == {300**power for power in range(5)}
        assert len(rows) == rows.row.nunique() == counts.written["train"]


def test_a_failed_check_says_the_same(routes, raw, tmp_path, monkeypatch):
    amounts = pd.concat(map(pd.read_csv, sorted(raw.glob("day-1-*.csv"))), ignore_index=True).amount
    high = amounts.index[amounts >= 80]
    part, record = divmod(high[0], 300)
    message = f"{len(high)} rows, the first at .*day-1-{part}.csv, record {record}: amount is "
    for name, route in routes.items():
        with pytest.raises(shardmill.CheckError, match=message + str(amounts[high[0]])):
            run_all([(day(1, checks="amount < 80"), {})], route, raw, tmp_path / name, monkeypatch)


FUNCTION = """
import tensorflow as tf
import tensorflow_transform as tft

def steady(inputs):
    return {"row": inputs["row"], "id": tft.compute_and_apply_vocabulary(inputs["town"])}
"""


def test_a_preprocessing_fn_gives_the_same_bytes(routes, raw, tmp_path):
    """TFT changes Keras for its whole process, and cannot fit on Dask, which only applies."""
    (tmp_path / "function.py").write_text(FUNCTION)
    shutil.copytree(raw, tmp_path / "raw")
    runs = []
    for name, route in routes.items():
        own = {"fitted": "local"} if name == "dask" else {"preprocessing_fn": "function:steady"}
        runs.append((day(1, output={"path": name, "shards": 3}, **own), route))
    script = f"import shardmill\nfor spec, route in {runs!r}: shardmill.run(spec, **route)"
    env = os.environ | {"PYTHONPATH": str(Path(shardmill.__file__).parents[1])}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=env, check=True)
    local, *others = (result(tmp_path / name) for name in routes)
    assert set(read_split(tmp_path / "local", "train").id) == set(range(5))
    assert others == [local, local]
