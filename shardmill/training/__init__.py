"""Input for training; see docs/training.md.

`read` and `batches` need no framework. All else runs as TensorFlow ops, so names are imported on
first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from shardmill.core.extras import from_extra

if TYPE_CHECKING:
    from shardmill.training.direct.batching import Batches as Batches
    from shardmill.training.direct.batching import batches as batches
    from shardmill.training.direct.table import read as read
    from shardmill.training.readers.arrays import load_npy as load_npy
    from shardmill.training.readers.loading import load as load
    from shardmill.training.steps.figures import save_poor_boxes as save_poor_boxes
    from shardmill.training.steps.figures import save_samples as save_samples
    from shardmill.training.steps.figures import save_view_pairs as save_view_pairs
    from shardmill.training.steps.images import decode_images as decode_images
    from shardmill.training.steps.images import rescale_images as rescale_images
    from shardmill.training.steps.numpy_batches import as_numpy as as_numpy
    from shardmill.training.steps.packing import pack as pack
    from shardmill.training.steps.parts import carve as carve
    from shardmill.training.steps.selecting import drop_by_length as drop_by_length
    from shardmill.training.steps.selecting import drop_unlabelled as drop_unlabelled
    from shardmill.training.steps.selecting import select as select
    from shardmill.training.steps.selecting import separate_classes as separate_classes
    from shardmill.training.steps.selecting import separate_targets as separate_targets
    from shardmill.training.steps.sequences import batch_by_budget as batch_by_budget
    from shardmill.training.steps.sequences import bucket_by_length as bucket_by_length
    from shardmill.training.steps.sequences import padded_batches as padded_batches
    from shardmill.training.steps.views import paired_views as paired_views

_HOMES = {
    "read": "direct.table",
    "batches": "direct.batching",
    "Batches": "direct.batching",
    "load_npy": "readers.arrays",
    "load": "readers.loading",
    "save_poor_boxes": "steps.figures",
    "save_samples": "steps.figures",
    "save_view_pairs": "steps.figures",
    "decode_images": "steps.images",
    "rescale_images": "steps.images",
    "as_numpy": "steps.numpy_batches",
    "pack": "steps.packing",
    "carve": "steps.parts",
    "drop_by_length": "steps.selecting",
    "drop_unlabelled": "steps.selecting",
    "select": "steps.selecting",
    "separate_classes": "steps.selecting",
    "separate_targets": "steps.selecting",
    "batch_by_budget": "steps.sequences",
    "bucket_by_length": "steps.sequences",
    "padded_batches": "steps.sequences",
    "paired_views": "steps.views",
}

if not TYPE_CHECKING:  # A checker would take any misspelt name for one of these.
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'shardmill.training' has no attribute {name!r}")
        with from_extra("tensorflow"):
            return getattr(import_module(f"shardmill.training.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
