"""The commands and their flags. Each imports its work when called, so that `--help` is quick."""

import json
from typing import Annotated

import typer
from typer import Argument, Option

import shardmill
from shardmill.cli.failures import reporting_failures
from shardmill.core.errors import SpecError
from shardmill.report.text import printable

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_Spec = Annotated[
    str, Argument(metavar="SPEC", help="A spec file: a path, or a gs:// or s3:// URL.")
]
_Dataset = Annotated[str, Argument(metavar="DATASET", help="The folder that a run wrote.")]
_Variables = Annotated[
    list[str] | None,
    Option("--set", metavar="NAME=VALUE", help="Fill {{ NAME }} in the spec. Repeatable."),
]
_SourceOptions = Annotated[
    list[str] | None,
    Option(
        "--source",
        metavar="KEY=VALUE",
        help="A key of a spec's `source`, such as encoding=cp1252 or csv.day_first=true.",
    ),
]
_Rows = Annotated[int, Option(metavar="N", min=0, help="How many rows to show.")]


def _show_version(asked: bool) -> None:
    if asked:
        print(f"shardmill {shardmill.__version__}")
        raise typer.Exit


@app.callback()
def _shardmill(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Raw shards in; split, scaled and shuffled TFRecords out.

    Exit codes: 1 failed run, 2 bad spec or argument, 3 bad data, 4 failed check.
    """


@app.command()
def init(
    files: Annotated[list[str], Argument(metavar="FILES...", help="Files, folders or globs.")],
    output: Annotated[
        str | None,
        Option("-o", "--output", metavar="SPEC", help="By default, named after the files."),
    ] = None,
    label: Annotated[str | None, Option(metavar="COLUMN", help="The column to predict.")] = None,
    source: _SourceOptions = None,
) -> None:
    """Look at data, and write a spec that runs as it is."""
    with reporting_failures():
        from shardmill.cli.init import write_spec
        from shardmill.cli.survey import advising_flags, source_options

        with advising_flags():
            write_spec(files, output, label, source_options(_pairs("--source", source)))


@app.command()
def plan(
    spec: _Spec,
    variables: _Variables = None,
    rows: _Rows = 5,
    append: Annotated[
        str | None,
        Option(metavar="NAME", help="Plan to add this partition, with the dataset's fit."),
    ] = None,
) -> None:
    """Check a spec against its inputs, and preview the output."""
    with reporting_failures():
        from shardmill.cli.plan import show_plan

        show_plan(spec, _pairs("--set", variables), rows, append)


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def run(
    context: typer.Context,
    spec: _Spec,
    runner: Annotated[str, Option(metavar="NAME", help="local, dask or dataflow.")] = "local",
    workers: Annotated[
        int | None, Option(metavar="N", min=1, help="Locally, one per core unless given.")
    ] = None,
    variables: _Variables = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace the dataset that is there.")
    ] = False,
    append: Annotated[
        str | None, Option(metavar="NAME", help="Add the rows to the dataset as this partition.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object, for scripts.")] = False,
) -> None:
    """Run a spec and write its dataset.

    Any other flag after SPEC goes to the runner and to Beam.
    """
    from shardmill.runners.local.tuning import tune_process

    with reporting_failures(as_json):
        tune_process()
        from shardmill.cli.run import run_spec

        if spec.startswith("-"):
            raise SpecError(f"{spec} is not a flag of `run`; the runner's flags go after SPEC")
        run_spec(
            spec,
            as_json,
            runner=runner,
            workers=workers,
            variables=_pairs("--set", variables),
            overwrite=overwrite,
            append=append,
            beam_args=context.args,
        )


@app.command()
def inspect(
    path: Annotated[str, Argument(metavar="PATH", help="A dataset, or a file, folder or glob.")],
    rows: _Rows = 5,
    reads_all: Annotated[bool, Option("--all", help="Read every row, not a sample.")] = False,
    source: _SourceOptions = None,
) -> None:
    """Show the columns, statistics and first rows of any data."""
    with reporting_failures():
        from shardmill.cli.inspect import inspect_path
        from shardmill.cli.survey import advising_flags, source_options

        with advising_flags():
            inspect_path(path, source_options(_pairs("--source", source)), rows, reads_all)


@app.command()
def verify(dataset: _Dataset) -> None:
    """Check a dataset's files against its manifest."""
    with reporting_failures():
        from shardmill.cli.verify import verify_dataset

        verify_dataset(dataset)


@app.command()
def report(
    dataset: _Dataset,
    output: Annotated[
        str | None,
        Option("-o", "--output", metavar="FILE", help="By default, report.html in the dataset."),
    ] = None,
) -> None:
    """Write an HTML page about a dataset, warnings first."""
    with reporting_failures():
        from shardmill.report.page import write_report

        path, warnings = write_report(dataset, output)
        for warning in warnings:
            print(printable(f"{warning.kind}: {warning.message}"))
        print(f"Wrote {printable(path)}")


@app.command()
def export(
    dataset: _Dataset,
    folder: Annotated[str, Argument(metavar="DIR", help="Where to write the SavedModel.")],
    functions: Annotated[
        str | None,
        Option(metavar="FILE", help="The .py file or module of the features' own functions."),
    ] = None,
    sample: Annotated[
        str | None,
        Option(metavar="FILE", help="Rows on which to compare own functions with their twins."),
    ] = None,
) -> None:
    """Save a dataset's fitted transform as a SavedModel."""
    with reporting_failures():
        transform = shardmill.load_transform(dataset, functions=functions, sample=sample)
        transform.export(folder)
        for column, name in transform.signature_names.items():
            if name != column:
                print(f"The signature takes {column!r} as {name}")
        print(f"Wrote {folder}")


@app.command()
def convert(
    dataset: _Dataset,
    folder: Annotated[str, Argument(metavar="DIR", help="A new or empty folder, or a URL.")],
    partition: Annotated[
        list[str] | None, Option(metavar="NAME", help="Copy only this partition. Repeatable.")
    ] = None,
) -> None:
    """Copy a dataset's rows to Parquet, with a folder for each split."""
    with reporting_failures():
        rows = shardmill.convert(dataset, folder, partitions=partition)
        splits = ", ".join(f"{split} {count:,}" for split, count in rows.items())
        print(printable(f"Wrote {sum(rows.values()):,} rows to {folder}: {splits}"))


@app.command()
def drop(
    dataset: _Dataset,
    partitions: Annotated[list[str], Argument(metavar="PARTITION...", help="Their names.")],
) -> None:
    """Remove partitions from a dataset, and delete their shards."""
    with reporting_failures():
        shardmill.drop_partitions(dataset, partitions)
        print(f"Dropped {', '.join(partitions)} from {dataset}")


@app.command(name="compile")
def compile_(
    workers: Annotated[
        int | None, Option(metavar="N", min=1, help="Processes; one per core unless given.")
    ] = None,
) -> None:
    """Compile all kernels now, so that no job or server has to."""
    with reporting_failures():
        from shardmill.cli.compile import compile_kernels

        compile_kernels(workers)


@app.command()
def schema() -> None:
    """Print the JSON Schema of a spec, for editors."""
    from shardmill.spec.json_schema import json_schema

    print(json.dumps(json_schema(), indent=1))


def _pairs(flag: str, pairs: list[str] | None) -> dict[str, str]:
    values = {}
    for pair in pairs or ():
        name, equals, value = pair.partition("=")
        if not equals:
            raise SpecError(f"{flag} {pair}: write it as NAME=VALUE")
        values[name] = value
    return values
