"""Calls from TensorFlow's threads into our own code, for checksums and for remote files.

They are declared stateless, since an input with a stateful op cannot be saved in a checkpoint.
"""

import atexit
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import tensorflow as tf

from shardmill.core.errors import ShardmillError

_QUIET_SECONDS, _MOST_EXIT_SECONDS = 0.25, 5.0


def call(function: Callable[..., Any], inputs: list[Any], specs: Any) -> Any:
    """The result of `function` on NumPy values. Its errors become TensorFlow's, with their text.

    `specs` is a `TensorSpec`, or a list of them for a function that gives a list.
    """
    kinds = tf.nest.flatten(specs)
    dtypes = [kind.dtype.as_numpy_dtype for kind in kinds]

    def run(*values: Any) -> list[Any]:
        fault, result = _CALLS.run(function, *values)
        parts = [[]] * len(kinds) if fault else result if isinstance(specs, list) else [result]
        return [fault, *map(np.asarray, parts, dtypes)]

    types = [tf.string, *(kind.dtype for kind in kinds)]
    fault, *results = tf.numpy_function(run, inputs, types, stateful=False)
    with _unless(fault):
        results = [tf.ensure_shape(it, kind.shape) for it, kind in zip(results, kinds, strict=True)]
    return tf.nest.pack_sequence_as(specs, results)


def after(check: Callable[[Any], None], tensor: tf.Tensor) -> tf.Tensor:
    """The tensor, once `check` has passed its value."""
    fault = tf.numpy_function(
        lambda value: _CALLS.run(check, value)[0], [tensor], tf.string, stateful=False
    )
    with _unless(fault):
        return tf.identity(tensor)


def text_of(scalar: Any) -> str:
    """A string tensor's value, as a callback is given it."""
    return np.asarray(scalar, object).item().decode()


def is_exiting() -> bool:
    return _CALLS.is_exiting


def _unless(fault: tf.Tensor) -> AbstractContextManager[None]:
    """The ops that are made inside run only if there was no fault."""
    fault.set_shape([])
    return tf.control_dependencies([tf.debugging.Assert(fault == "", [fault])])


class _Calls:
    """The calls from TensorFlow's threads into Python, which must end before Python does.

    An unfinished iterator goes on filling its buffers. A thread that is inside Python when the
    interpreter shuts down aborts the process.
    """

    def __init__(self) -> None:
        self.is_exiting = False
        self._running: set[int] = set()
        self._last_end = -_QUIET_SECONDS

    def run(self, function: Callable[..., Any], *values: Any) -> tuple[bytes, Any]:
        """The message of the fault that `function` meets, if any, and otherwise its result."""
        self._running.add(threading.get_ident())
        try:
            return b"", function(*values)
        except (ShardmillError, OSError) as error:
            return str(error).encode(), b""
        finally:
            self._last_end = time.monotonic()
            self._running.discard(threading.get_ident())

    def wait_until_quiet(self) -> None:
        self.is_exiting, deadline = True, time.monotonic() + _MOST_EXIT_SECONDS
        while self._running or time.monotonic() < self._last_end + _QUIET_SECONDS:
            if time.monotonic() > deadline:
                return
            time.sleep(0.01)


_CALLS = _Calls()
atexit.register(_CALLS.wait_until_quiet)
