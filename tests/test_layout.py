"""Which package may import what, and use whose names."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PACKAGES = "pallas_kernels", "models", "infer", "train", "configs", "benchmarks"
SOURCES = [path.relative_to(ROOT) for name in PACKAGES for path in (ROOT / name).rglob("*.py")]
TREES = {path: ast.parse((ROOT / path).read_bytes()) for path in SOURCES}
PTX = Path("pallas_kernels/gpu/ptx.py")


def imported_by(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def imports(pattern):
    paths = (path for path in SOURCES if re.fullmatch(pattern, str(path)))
    found = {name for path in paths for name in imported_by(TREES[path])}
    assert found
    return found


def module_of(name):
    """The parts of the longest start of a dotted name that is one of our modules."""
    parts = name.split(".")
    while parts and not {Path(*parts).with_suffix(".py"), Path(*parts, "__init__.py")} & {*TREES}:
        parts.pop()
    return parts


def test_the_kernels_need_only_jax_and_numpy():
    packages = {name.split(".")[0] for name in imports("pallas_kernels/.*")}
    assert packages - sys.stdlib_module_names == {"jax", "numpy", "pallas_kernels"}


@pytest.mark.parametrize(
    ("package", "forbidden"),
    [
        ("models", ("infer", "train", "configs", "benchmarks")),
        ("infer", ("train", "benchmarks")),
        ("train", ("benchmarks",)),
    ],
)
def test_imports_run_one_way_and_use_public_ops(package, forbidden):
    shared = tuple(f"pallas_kernels.{name}" for name in ("presets", "shadowing", "lowering_cache"))
    names = {name for name in imports(f"{package}/.*") if not name.startswith(shared)}
    assert not [name for name in names if name.startswith((*forbidden, "pallas_kernels."))]


def test_no_folder_has_a_cycle_among_its_children():
    """A child is a module, or a folder with all that it holds."""
    graph = {}
    for path, tree in TREES.items():
        ours = path.with_suffix("").parts
        for theirs in map(module_of, imported_by(tree)):
            pairs = enumerate(zip(ours, theirs, strict=False), 1)
            if depth := next((i for i, (a, b) in pairs if a != b), 0):
                graph.setdefault("/".join(ours[:depth]), set()).add("/".join(theirs[:depth]))
    assert "pallas_kernels/quant" in graph["pallas_kernels/matmul"]
    graphlib.TopologicalSorter(graph).prepare()  # It raises an error that lists the cycle.


def underscore_attributes(package):
    """Those that it defines, and those that it uses without defining them."""
    nodes = [n for path, tree in TREES.items() if path.parts[0] == package for n in ast.walk(tree)]
    attributes = [n for n in nodes if isinstance(n, ast.Attribute) and re.match("_[^_]", n.attr)]
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    own |= {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    return own, {node.attr for node in attributes} - own


def test_no_package_uses_the_underscore_names_of_another():
    defined, foreign = zip(*map(underscore_attributes, PACKAGES), strict=True)
    assert "_replace" in set().union(*foreign)
    assert not set().union(*foreign) & set().union(*defined)
    assert not [name for name in imports(".*") if name.startswith(PACKAGES) and "._" in name]


def test_one_module_uses_the_unstable_api_of_jax():
    unstable = re.compile(
        r"jaxlib\.mlir|jax\._src|mgpu\.|FragmentedArray|\.registers\b(?!\(| import)"
    )
    files = (path for path in SOURCES if path.parts[0] != "benchmarks")
    assert [path for path in files if unstable.search((ROOT / path).read_text("utf-8"))] == [PTX]


def test_the_xla_path_needs_none_of_that_api():
    code = """
import sys, jax.experimental.pallas.mosaic_gpu, jax.experimental.mosaic.gpu as mgpu, numpy as np
del mgpu.utils, mgpu.FragmentedArray
for name in "arith", "gpu", "llvm", "vector":
    sys.modules[f"jaxlib.mlir.dialects.{name}"] = None
import pallas_kernels as pk
assert pk.matmul(np.ones((1, 2)), np.ones((2, 1)), implementation="xla") == 2
"""
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


def test_references_never_import_pallas():
    names = imports("pallas_kernels/.*reference.py")
    assert not [name for name in names if {"pallas", "mosaic"} & set(name.split("."))]


def test_importing_touches_no_device():
    code = "import jax; jax.config.update('jax_platforms', 'none'); "
    code += "import infer.classify, train.cnn, train.nanogpt"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0
