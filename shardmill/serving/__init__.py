"""A fit, applied outside the job. Nothing here imports Beam; see docs/serving.md."""

from shardmill.serving.transform import Transform, load_transform

__all__ = ["Transform", "load_transform"]
