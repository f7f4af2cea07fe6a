"""tf.data input for training. Everything here runs as TensorFlow ops; see docs/training.md."""

from shardmill.core.extras import from_extra

with from_extra("tensorflow"):
    from shardmill.training.readers.arrays import load_npy
    from shardmill.training.readers.loading import load
    from shardmill.training.steps.figures import save_poor_boxes, save_samples, save_view_pairs
    from shardmill.training.steps.images import decode_images, rescale_images
    from shardmill.training.steps.numpy_batches import as_numpy
    from shardmill.training.steps.packing import pack
    from shardmill.training.steps.parts import carve
    from shardmill.training.steps.selecting import (
        drop_by_length,
        drop_unlabelled,
        select,
        separate_classes,
        separate_targets,
    )
    from shardmill.training.steps.sequences import batch_by_budget, bucket_by_length, padded_batches
    from shardmill.training.steps.views import paired_views

__all__ = [
    "as_numpy",
    "batch_by_budget",
    "bucket_by_length",
    "carve",
    "decode_images",
    "drop_by_length",
    "drop_unlabelled",
    "load",
    "load_npy",
    "pack",
    "padded_batches",
    "paired_views",
    "rescale_images",
    "save_poor_boxes",
    "save_samples",
    "save_view_pairs",
    "select",
    "separate_classes",
    "separate_targets",
]
