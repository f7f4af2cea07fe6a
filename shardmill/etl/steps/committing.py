"""The manifest of what one run wrote."""

from collections.abc import Sequence
from typing import Any

import shardmill
from shardmill.core.errors import ShardmillError
from shardmill.etl.steps.writing import Sink
from shardmill.io.dataset.census import Tally
from shardmill.io.dataset.manifest import (
    BASE_PARTITION,
    Accounting,
    Manifest,
    Partition,
    Shard,
    SplitFiles,
)
from shardmill.io.dataset.shards import layout_of
from shardmill.io.storage.files import File


def describe(
    sink: Sink,
    tally: Tally,
    shards: list[Shard],
    *,
    spec: dict[str, Any],
    inputs: Sequence[File] = (),
    fingerprint: str = "",
    labels: Sequence[str] = (),
    fitted: str | None = None,
) -> Manifest:
    splits = {
        name: SplitFiles(
            shards=[shard for shard in shards if shard.path.startswith(f"{name}/")],
            layout=layout_of(tally, name),
            missing=dict(sorted(split.missing.items())),
            nan=dict(sorted(split.nan.items())),
            unseen=dict(sorted(split.unseen.items())),
        )
        for name, split in tally.splits.items()
    }
    rows = Accounting(
        read=tally.read,
        filtered=tally.filtered,
        rejected=dict(sorted(tally.rejected.items())),
        written={name: split.records for name, split in splits.items()},
    )
    if rows.read != sum(rows.written.values()) + tally.filtered.total() + tally.rejected.total():
        raise ShardmillError(f"the rows do not add up, so nothing was committed: {rows}")
    partition = Partition(
        run=sink.destination.run,
        fingerprint=fingerprint,
        inputs=list(inputs),
        rows=rows,
        splits=splits,
        quarantine=sorted(tally.quarantine),
    )
    return Manifest(
        written_by=f"shardmill {shardmill.__version__}",
        spec=spec,
        features=tally.features,
        labels=list(labels),
        compression="gzip" if sink.output.compression == "gzip" else None,
        fitted=fitted,
        partitions={BASE_PARTITION: partition},
    )
