"""Finding, following and cancelling a job on the Dataflow service."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from apache_beam.options.pipeline_options import GoogleCloudOptions, PipelineOptions

from shardmill.core.errors import ShardmillError, SpecError
from shardmill.runners.remote import worker_error

try:
    from apache_beam.runners.dataflow.internal.apiclient import DataflowApplicationClient
    from google.api_core.exceptions import GoogleAPIError
    from google.api_core.retry import Retry
except ImportError:
    raise SpecError("this runner needs shardmill's `gcp` extra: install shardmill[gcp]") from None

_log = logging.getLogger(__name__)
_FINAL_STATES = ("done", "failed", "cancelled", "drained", "updated")
_FIRST_PAUSE, _LONGEST_PAUSE = 0.2, 15.0


class LostContactError(ShardmillError):
    """The job may still be running, so its files must stay."""

    left_running = True


class Service:
    def __init__(self, flags: Sequence[str]) -> None:
        options = PipelineOptions(flags)
        cloud = options.view_as(GoogleCloudOptions)
        self._project, self._region = cloud.project, cloud.region
        self._client = DataflowApplicationClient(options)

    def page(self, job_id: str) -> str:
        console = "https://console.cloud.google.com/dataflow/jobs"
        return f"{console}/{self._region}/{job_id}?project={self._project}"

    def active_job(self, name: str) -> str | None:
        # Beam's own look-up overlooks a job that is still starting.
        request = {"project_id": self._project, "location": self._region, "filter": "ACTIVE"}
        try:
            jobs = self._client._jobs_client.list_jobs(request, retry=Retry())
            return next((job.id for job in jobs if job.name == name), None)
        except (GoogleAPIError, OSError) as error:
            where = f"{self._project} in {self._region}"
            raise ShardmillError(f"cannot list the Dataflow jobs of {where}: {error}") from None

    def wait(self, job_id: str) -> None:
        """Return once the job has succeeded, or raise its error."""
        try:
            state = self._final_state(job_id)
            errors = list(self._errors(job_id)) if state == "failed" else []
        except Exception as error:
            raise LostContactError(
                f"lost contact with the Dataflow job {job_id}, which may still be running; "
                f"run the same command again to reattach ({error})"
            ) from None
        if state != "done":
            cause = f": {_last_line(errors[0])}" if errors else ""
            raise worker_error("\n".join(errors)) or ShardmillError(
                f"the Dataflow job ended as {state}{cause}; see {self.page(job_id)}"
            )

    @contextmanager
    def cancelling_on_interrupt(self, name: str) -> Iterator[None]:
        try:
            yield
        except (KeyboardInterrupt, SystemExit):
            if job_id := self.active_job(name):
                _log.info("Cancelling job %s", job_id)
                self._client.modify_job_state(job_id, "JOB_STATE_CANCELLED")
            raise

    def _final_state(self, job_id: str) -> str:
        state, pause = None, _FIRST_PAUSE
        while True:
            now = self._client.get_job(job_id).current_state.name.removeprefix("JOB_STATE_").lower()
            if now in _FINAL_STATES:
                return now
            if now != state:
                _log.info("The job is %s", (state := now).replace("_", " "))
            time.sleep(pause)
            pause = min(1.5 * pause, _LONGEST_PAUSE)

    def _errors(self, job_id: str) -> Iterator[str]:
        token = None
        while token != "":
            messages, token = self._client.list_messages(
                job_id, page_token=token, minimum_importance="JOB_MESSAGE_ERROR"
            )
            yield from (message.message_text for message in messages)


def _last_line(message: str) -> str:
    """Of a traceback, the line that names the error."""
    return message.strip().rpartition("\n")[2].strip()
