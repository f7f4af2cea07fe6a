"""Files named on the command line, and a profile of what they hold."""

import glob
from dataclasses import dataclass, field
from typing import Any

from shardmill.core import locations
from shardmill.core.columns import Column
from shardmill.core.errors import SpecError
from shardmill.io.formats.bad_records import BadRecord
from shardmill.io.sources.source import Source
from shardmill.report.profile import Profile
from shardmill.report.sample import Sample
from shardmill.report.text import counted
from shardmill.spec.source import SourceSpec
from shardmill.spec.whole import validate

SURVEY_BYTES = 128 << 20


@dataclass
class Survey:
    sample: Sample
    profiles: dict[str, Profile]
    first: dict[str, Column] = field(default_factory=dict)  # The first batch.
    rows: int = 0
    bad_records: int = 0
    first_bad: BadRecord | None = None

    @classmethod
    def of(cls, sample: Sample) -> "Survey":
        survey = cls(sample, {name: Profile(kind) for name, kind in sample.source.schema.items()})
        for _, chunk in sample.chunks(survey._reject):
            survey.first = survey.first or chunk.columns
            survey.rows += len(chunk.records)
            for name, column in chunk.columns.items():
                survey.profiles[name].add(column)
        return survey

    @property
    def extent(self) -> str:
        rows = counted(self.rows, "row")
        return f"all {rows}" if self.sample.is_whole else f"a sample of {rows}"

    def _reject(self, record: BadRecord) -> None:
        self.bad_records += 1
        self.first_bad = self.first_bad or record


def as_glob(argument: str) -> str:
    """An absolute glob. The name of something that exists is not a pattern."""
    path = locations.resolve(argument, ".")
    if locations.is_local(path) and glob.glob(glob.escape(path)):
        return glob.escape(path)
    return locations.resolve_glob(argument, locations.resolve(".", "."))


def source_options(pairs: dict[str, str]) -> dict[str, Any]:
    """From `--source csv.decimal=,` to the keys of a spec's `source`."""
    options: dict[str, Any] = {}
    for key, value in pairs.items():
        section, dot, inner = key.partition(".")
        if section in ("files", "arrays") or type(options.get(section, {})) is not dict:
            raise SpecError(f"--source cannot set {key}")
        options[section] = options.get(section, {}) | {inner: value} if dot else value
    return options


def sample_files(globs: Any, options: dict[str, Any], budget: float) -> Sample:
    try:
        spec = validate(SourceSpec, {"files": globs, **options})
    except SpecError as error:
        raise SpecError(f"--source {'.'.join(map(str, error.at))}: {error}") from None
    return Sample(*Source.open(spec), budget)
