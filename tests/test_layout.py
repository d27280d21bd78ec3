"""Which package may import what."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def imports(files):
    found = set()
    for node in (node for file in files for node in ast.walk(ast.parse(file.read_bytes()))):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            found |= {f"{node.module}.{alias.name}" for alias in node.names}
    return found


def test_the_kernels_need_only_jax_and_numpy():
    packages = {name.split(".")[0] for name in imports((ROOT / "pallas_kernels").rglob("*.py"))}
    assert packages - sys.stdlib_module_names == {"jax", "jaxlib", "numpy", "pallas_kernels"}


@pytest.mark.parametrize(
    ("package", "forbidden"),
    [
        ("models", ("infer", "train", "configs", "benchmarks")),
        ("infer", ("train", "benchmarks")),
        ("train", ("benchmarks",)),
    ],
)
def test_imports_run_one_way_and_use_public_ops(package, forbidden):
    names = imports((ROOT / package).rglob("*.py"))
    assert not [name for name in names if name.startswith((*forbidden, "pallas_kernels."))]


def test_references_never_import_pallas():
    names = imports((ROOT / "pallas_kernels").rglob("reference.py"))
    assert names
    assert not [name for name in names if {"pallas", "mosaic"} & set(name.split("."))]


def test_importing_touches_no_device():
    code = "import jax; jax.config.update('jax_platforms', 'none'); "
    code += "import infer.classify, train.cnn, train.nanogpt"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0
