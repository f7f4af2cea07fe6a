"""`shardmill verify`."""

from shardmill.core import locations
from shardmill.core.errors import DataError
from shardmill.io.dataset.fitted import Fitted
from shardmill.io.dataset.manifest import Manifest
from shardmill.io.dataset.verify import Problem, find_problems, listed_shards
from shardmill.report.text import counted, printable, size, table


def verify_dataset(dataset: str) -> None:
    folder = locations.resolve(dataset, ".")
    manifest = Manifest.read(folder)
    problems = find_problems(folder, manifest)
    if manifest.fitted and not any(one.path in manifest.fitted_files for one in problems):
        try:
            Fitted.load(locations.join(folder, manifest.fitted))
        except DataError as error:
            problems.append(Problem("damaged", manifest.fitted, str(error)))
    if problems:
        print(table(((one.kind, one.path, one.detail) for one in problems), "<<<"), flush=True)
        raise DataError(f"{dataset} differs from its manifest in {counted(len(problems), 'file')}")
    shards = listed_shards(manifest)
    records, stored = sum(one.records for one in shards), sum(one.bytes for one in shards)
    print(
        f"{printable(dataset)} matches its manifest: {counted(len(shards), 'shard')}, "
        f"{counted(records, 'record')}, {size(stored)}"
    )
