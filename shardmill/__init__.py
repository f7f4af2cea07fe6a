"""Raw shards in; split, scaled and shuffled TFRecords out.

Names are imported on first use, so that training never loads Beam and a job never loads TensorFlow.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shardmill import torch as torch
    from shardmill.core.errors import CheckError as CheckError
    from shardmill.core.errors import DataError as DataError
    from shardmill.core.errors import ShardmillError as ShardmillError
    from shardmill.core.errors import SpecError as SpecError
    from shardmill.dataset.commit import drop_partitions as drop_partitions
    from shardmill.dataset.manifest import Manifest as Manifest
    from shardmill.etl.beam.make_dataset import MakeDataset as MakeDataset
    from shardmill.etl.beam.ptransforms import FitAndApply as FitAndApply
    from shardmill.etl.beam.ptransforms import ReadSource as ReadSource
    from shardmill.etl.beam.ptransforms import SplitRows as SplitRows
    from shardmill.etl.beam.ptransforms import Transformed as Transformed
    from shardmill.etl.beam.ptransforms import WriteDataset as WriteDataset
    from shardmill.runners import run as run
    from shardmill.serving import Transform as Transform
    from shardmill.serving import load_transform as load_transform
    from shardmill.spec.whole import Spec as Spec
    from shardmill.training import Batches as Batches
    from shardmill.training import batches as batches
    from shardmill.training import load as load
    from shardmill.training import load_npy as load_npy
    from shardmill.training import read as read
    from shardmill.training.numpy.parquet import convert as convert
    from shardmill.transforms.own.function import function as function

__version__ = "0.4.0"

_HOMES = {
    "CheckError": "core.errors",
    "DataError": "core.errors",
    "ShardmillError": "core.errors",
    "SpecError": "core.errors",
    "Spec": "spec.whole",
    "function": "transforms.own.function",
    "run": "runners",
    "Manifest": "dataset.manifest",
    "drop_partitions": "dataset.commit",
    "MakeDataset": "etl.beam.make_dataset",
    "ReadSource": "etl.beam.ptransforms",
    "SplitRows": "etl.beam.ptransforms",
    "FitAndApply": "etl.beam.ptransforms",
    "Transformed": "etl.beam.ptransforms",
    "WriteDataset": "etl.beam.ptransforms",
    "read": "training",
    "convert": "training.numpy.parquet",
    "batches": "training",
    "Batches": "training",
    "load": "training",
    "load_npy": "training",
    "load_transform": "serving",
    "Transform": "serving",
}

if not TYPE_CHECKING:  # A checker would take any misspelt name for one of these.
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> object:
        if name == "torch":  # Not in __all__, so that `import *` does without PyTorch.
            return import_module("shardmill.torch")
        if name not in _HOMES:
            raise AttributeError(f"module 'shardmill' has no attribute {name!r}")
        return getattr(import_module(f"shardmill.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
