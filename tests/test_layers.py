"""Imports point one way."""

import ast
import subprocess
import sys
from pathlib import Path

import shardmill

ROOT = Path(shardmill.__file__).parent
LAYERS = [
    "core", "spec", "transforms", "io",
    "serving", "training", "tft", "etl", "runners", "report", "cli", "__main__",
]  # fmt: skip


def imported_layers(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [f"{prefix}{alias.name}".split(".") for alias in node.names]
            yield from (name[1] for name in names if name[0] == "shardmill" and name[1:])


def test_no_module_imports_a_layer_above_it():
    upward = [
        f"{path.relative_to(ROOT)} imports {layer}"
        for path in ROOT.rglob("*.py")
        if (own := path.relative_to(ROOT).parts[0].removesuffix(".py")) != "__init__"
        for layer in imported_layers(path)
        if layer != "__version__" and LAYERS.index(layer) > LAYERS.index(own)
    ]
    assert upward == []


def loaded_after(code):
    code += "; import sys; print(*{'apache_beam', 'tensorflow'} & set(sys.modules))"
    return subprocess.check_output([sys.executable, "-c", code], text=True).split()


def test_training_and_serving_do_not_load_beam():
    code = "from shardmill import load, load_npy, load_transform"
    assert loaded_after(code) == ["tensorflow"]


def test_a_job_does_not_load_tensorflow(tmp_path):
    spec = {
        "source": {"files": f"{tmp_path}/x.npy"},
        "features": {"x": "z_score(x)"},
        "output": {"path": f"{tmp_path}/out"},
    }
    code = f"import numpy, shardmill; numpy.save({spec['source']['files']!r}, [1, 2])"
    assert loaded_after(f"{code}; shardmill.run({spec!r})") == ["apache_beam"]
