"""Datasets that grow by a partition at a time."""

import numpy as np

import shardmill
from tests.jobs import save_arrays


def append(folder, name, ids, **output):
    """Every `x` is 1.0, and the size of the ids decides a partition's layout."""
    spec = {
        "source": save_arrays(folder / name, id=ids, x=np.ones((len(ids), 64), np.float32)),
        "split": {"fractions": {"train": 1}},
        "output": {"path": folder / "out", "shards": 2, **output},
    }
    shardmill.run(spec, append=name, workers=1)
    return folder / "out"
