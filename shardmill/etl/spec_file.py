"""Spec files: YAML with variables, and errors that point at a line."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import yaml

from shardmill.errors import SpecError
from shardmill.etl.spec import Spec, validate
from shardmill.io import files

SpecLike = Spec | Mapping[str, Any] | str | os.PathLike[str]


@contextmanager
def open_spec(given: SpecLike, variables: Mapping[str, str] | None = None) -> Iterator[Spec]:
    """The spec, with absolute paths. A `SpecError` raised in the block is given its place."""
    try:
        if isinstance(given, Spec | Mapping):
            spec = validate(Spec, given)
            yield spec.relative_to(spec.folder)
        else:
            path = files.resolve(os.fspath(given), os.getcwd())
            spec = validate(Spec, yaml.safe_load(files.read_bytes(path)))
            yield spec.relative_to(os.path.dirname(path))
    except SpecError as error:
        place = ".".join(map(str, error.at))
        raise SpecError(f"{place}: {error}" if place else str(error)) from None
