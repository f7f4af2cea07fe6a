"""python -m tests.tft.under_tft FOLDER MODULE [NAME...]: saves what each `run_NAME` returns.

Importing TFT switches a process to Keras 2, so the tests do it only here.
"""

import pickle
import sys
import traceback
from importlib import import_module
from pathlib import Path

if __name__ == "__main__":
    root, module = Path(sys.argv[1]), import_module(f"tests.tft.{sys.argv[2]}")
    named = [f"run_{name}" for name in sys.argv[3:]]
    for name in named or [name for name in vars(module) if name.startswith("run_")]:
        (root / name).mkdir()
        try:
            (root / f"{name}.pickle").write_bytes(pickle.dumps(getattr(module, name)(root / name)))
        except Exception:  # Only the tests that need this result should fail.
            (root / f"{name}.error").write_text(traceback.format_exc())
