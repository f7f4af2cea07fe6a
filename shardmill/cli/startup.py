"""Start a local run quickly. Only the command line does this, since it owns its process."""

import ctypes
import gc
import logging
import platform
import sys
from importlib import import_module

# Beam imports these if they are installed, for connectors and type hints that a local run never
# uses. That is more than half of its import time.
_GOOGLE = ("apitools", "google.api_core", "google.auth", "google.cloud")
_OPTIONAL = ("bson", "dill", "pandas", "pymongo", *_GOOGLE)


# glibc's M_TRIM_THRESHOLD, M_MMAP_THRESHOLD and M_ARENA_MAX. By default it hands each batch's
# memory back, and faulting that in again is a third of a dense job's time.
_MALLOC_OPTIONS = {-1: 256 << 20, -3: 32 << 20, -8: 1}


def prepare_local_run() -> None:
    if platform.libc_ver()[0] == "glibc":
        for option, value in _MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, value)
    hidden = [name for name in _OPTIONAL if name not in sys.modules]
    gc.disable()  # Modules hold no garbage, and searching them for it is a fifth of the time.
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    logging.disable(logging.WARNING)  # Beam would mention what it cannot find.
    try:
        import_module("apache_beam")
    finally:
        logging.disable(logging.NOTSET)
        for name in hidden:
            del sys.modules[name]
    import_module("shardmill.etl.pipeline")
    gc.freeze()
    gc.enable()
