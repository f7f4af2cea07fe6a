"""Every end of a user's pipeline on Beam's Dask runner, which computes only the last one."""

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.pipeline import AppliedPTransform, PipelineVisitor
from apache_beam.runners.runner import PipelineResult, PipelineRunner

from shardmill.etl.beam.broadcast import runs_on_dask


def run_every_end(pipeline: beam.Pipeline) -> None:
    """Have a pipeline on Dask join its ends when it is run, since more may be added until then."""
    if not runs_on_dask(pipeline) or isinstance(pipeline.runner, _JoiningEnds):
        return
    kind = type(pipeline.runner)
    runner: PipelineRunner = object.__new__(type(kind.__name__, (_JoiningEnds, kind), {}))
    vars(runner).update(vars(pipeline.runner))  # A copy: other pipelines may share the original.
    pipeline.runner = runner


class _JoiningEnds:
    """An addition to a runner's class, which gives a pipeline a last end that needs the others."""

    def run_pipeline(self, pipeline: beam.Pipeline, options: PipelineOptions) -> PipelineResult:
        pipeline.visit(finder := _EndFinder())
        if len(ends := finder.ends) > 1:
            name = f"Every end {len(finder.made)}"  # A pipeline may be run again, with more ends.
            emptied = [
                end | f"{name}: {at}" >> beam.FlatMap(_nothing) for at, end in enumerate(ends)
            ]
            _ = emptied | name >> beam.Flatten()
        return super().run_pipeline(pipeline, options)  # type: ignore[misc]


class _EndFinder(PipelineVisitor):
    def __init__(self) -> None:
        self.made: list[beam.PCollection] = []
        self._used: set[beam.PCollection] = set()

    def visit_transform(self, transform_node: AppliedPTransform) -> None:
        outputs = transform_node.outputs.values()
        self.made += [output for output in outputs if isinstance(output, beam.PCollection)]
        self._used.update(transform_node.inputs)
        self._used.update(side.pvalue for side in transform_node.side_inputs)

    @property
    def ends(self) -> list[beam.PCollection]:
        return [output for output in self.made if output not in self._used]


def _nothing(_: object) -> list[object]:
    return []
