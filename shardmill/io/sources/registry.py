"""The source formats, and how a file's name picks one."""

import posixpath
import re
from importlib import import_module

from shardmill.errors import SpecError, did_you_mean
from shardmill.io.sources.format import Format
from shardmill.io.sources.spec import SourceSpec

# Name -> (module, class, suffixes). A module is imported only by a job that reads its format.
FORMATS = {
    "npy": ("npy", "NpyFormat", ("npy",)),
    "tfrecord": ("tfrecord", "TFRecordFormat", ("tfrecord", "tfrecords", "tfrec", "tfr", "record")),
}


def format_name(path: str) -> str:
    """By the last known suffix, as in `a.tfrecord-00000-of-00008.gz`. TFRecords often have none."""
    for suffix in reversed(re.findall(r"\.([a-z0-9]+)", posixpath.basename(path).lower())):
        for name, (_, _, suffixes) in FORMATS.items():
            if suffix in suffixes:
                return name
    return "tfrecord"


def choose_format(spec: SourceSpec, paths: list[str]) -> Format:
    examples = {spec.format or format_name(path): path for path in reversed(paths)}
    if len(examples) > 1:
        listed = " and ".join(f"{path} ({name})" for name, path in examples.items())
        message = f"the files are of several formats: {listed}; narrow the glob, or set `format`"
        raise SpecError(message, ("source",))
    (name,) = examples
    if name not in FORMATS:
        message = f"unknown format {name!r}; {did_you_mean(name, FORMATS)}"
        raise SpecError(message, ("source", "format"))
    module, class_name, _ = FORMATS[name]
    reader = getattr(import_module(f"shardmill.io.sources.{module}"), class_name)
    if spec.arrays and not reader.aligns:
        raise SpecError(f"{name} files cannot be aligned as `arrays`", ("source", "arrays"))
    return reader(spec)
