"""Raw shards in; split, scaled and shuffled TFRecords out.

Names are imported on first use, so that training never loads Beam and a job never loads TensorFlow.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "DataError": "core.errors",
    "ShardmillError": "core.errors",
    "SpecError": "core.errors",
    "Spec": "spec.whole",
    "run": "runners",
    "drop_partitions": "io.dataset.commit",
    "ReadSource": "etl.beam.ptransforms",
    "SplitRows": "etl.beam.ptransforms",
    "FitAndApply": "etl.beam.ptransforms",
    "WriteDataset": "etl.beam.ptransforms",
    "load": "training",
    "load_npy": "training",
    "load_transform": "serving",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'shardmill' has no attribute {name!r}")
    return getattr(import_module(f"shardmill.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
