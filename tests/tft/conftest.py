import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gcs import Gcs, gcs_emulator, serving  # noqa: F401

# For each file of tests, the module whose `run_*` functions it needs: those named, or else all.
RUNS = {
    "test_feature_specs": ["feature_specs"],
    "test_jobs": ["tft_jobs"],
    "test_labels": ["labels"],
    "test_operations": ["plain_tft", "operations"],
    "test_per_key": ["plain_tft", "per_key", "refusals", "examples"],
}


@pytest.fixture(scope="module")
def under_tft(request, tmp_path_factory, gcs_emulator):  # noqa: F811
    """Gives what a `run_*` function returned, in a process of its own."""
    root, gcs = tmp_path_factory.mktemp("tft"), Gcs(gcs_emulator)
    with serving(lambda *request: (gcs.handle(*request)[1], False)) as port:
        storage = {"STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{port}", "GCS_ROOT": gcs.root}
        command = [sys.executable, "-m", "tests.tft.under_tft", root, *RUNS[request.path.stem]]
        subprocess.run(command, cwd=Path(__file__).parents[2], env=os.environ | storage, check=True)

    def result(name):
        saved = root / f"run_{name}.pickle"
        assert saved.exists(), (root / f"run_{name}.error").read_text()
        return pickle.loads(saved.read_bytes())

    return result
