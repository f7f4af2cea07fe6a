"""The operator in real Airflow, whose environment `make airflow-env` builds without Beam."""

import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import shardmill
from examples.flights.raw_flights import write_raw
from shardmill.io.dataset.commit.staging import Staging
from shardmill.io.dataset.manifest import Manifest
from tests.jobs import read_records, shard_paths

ROOT = Path(__file__).parents[2]
BIN = ROOT / ".venv-airflow" / "bin"
DAY = "2013-01-01"

# Runs one operator, and reacts to SIGTERM as Airflow's task runner does.
TASK = """
import json, signal, sys
from shardmill.runners.airflow import ShardmillOperator
assert not {"apache_beam", "tensorflow", "numpy"} & sys.modules.keys()
operator = ShardmillOperator(task_id="task", **json.loads(sys.argv[1]))
signal.signal(signal.SIGTERM, lambda *_: operator.on_kill())
try:
    operator.execute({})
except Exception as error:
    print(f"{type(error).__name__}: {error}")
"""


@pytest.fixture
def env(tmp_path):
    assert (BIN / "airflow").exists(), "run `make airflow-env` first"
    return os.environ | {
        "AIRFLOW_HOME": str(tmp_path / "airflow"),
        "AIRFLOW__CORE__DAGS_FOLDER": str(tmp_path / "dags"),
        "AIRFLOW__CORE__LOAD_EXAMPLES": "False",
        "OTEL_SDK_DISABLED": "true",
        "SHARDMILL_PYTHON": sys.executable,
    }


def airflow(env, *arguments):
    done = subprocess.run([BIN / "airflow", *arguments], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-5000:]
    return done.stdout + done.stderr


def start_task(env, **arguments):
    arguments = json.dumps({"python": sys.executable, **arguments}, default=str)
    command = [BIN / "python", "-c", TASK, arguments]
    return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True, process_group=0)


def test_the_example_dag_writes_the_records_of_a_direct_run(tmp_path, env):
    ignored = shutil.ignore_patterns("raw", "out")
    dags = shutil.copytree(ROOT / "examples/airflow", tmp_path / "dags", ignore=ignored)
    direct = tmp_path / "direct"
    write_raw(dags / "raw" / DAY, rows=842)
    (dags / "raw" / DAY / "_SUCCESS").touch()
    shutil.copytree(dags, direct)
    airflow(env, "db", "migrate")
    log = airflow(env, "dags", "test", "flights", DAY)
    expected = shardmill.run(direct / "flights.yaml", variables={"day": DAY}, workers=1)

    dataset = dags / "out/flights"
    assert list(Manifest.read(dataset).partitions) == [DAY]
    for split, count in expected.rows.written.items():
        ours, theirs = (
            [record for path in shard_paths(folder, split) for record in read_records(path)]
            for folder in (dataset, direct / "out/flights")
        )
        assert ours == theirs and len(ours) == count > 0
    with closing(sqlite3.connect(tmp_path / "airflow/airflow.db")) as database:
        states = dict(database.execute("select task_id, state from task_instance"))
        ((xcom,),) = database.execute("select value from xcom where task_id = 'prepare'")
    assert states == dict.fromkeys(["wait_for_input", "prepare", "verify"], "success")
    assert json.loads(xcom) == {
        "status": "written",
        "path": str(dataset),
        "manifest": str(dataset / "manifest.json"),
        "rows": expected.rows.model_dump(),
    }
    assert "fit 1" in log


def test_a_bad_spec_fails_without_retries_and_variables_stay_text(tmp_path, env):
    spec = tmp_path / "my spec.yaml"
    spec.write_text("source: {files: '{{ day }}.npy'}\noutput: {path: out}")
    output = start_task(env, spec=spec, variables={"day": "a=b; $(c) --d"}).communicate()[0]
    last = output.splitlines()[-1]
    assert last.startswith("AirflowFailException: ") and "/a=b; $(c) --d.npy" in last


def test_killing_the_task_stops_the_job_cleanly(tmp_path, env):
    np.save(tmp_path / "x.npy", np.arange(10.0))
    (spec := tmp_path / "spec.yaml").write_text("source: {files: x.npy}\noutput: {path: out}")
    with Staging(str(tmp_path / "out")).lock():  # The job waits for it, so it cannot finish first.
        task = start_task(env, spec=spec)
        while len(os.listdir(tmp_path / "out/_staging")) < 2:
            assert task.poll() is None, task.communicate()[0]
            time.sleep(0.05)
        os.killpg(task.pid, signal.SIGTERM)
    assert task.communicate()[0].splitlines()[-1] == "AirflowException: stopped by SIGTERM"
    assert list(tmp_path.glob("out/*")) == []
