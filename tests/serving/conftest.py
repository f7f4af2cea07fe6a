import pytest

import shardmill
from tests.transforms.fitting import fit


@pytest.fixture
def make_transform(tmp_path_factory):
    """Fits in memory, saves, and loads the folder as a user would."""

    def make(features, data, **spec):
        folder = tmp_path_factory.mktemp("fitted")
        fit(features, data, **spec).save(str(folder))
        return shardmill.load_transform(folder)

    return make
