"""The user's `preprocessing_fn`: finding it, and reporting what goes wrong in it."""

import hashlib
import inspect
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module, invalidate_caches
from importlib.machinery import PathFinder
from traceback import extract_tb
from types import ModuleType
from typing import Any

from shardmill.core.errors import SpecError, did_you_mean

AT = ("preprocessing_fn",)


class Function:
    """Pickled as its reference, so that a worker also looks in the spec's folder first."""

    def __init__(self, reference: str, folder: str) -> None:
        self.reference, self._folder = reference, folder
        module_name, _, name = reference.partition(":")
        self._module = _import(module_name, folder)
        if not callable(getattr(self._module, name, None)):
            known = [name for name, one in vars(self._module).items() if inspect.isfunction(one)]
            message = f"{module_name} has no function {name!r}; {did_you_mean(name, known)}"
            raise SpecError(message, AT)
        self.call = getattr(self._module, name)

    @classmethod
    def fresh(cls, reference: str, folder: str) -> "Function":
        """An earlier job of this process may have used an older file, or another of the name."""
        name = reference.partition(":")[0]
        top = name.partition(".")[0]
        invalidate_caches()
        found = PathFinder.find_spec(top, [folder])
        if found and top != "__main__" and top in sys.modules:
            origin = getattr(sys.modules[top], "__file__", None)
            if origin == found.origin:
                sys.modules.pop(name, None)
            elif found.origin:
                for loaded in [one for one in sys.modules if f"{one}.".startswith(f"{top}.")]:
                    del sys.modules[loaded]
        return cls(reference, folder)

    def __reduce__(self) -> tuple[Any, ...]:
        return Function, (self.reference, self._folder)

    def __call__(self, inputs: dict[str, Any]) -> Any:
        return self.call(inputs)

    @property
    def digest(self) -> str:
        for holder in (self._module, self.call):  # In a notebook, only the function has source.
            with suppress(OSError, TypeError):
                return hashlib.sha256(inspect.getsource(holder).encode()).hexdigest()
        return ""

    @contextmanager
    def tracing(self) -> Iterator[None]:
        try:
            yield
        except SpecError:
            raise
        except Exception as error:
            raise SpecError(f"{self.reference} failed: {_describe(error)}", AT) from error


def _import(name: str, folder: str) -> ModuleType:
    sys.path.insert(0, folder)
    try:
        return import_module(name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            message = f"there is no module {name!r} in {folder} or among the installed packages"
            raise SpecError(message, AT) from None
        raise SpecError(f"importing {name} failed: {_describe(error)}", AT) from error
    finally:
        sys.path.remove(folder)


def _describe(error: Exception) -> str:
    """The cause, and the innermost place in code that is not a library's."""
    cause = f"{type(error).__name__}: {error}"
    frames = [(frame.filename, frame.lineno) for frame in extract_tb(error.__traceback__)]
    if rewritten := getattr(error, "ag_error_metadata", None):  # AutoGraph ran a copy of the code.
        cause = rewritten.cause_message
        frames = [(frame.filename, frame.lineno) for frame in rewritten.translated_stack[::-1]]
    library = re.compile(r"^<|site-packages|/contextlib\.py|/importlib/|/shardmill/tft/")
    places = [f" ({file}, line {line})" for file, line in frames if not library.search(file)]
    return cause + "".join(places[-1:])
