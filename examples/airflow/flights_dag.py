"""Each day: wait for the day's flights, add them to the dataset, and verify it."""

import os
import subprocess
import sys
from datetime import datetime
from pathlib import Path

from airflow.sdk import dag, task

from shardmill.runners.airflow import ShardmillOperator

HERE = Path(__file__).parent
PYTHON = os.environ.get("SHARDMILL_PYTHON", sys.executable)  # Of the environment with Beam.


@dag(schedule="@daily", start_date=datetime(2013, 1, 1), catchup=False)
def flights():
    @task.sensor(poke_interval=60, timeout=6 * 3600, mode="reschedule")
    def wait_for_input(ds=None):
        # The first shard appears before the last, so wait for the writer's marker.
        return (HERE / "raw" / ds / "_SUCCESS").exists()

    prepare = ShardmillOperator(
        task_id="prepare",
        spec=HERE / "flights.yaml",
        variables={"day": "{{ ds }}"},
        append="{{ ds }}",
        python=PYTHON,
        retries=2,
    )

    @task
    def verify(result):
        print(f"Verifying {result['manifest']}, which gained {result['rows']['written']}")
        subprocess.run([PYTHON, "-m", "shardmill", "verify", result["path"]], check=True)

    wait_for_input() >> prepare
    verify(prepare.output)


flights()
