"""Where a job runs. Importing this package imports neither Beam nor TensorFlow."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shardmill.etl.launch import Outcome
    from shardmill.etl.monitor import Monitor
    from shardmill.etl.spec_file import SpecLike
    from shardmill.io.manifest import Manifest

__all__ = ["run"]


def run(
    spec: "SpecLike",
    *,
    runner: str = "local",
    workers: int | None = None,
    variables: Mapping[str, str] | None = None,
    overwrite: bool = False,
    append: str | None = None,
    beam_args: Sequence[str] = (),
) -> "Manifest | None":
    """Run a job, given as the path of a spec file, a dict of the same keys, or a `Spec`."""
    from shardmill.etl.monitor import Monitor

    return run_watched(
        spec,
        Monitor(),
        runner=runner,
        workers=workers,
        variables=variables,
        overwrite=overwrite,
        append=append,
        beam_args=beam_args,
    ).manifest


def run_watched(
    spec: "SpecLike",
    monitor: "Monitor",
    *,
    runner: str = "local",
    workers: int | None = None,
    variables: Mapping[str, str] | None = None,
    overwrite: bool = False,
    append: str | None = None,
    beam_args: Sequence[str] = (),
) -> "Outcome":
    from shardmill.etl.launch import launch
    from shardmill.etl.spec_file import open_spec
    from shardmill.runners.local import LocalRunner

    with open_spec(spec, variables) as opened:
        chosen = LocalRunner(workers, beam_args)
        return launch(opened, chosen, monitor, overwrite=overwrite, append=append)
