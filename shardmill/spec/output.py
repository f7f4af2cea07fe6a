"""The `output` section of a spec."""

from typing import Annotated, Literal

from pydantic import ByteSize, Field

from shardmill.spec.section import Section, Seed
from shardmill.spec.source import PathText

ShardCount = Annotated[int, Field(ge=1, le=99_999)]


class OutputSpec(Section):
    """Where and how the dataset is written."""

    path: PathText
    """The dataset's folder."""
    shards: ShardCount | dict[str, ShardCount] | None = None
    """Shards in each split, or by split. A split never gets more shards than it has rows."""
    shard_bytes: Annotated[ByteSize, Field(ge=1)] = ByteSize(128_000_000)
    """The target size of a shard before compression, such as 64MB, where `shards` is silent."""
    compression: Literal["gzip", "none"] = "none"
    """Whether to gzip the shards."""
    seed: Seed = 0
    """The seed of the shuffle."""

    def shard_count(self, split: str, rows: int, size: int) -> int:
        given = self.shards.get(split) if isinstance(self.shards, dict) else self.shards
        return min(rows, given or -(-size // self.shard_bytes))
