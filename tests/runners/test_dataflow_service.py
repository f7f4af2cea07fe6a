"""`Service` against a fake of the REST API. These fail if Beam's internal client changes."""

import _thread

import pytest
from apache_beam.internal.gcp import auth

from shardmill.core.errors import ShardmillError
from shardmill.runners.dataflow.service import Service
from tests.gcs import serving
from tests.runners.fake_dataflow import FakeDataflow


@pytest.fixture
def fake(gcs, monkeypatch):
    # Beam looks for credentials in places that ignore --no_auth.
    monkeypatch.setattr(auth._Credentials, "_credentials_init", True)
    fake = FakeDataflow()
    fake.jobs.append({"id": "old", "name": "job", "currentState": "JOB_STATE_RUNNING"})
    with serving(fake.answer) as port:
        place = ["--project=some-project", "--region=europe-west4"]
        fake.service = Service(
            [*place, "--no_auth", f"--dataflow_endpoint=http://localhost:{port}"]
        )
        yield fake


def test_a_running_job_is_found_followed_and_cancelled(fake):
    assert (fake.service.active_job("job"), fake.service.active_job("other")) == ("old", None)
    with pytest.raises(KeyboardInterrupt), fake.service.cancelling_on_interrupt("job"):
        raise KeyboardInterrupt
    assert fake.jobs[0]["currentState"] == "JOB_STATE_CANCELLED"
    fake.jobs[0]["currentState"], fake.errors = "JOB_STATE_FAILED", ["Out of quota"]
    with pytest.raises(ShardmillError, match="ended as failed: Out of quota"):
        fake.service.wait("old")


@pytest.mark.parametrize(
    "stopping",
    [{"currentState": "JOB_STATE_CANCELLING"}, {"requestedState": "JOB_STATE_CANCELLED"}],
)
def test_a_job_that_is_being_cancelled_is_waited_out_and_not_adopted(fake, stopping):
    fake.jobs[0] |= stopping
    states = iter([{}, {}, {"currentState": "JOB_STATE_CANCELLED"}])
    fake.on_poll = lambda job: job.update(next(states))
    assert fake.service.active_job("job") is None
    assert fake.jobs[0]["currentState"] == "JOB_STATE_CANCELLED"


def test_an_interrupt_while_waiting_does_not_cancel_twice(fake):
    fake.jobs[0]["currentState"] = "JOB_STATE_CANCELLING"
    fake.on_poll = lambda _: _thread.interrupt_main()
    with pytest.raises(KeyboardInterrupt), fake.service.cancelling_on_interrupt("job"):
        fake.service.active_job("job")
    assert fake.jobs[0]["currentState"] == "JOB_STATE_CANCELLING"
