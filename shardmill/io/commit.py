"""A run's staging folder, and the step that turns its contents into the dataset."""

from dataclasses import dataclass

from shardmill.errors import SpecError
from shardmill.io import files
from shardmill.io.manifest import MANIFEST, Manifest

STAGING = "_staging"


@dataclass(frozen=True)
class Destination:
    """Where one run writes. Workers get a copy, and a worker commits."""

    dataset: str
    run: str
    overwrite: bool = False

    @property
    def staging(self) -> str:
        """Files that go into the dataset are written here first, at the same relative path."""
        return files.join(self.dataset, STAGING, self.run)

    @property
    def fitted(self) -> str:
        return f"fitted/{self.run}"

    def check(self) -> None:
        if not self.overwrite and files.exists(files.join(self.dataset, MANIFEST)):
            raise SpecError(f"{self.dataset} holds a dataset; pass --overwrite to replace it")

    def commit(self, manifest: Manifest) -> None:
        """Move what `manifest` names into place, and write it last."""
        system, path = files.system(self.dataset), files.join(self.dataset, MANIFEST)
        old = Manifest.read(self.dataset) if files.exists(path) else None
        for relative in _files_of(manifest, self.staging):
            system.move(files.join(self.staging, relative), files.join(self.dataset, relative))
        files.write_bytes(path, manifest.to_bytes())
        for relative in _files_of(old, self.dataset) if old else ():
            system.delete(files.join(self.dataset, relative))
        self.discard()

    def discard(self) -> None:
        files.system(self.dataset).delete_folder(self.staging)


def _files_of(manifest: Manifest, folder: str) -> list[str]:
    paths = []
    for partition in manifest.partitions.values():
        paths += [shard.path for split in partition.splits.values() for shard in split.shards]
        paths += partition.quarantine
    if manifest.fitted:
        fitted = files.glob(files.resolve_glob(f"{manifest.fitted}/**", folder))
        paths += [file.path[len(folder) + 1 :] for file in fitted]
    return paths
