"""The kernel cache, and the private parts of numba in `numba_private`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numba
import numpy as np
import pytest
from numba.core.errors import NumbaError

from shardmill.core.kernels.compiler import Ints, kernel
from shardmill.core.kernels.content import content_digest

CHECKOUT = Path(__file__).parents[2]
MODULES = {
    "__init__": "",
    "constants": "import numpy\nSTEP = 1\nTABLE = numpy.arange(2000)\nLIMITS = (0, 7)",
    "helpers": """
from numba import types
from numba.extending import intrinsic
from shardmill.core.kernels.compiler import inline
from toy import constants
from toy.constants import LIMITS, TABLE

def constant(number):
    @intrinsic
    def make(_):
        return types.int64(), lambda context, *_: context.get_constant(types.int64, number + 0)
    return make

hundred = constant(100)

@inline
def inner(x, times=1):
    return times * x + constants.STEP + TABLE[1000] + LIMITS[0] + hundred()

@inline
def outer(x):
    return inner(x) * 2

UNUSED = 1
""",
    "kernels": """
from shardmill.core.kernels.compiler import kernel
from toy.helpers import outer

@kernel
def total(x: int):
    return outer(x)
""",
}
RUN = """
import json, sys
from toy.kernels import total
print(json.dumps([total(5), "numba.np.linalg" in sys.modules]))
"""


def write_package(folder, old="", new=""):
    (folder / "toy").mkdir(exist_ok=True)
    assert any(old in text for text in MODULES.values())
    for name, text in MODULES.items():
        (folder / f"toy/{name}.py").write_text(text.replace(old, new))


def test_a_kernel_is_compiled_again_only_when_its_helper_has_changed(tmp_path):
    def run():
        env = os.environ | {"PYTHONPATH": str(CHECKOUT), "NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        command = [sys.executable, "-B", "-c", RUN]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        total, imported_compiler = json.loads(done.stdout)
        assert imported_compiler == ("Compiling" in done.stderr)  # Or the quick cache is bypassed.
        return total, imported_compiler

    write_package(tmp_path)
    assert [run(), run()] == [(2212, True), (2212, False)]
    write_package(tmp_path, "inner(x) * 2", "inner(x) * 3")
    assert run() == (3318, True)


@pytest.mark.parametrize(
    ("old", "new", "matters"),
    [
        ("times * x", "times + x", True),
        ("times=1", "times=2", True),
        ("STEP = 1", "STEP = 2", True),
        ("arange(2000)", "arange(2000) + (numpy.arange(2000) == 1000)", True),
        ("(0, 7)", "(1, 7)", True),
        ("constant(100)", "constant(101)", True),
        ("number + 0", "number + 1", True),
        ("UNUSED = 1", "UNUSED = 2", False),
        ("def constant", "# A comment.\ndef constant", False),
    ],
)
def test_the_digest_follows_what_the_kernel_uses(tmp_path, monkeypatch, old, new, matters):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def digest(*change):
        write_package(tmp_path, *change)
        try:
            from toy.kernels import total

            return content_digest(total.__wrapped__, None)
        finally:
            for name in [name for name in sys.modules if name.partition(".")[0] == "toy"]:
                del sys.modules[name]

    assert (digest() != digest(old, new)) == matters


def test_kernels_have_no_reference_counts():
    def copy(values: Ints):
        return values.copy().sum()

    assert numba.njit(copy)(np.arange(4)) == 6
    with pytest.raises(NumbaError, match="NRT"):
        kernel(copy)(np.arange(4))
