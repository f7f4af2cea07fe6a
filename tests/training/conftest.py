import numpy as np
import pytest

import shardmill


@pytest.fixture(scope="session")
def make_dataset(tmp_path_factory):
    """Runs the real job on arrays. All rows go to `train`, unless fractions are given."""

    def make(arrays, fractions=None, **output):
        folder = tmp_path_factory.mktemp("dataset")
        for name, values in arrays.items():
            np.save(folder / f"{name}.npy", values)
        spec = {
            "source": {"arrays": {name: str(folder / f"{name}.npy") for name in arrays}},
            "split": {"fractions": fractions or {"train": 1}},
            "output": {"path": str(folder / "out"), **output},
        }
        shardmill.run(spec)
        return folder / "out"

    return make
