"""Another shardmill dataset: its manifest gives the shards, their types and their splits."""

import posixpath

from shardmill.core import locations
from shardmill.core.errors import DataError
from shardmill.io.dataset.manifest import Manifest
from shardmill.io.formats.format import Input, Stored
from shardmill.io.storage import files
from shardmill.io.storage.files import File


def list_shards(manifests: list[str]) -> list[Input]:
    inputs = []
    for path in manifests:
        manifest = Manifest.parse(files.read_bytes(path), path)
        features = manifest.features.items()
        stored = Stored(
            {name: feature.type for name, feature in features},
            frozenset(name for name, feature in features if feature.encoding == "raw"),
        )
        for split in manifest.split_names:
            for shard in (shard for part in manifest.select(split) for shard in part.shards):
                file = listed_file(path, shard.path)
                if file.size != shard.bytes:  # It may have lost whole records, which look sound.
                    raise DataError(f"{file.path} has {file.size} bytes; {path} says {shard.bytes}")
                inputs.append(Input(0, (file,), split, stored))
    return inputs


def listed_file(catalog: str, name: str) -> File:
    path = locations.join(posixpath.dirname(catalog), name)
    try:
        return files.system(path).stat(path)
    except FileNotFoundError:
        raise DataError(f"{path} is missing, though {catalog} lists it") from None
