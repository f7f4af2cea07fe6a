"""Each day: wait for the day's flights, add them to the dataset, and verify it."""

import os
import subprocess
import sys
from datetime import UTC, datetime, time, timedelta
from pathlib import Path

from airflow.timetables.interval import CronDataIntervalTimetable

from shardmill.runners.airflow import ShardmillOperator

try:
    from airflow.sdk import dag, task
except ImportError:  # Airflow 2.
    from airflow.decorators import dag, task

HERE = Path(__file__).parent
PYTHON = os.environ.get("SHARDMILL_PYTHON", sys.executable)  # Of the environment with Beam.


def day_of(dag_run):
    """The day that a run adds.

    A scheduled or backfilled run is dated by the midnight at which its day began. One that is
    triggered by hand has the time of the trigger, or in Airflow 3 perhaps no date, and adds the
    last full day.
    """
    moment = (dag_run.logical_date or dag_run.run_after).astimezone(UTC)
    names_its_day = dag_run.logical_date and moment.time() == time.min
    return str(moment.date() if names_its_day else moment.date() - timedelta(days=1))


@dag(
    # In Airflow 3 a plain "@daily" dates a run by the day that has just begun, and has no data yet.
    schedule=CronDataIntervalTimetable("@daily", timezone="UTC"),
    start_date=datetime(2013, 1, 1, tzinfo=UTC),
    catchup=False,
    user_defined_macros={"day_of": day_of},
)
def flights():
    @task.sensor(poke_interval=60, timeout=6 * 3600, mode="reschedule")
    def wait_for_input(dag_run=None):
        # The first shard appears before the last, so wait for the writer's marker.
        return (HERE / "raw" / day_of(dag_run) / "_SUCCESS").exists()

    prepare = ShardmillOperator(
        task_id="prepare",
        spec=HERE / "flights.yaml",
        variables={"day": "{{ day_of(dag_run) }}"},
        append="{{ day_of(dag_run) }}",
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
