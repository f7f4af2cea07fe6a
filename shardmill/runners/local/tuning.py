"""Tuning for the processes that are ours alone: the command line's, and its workers'."""

import ctypes
import gc
import logging
import os
import platform
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partialmethod
from importlib import import_module

# Beam imports these if they are installed, for connectors and type hints that a local run never
# uses. That is more than half of its import time.
_GOOGLE = ("apitools", "google.api_core", "google.auth", "google.cloud")
_OPTIONAL = ("apache_beam.io.gcp.bigquery", "bson", "dill", "pandas", "pymongo", *_GOOGLE)

# glibc's M_TRIM_THRESHOLD, M_MMAP_THRESHOLD and M_ARENA_MAX. By default it hands each batch's
# memory back, and faulting that in again is a third of a dense job's time.
_MALLOC_OPTIONS = {-1: 256 << 20, -3: 32 << 20, -8: 1}

_starting = threading.Event()


@contextmanager
def own_process() -> Iterator[None]:
    """Garbage is not collected until `finish`: that is a fifth of the time that imports take."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in _MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, value)
    # BLAS would start a thread for each core, and they spin on those that workers need.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    _starting.set()
    gc.disable()
    try:
        yield
    finally:
        finish(needs_beam=False)


def finish(*, needs_beam: bool) -> None:
    """Does nothing in a user's own process."""
    if _starting.is_set():
        _starting.clear()
        if needs_beam:
            _import_beam_lightly()
        gc.freeze()
        gc.enable()


@cache
def _import_beam_lightly() -> None:
    hidden = [name for name in _OPTIONAL if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    logging.disable(logging.WARNING)  # Beam would mention what it cannot find.
    try:
        import_module("apache_beam")
    finally:
        logging.disable(logging.NOTSET)
        for name in hidden:
            del sys.modules[name]
    # Each stage ends by waiting for a profiler's thread to wake, by default for up to 200 ms.
    sampler = import_module("apache_beam.runners.worker.statesampler").StateSampler
    sampler.__init__ = partialmethod(sampler.__init__, sampling_period_ms=10)
