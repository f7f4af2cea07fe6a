"""Brings a stored manifest or fit to the newest format, as it is opened.

No other module asks how old a file is. The formats are described in docs/formats.md.
"""

import json
import posixpath
from typing import Any

from shardmill.core import locations
from shardmill.core.errors import DataError
from shardmill.io.storage import files

MANIFEST_VERSION = 2
FIT_VERSION = 3
STATE = "state.json"

StoredJson = dict[str, Any]

# The operations of fit formats 1 and 2 whose result is a boolean, whatever their input is.
_CONDITIONS = {"compare", "not", "or", "and", "any", "all", "is_missing", "is_nan", "matches"}


def upgrade(stored: StoredJson, path: str) -> StoredJson:
    """The JSON of the manifest or `state.json` at `path`, with what its format lacked filled in."""
    is_fit = posixpath.basename(path) == STATE
    newest = FIT_VERSION if is_fit else MANIFEST_VERSION
    if stored["format_version"] > newest:
        raise DataError(f"{path} was written by a newer shardmill; upgrade to read it")
    if stored["format_version"] == newest:
        return stored
    upgraded = _upgrade_fit(stored) if is_fit else _upgrade_manifest(stored, path)
    return upgraded | {"format_version": newest}


def _upgrade_fit(state: StoredJson) -> StoredJson:
    lacking: StoredJson = {"patterns": {}, "nan_inputs": None, "cut_points": None}
    lacking |= {"joins": None, "steps": [], "file_types": {}}
    # Imported here because it needs the compiler, which reading a manifest does not.
    from shardmill.dataset.released_results import results_by_text

    misread = ["folder with =", "quoted missing word"]
    if state.get("edition", 1) == 1:
        misread += ["decimal", "permuted tensor"]
    return lacking | state | {"misread": misread, "results": results_by_text(state)}


def _upgrade_manifest(manifest: StoredJson, path: str) -> StoredJson:
    joined_files: list[StoredJson] = []
    for partition in manifest["partitions"].values():
        partition["fit"] = partition.get("fit") or manifest.get("fitted")
        for join in partition.get("joins", {}).values():
            start = len(joined_files)
            joined_files += join.get("inputs", [])
            join["inputs"] = [[start, len(joined_files)]]
    is_time = _cast_features(posixpath.dirname(path), manifest.get("fitted"))
    return manifest | {
        "joined_files": joined_files,
        "times": [name for name in is_time if is_time[name]],
        "booleans": [name for name in is_time if not is_time[name]],
    }


def _cast_features(dataset: str, fit: str | None) -> dict[str, bool]:
    """The features that the job cast to int64: True for a timestamp, and False for a boolean."""
    if fit is None:
        return {}
    try:
        state = json.loads(files.read_bytes(locations.join(dataset, fit, STATE)))
    except (FileNotFoundError, ValueError):  # The shards can be read without their fit.
        return {}
    nodes = state["nodes"]

    def is_time(node: StoredJson) -> bool:
        if node["op"] == "input":
            return state["inputs"].get(node["options"]["name"], "").startswith("timestamp")
        if node["op"] == "own":
            return node["options"]["returns"].startswith("timestamp")
        if node["op"] in _CONDITIONS or node["op"] == "cast":
            return False
        return node["op"] == "as_time" or any(is_time(nodes[at]) for at in node["inputs"])

    return {
        name: is_time(nodes[node["inputs"][0]])
        for name, node in ((name, nodes[at]) for name, at in state["features"].items())
        if node["op"] == "cast" and node["options"]["dtype"] == "int64"
        if node["text"] == nodes[node["inputs"][0]]["text"]  # A user's cast has a text of its own.
    }
