"""Declare numba kernels. A kernel's annotations are its one compiled signature.

Kernels release the GIL and allocate nothing: callers pass in the arrays to fill. That lets numba
leave out reference counting, which would otherwise cost more than parsing a field does.
"""

import inspect
import logging
from collections.abc import Callable
from functools import cache, wraps
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, ParamSpec, TypeVar, cast

import numba
import numpy as np
from numba import types
from numba.core import event
from numpy.typing import NDArray

from shardmill.core.kernels.content import content_digest
from shardmill.core.kernels.numba_private import NO_REFERENCE_COUNTS, cache_on_disk

_log = logging.getLogger(__name__)
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_Function = TypeVar("_Function", bound=Callable[..., Any])


def _array(item: Any, *, dimensions: int = 1, readonly: bool = True) -> Any:
    return types.Array(item, dimensions, "C", readonly=readonly)


Bytes = Annotated[NDArray[np.uint8], _array(types.uint8)]
Flags = Annotated[NDArray[np.bool_], _array(types.boolean)]
Ints = Annotated[NDArray[np.int64], _array(types.int64)]
Words = Annotated[NDArray[np.uint64], _array(types.uint64)]
Floats = Annotated[NDArray[np.float64], _array(types.float64)]
FloatRows = Annotated[NDArray[np.float64], _array(types.float64, dimensions=2)]
IntRows = Annotated[NDArray[np.int64], _array(types.int64, dimensions=2)]
OutBytes = Annotated[NDArray[np.uint8], _array(types.uint8, readonly=False)]
OutInts = Annotated[NDArray[np.int64], _array(types.int64, readonly=False)]
OutWords = Annotated[NDArray[np.uint64], _array(types.uint64, readonly=False)]
OutIntRows = Annotated[NDArray[np.int64], _array(types.int64, dimensions=2, readonly=False)]
OutFloatRows = Annotated[NDArray[np.float64], _array(types.float64, dimensions=2, readonly=False)]

_SCALARS = {int: types.int64, bool: types.boolean, float: types.float64, np.uint64: types.uint64}
_OPTIONS = {**NO_REFERENCE_COUNTS, "error_model": "numpy", "no_cfunc_wrapper": True}
_INLINE_OPTIONS = {**_OPTIONS, "forceinline": True, "no_cpython_wrapper": True}
_KERNEL_OPTIONS = {**_OPTIONS, "nogil": True}
_loaders: list[Callable[[], Any]] = []


def inline(function: _Function) -> _Function:
    """A helper that only kernels call."""
    return cast(_Function, numba.njit(**_INLINE_OPTIONS)(function))


def kernel(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """A function that is compiled, or loaded from numba's cache, when it is first called."""

    @cache
    def load() -> Any:
        hints = [
            argument.annotation for argument in inspect.signature(function).parameters.values()
        ]
        signature = tuple(_SCALARS.get(hint) or hint.__metadata__[0] for hint in hints)
        settings = _INLINE_OPTIONS, _KERNEL_OPTIONS, numba.config.BOUNDSCHECK
        # numba names a function's cache files after this, so other code never shares them.
        function.__qualname__ = f"{function.__name__}_{content_digest(function, settings)}"
        dispatcher = numba.njit(**_KERNEL_OPTIONS)(function)
        try:
            cache_on_disk(dispatcher)
        except RuntimeError:
            _log.debug("kernels cannot be cached; set NUMBA_CACHE_DIR to a writable folder")
        with event.install_listener("numba:compile", _Announcer()):
            dispatcher.compile(signature)
        dispatcher.disable_compile()
        return dispatcher

    @wraps(function)
    def call(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        return load()(*arguments, **options)

    _loaders.append(load)
    return call


def compile_all() -> None:
    """Fill numba's cache, so that no later process has to compile."""
    site = Path(__file__).parents[3]
    for path in site.glob("shardmill/**/*.py"):
        if b"\n@kernel" in path.read_bytes():
            import_module(".".join(path.relative_to(site).with_suffix("").parts))
    for load in _loaders:
        load()


@cache
def _announce() -> None:
    _log.warning("Compiling kernels for this CPU. Later runs reuse them.")


class _Announcer(event.Listener):
    def on_start(self, _: Any) -> None:
        _announce()

    def on_end(self, _: Any) -> None:
        pass
