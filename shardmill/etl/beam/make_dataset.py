"""A spec's whole job as one transform, whose source is a `PCollection`."""

import atexit
import hashlib
import random
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import apache_beam as beam
import pyarrow as pa
from apache_beam.transforms.window import GlobalWindows

from shardmill.core import locations
from shardmill.core.errors import DataError, SpecError
from shardmill.core.rows import TRAIN
from shardmill.core.schema import SPLIT
from shardmill.dataset.commit.destination import Destination, new_run
from shardmill.dataset.commit.rules import recipe_of
from shardmill.dataset.commit.store import stored_manifest
from shardmill.etl.beam.broadcast import runs_on_dask
from shardmill.etl.beam.dask_ends import run_every_end
from shardmill.etl.beam.elements import AsBatches
from shardmill.etl.beam.pipeline import build
from shardmill.etl.beam.ptransforms import begin_run, check_split_leaks_nothing, temporary_folder
from shardmill.etl.beam.stages import ExchangeRows, Gather, Receive, Workers
from shardmill.etl.exchange.exchange import KeyRange
from shardmill.etl.exchange.shuffle import ShuffleExchange
from shardmill.etl.fit.leaks import check_folds
from shardmill.etl.identity import check_partition_name, fingerprint, plan_run
from shardmill.etl.job import Job, StagedJob
from shardmill.etl.spec_files import SpecLike, open_spec
from shardmill.etl.steps import intake
from shardmill.etl.steps.data import ELEMENTS, Elements
from shardmill.etl.tasks import TaskSizes
from shardmill.etl.unordered import check_needs_no_order
from shardmill.io.formats.bad_records import BadRecord
from shardmill.io.storage.scratch import Scratch
from shardmill.spec.join import place_text
from shardmill.spec.whole import TFT_ON_DASK

_TASK_BYTES, _SENT_BYTES = 64 << 20, 32 << 20
_SENDERS = 1 << 16
_ENDING_WITH_PROCESS = {"FnApiRunner", "SwitchingDirectRunner", "BundleBasedDirectRunner"}


class MakeDataset(beam.PTransform):
    """A transform that runs a spec's job on its elements, and gives the committed dataset's path.

    The elements are dicts, `beam.Row`s or Arrow batches of `schema`, and the spec has no
    `source.files`. The other arguments are those of `shardmill.run`.

    >>> import apache_beam as beam
    >>> import pyarrow as pa
    >>> spec = {"features": {"km": "z_score(km)"}, "output": {"path": "out/made"}}
    >>> with beam.Pipeline("FnApiRunner") as pipeline:
    ...     rides = pipeline | beam.Create([{"km": 2.5}, {"km": 7.5}])
    ...     _ = rides | shardmill.MakeDataset(spec, schema=pa.schema({"km": pa.float64()}))
    >>> shardmill.load_transform("out/made").apply({"km": [10.0]})["km"].tolist()
    [2.0]
    """

    def __init__(
        self,
        spec: SpecLike,
        *,
        schema: pa.Schema,
        append: str | None = None,
        overwrite: bool = False,
        variables: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(schema, pa.Schema) or not schema.names:
            raise SpecError("`schema` must be a pyarrow.Schema that lists the elements' columns")
        if append is not None:
            check_partition_name(append)
        with open_spec(spec, variables, Elements(schema)) as opened:
            stored = stored_manifest(dataset := opened.output.path)
            plan, inputs, intent = plan_run(opened, stored, append, overwrite=overwrite)
            check_needs_no_order(plan)
            identity = fingerprint(plan, inputs, intent)
            destination = Destination(dataset, "", overwrite, intent)
            if stored and recipe_of(stored.spec) != recipe_of(intent.spec or {}):
                destination.admits(stored, identity, [])  # No elements could make this a rerun.
        self._schema, self._destination = schema, destination
        self._plan, self._identity = plan, identity
        self.label = f"MakeDataset({dataset.rpartition('/')[2]}{f', {append}' if append else ''})"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_plan": None}  # Beam may pickle a transform into the graph.

    def expand(self, elements: beam.PCollection) -> beam.PCollection:
        if not (isinstance(elements, beam.PCollection) and elements.is_bounded):
            raise SpecError("MakeDataset takes a bounded PCollection of rows")
        check_split_leaks_nothing(elements, self._plan.program)
        run_every_end(elements.pipeline)
        if not self._plan.spec.split:
            elements |= "Only train" >> beam.Map(_require_train)
        job, workers = self._begin(elements.pipeline), Workers()
        if not elements.windowing.is_default():
            elements |= "One window" >> beam.WindowInto(GlobalWindows())
        groups = (
            elements
            | beam.ParDo(AsBatches(self._schema, gives_bad_records=True))
            | beam.BatchElements(_SENT_BYTES, _SENT_BYTES, element_size_fn=_size)
        )
        no_rows = elements.pipeline | "No rows" >> beam.Create([[]])  # Even then the job must run.
        staged = (
            (groups, no_rows)
            | beam.Flatten()
            | "Send" >> beam.Map(job.bind(_send))
            | ExchangeRows(job.exchange, "elements", job.bind(_admit, self._identity))
            | "Stage" >> beam.ParDo(Receive(job.bind(intake.stage_elements), job.exchange, workers))
            | "List" >> Gather(job.bind(intake.list_elements))
        )
        return build(staged, job, workers)

    def _begin(self, pipeline: beam.Pipeline) -> StagedJob:
        """Leave the job where the workers find it, as a launcher does."""
        plan, destination = self._plan, replace(self._destination, run=new_run())
        if plan.preprocessor and not plan.earlier_fit and runs_on_dask(pipeline):
            raise SpecError(TFT_ON_DASK, ("preprocessing_fn",))
        temporary = temporary_folder(pipeline)
        begin_run(destination, temporary)
        runners = {kind.__name__ for kind in type(pipeline.runner).__mro__}
        if runners & _ENDING_WITH_PROCESS and locations.is_local(destination.dataset):
            atexit.register(destination.abandon)  # Nobody else sees that the pipeline has failed.
        scratch = destination.scratch_in(temporary) if temporary else destination.scratch
        sizes = TaskSizes(_TASK_BYTES, _TASK_BYTES)
        job = Job(plan, destination, "", ShuffleExchange(Scratch(scratch)), sizes, 0)
        intake.stage_frames(job)
        return job.stage(None)


def _require_train(element: Any) -> Any:
    """The element, unless it holds rows that an earlier transform has held out."""
    if isinstance(element, pa.RecordBatch | pa.Table) and SPLIT in element.schema.names:
        for name in set(element[SPLIT].unique().to_pylist()) - {TRAIN}:
            raise DataError(
                f"some rows are in the split {name!r}, but MakeDataset would make them train; "
                "give its spec a `split`, or keep their splits with FitAndApply and WriteDataset"
            )
    return element


def _size(batch: Any) -> int:
    return len(batch.content) + 1 if isinstance(batch, BadRecord) else batch.nbytes + 1


def _send(job: Job, batches: Any) -> Any:
    # The number only spreads the adding up, and the host's generator is not ours to draw from.
    return random.SystemRandom().randrange(_SENDERS), intake.send_elements(job, batches)


def _admit(job: Job, planned: str, received: intake.Received) -> list[KeyRange[int]]:
    """Judge the run as a launcher does, now that its content is known, and plan the exchange."""
    destination, inputs = job.destination, received.inputs
    (file,) = inputs[0].files
    for join in job.plan.all_joins:
        tables = [] if join.table.is_source else job.inputs(join.table.name)
        if received.rows and any(listed.path == file.path for listed in tables):
            raise SpecError(
                f"{place_text(join.at)}.data holds the rows of {ELEMENTS}, so a row could match "
                "itself and read its own label; leave `data` out to join the source itself"
            )
    identity = hashlib.sha256(f"{planned} {file}".encode()).hexdigest()
    destination.admits(stored_manifest(destination.dataset), identity, [file])
    check_folds(job.plan, inputs, destination.intent)
    job.receive(inputs, identity)
    return intake.element_ranges(job, received)
