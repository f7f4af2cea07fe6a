"""The files that a spec's expressions name."""

import re

from shardmill.core import locations
from shardmill.core.errors import SpecError
from shardmill.io.storage import files


def read_lines(folder: str, name: str) -> list[str]:
    """The lines of a `lookup` file, whose relative `name` starts at `folder`."""
    path = locations.resolve(name, folder)
    try:
        text = files.read_bytes(path).decode("utf-8-sig", "surrogateescape")
    except OSError as error:
        raise SpecError(f"cannot read {path}: {error.strerror or error}") from None
    if "\0" in text:
        raise SpecError(f"{path} holds zero bytes, as UTF-16 does; save it as UTF-8")
    return re.split(r"\r\n|\n|\r", text.rstrip("\r\n")) if text else []
