import os
import pickle
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.gcs import Gcs, gcs_emulator, serving  # noqa: F401

MODULES = ("plain_tft", "tft_jobs", "feature_specs")


@pytest.fixture(scope="session")
def under_tft(tmp_path_factory, gcs_emulator):  # noqa: F811
    """Gives what a `run_*` function of MODULES returned. Each module has a process of its own."""
    root, gcs = tmp_path_factory.mktemp("tft"), Gcs(gcs_emulator)
    with ExitStack() as stack:
        port = stack.enter_context(serving(lambda *request: (gcs.handle(*request)[1], False)))
        env = os.environ | {"STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{port}"}
        command = [sys.executable, "-m", "tests.tft.under_tft", root]
        options = {"cwd": Path(__file__).parents[2], "env": env | {"GCS_ROOT": gcs.root}}
        processes = [
            stack.enter_context(subprocess.Popen([*command, module], **options))
            for module in MODULES
        ]
        assert [process.wait() for process in processes] == [0] * len(MODULES)

    def result(name):
        saved = root / f"run_{name}.pickle"
        assert saved.exists(), (root / f"run_{name}.error").read_text()
        return pickle.loads(saved.read_bytes())

    return result
