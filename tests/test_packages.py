"""Our packages beside a user's own of the same names, and the package of the ops alone."""

import os
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
NAMES = "models", "infer", "train", "configs", "benchmarks", "pallas_kernels"


def python(*arguments, cwd, installed=ROOT):
    environment = os.environ | {"PYTHONPATH": str(installed), "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


def test_a_users_folders_stay_importable(tmp_path):
    for name in NAMES:
        (tmp_path / name).mkdir()
        (tmp_path / name / "mine.py").write_text("import sys; print('jax' in sys.modules)")
    code = "".join(f"import {name}.mine; " for name in NAMES) + "from models import load"
    result = python("-c", code, cwd=tmp_path)
    assert (result.returncode, result.stdout.split()) == (0, ["False"] * 5 + ["True"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "command"), [("models.py", "infer.generate"), ("configs/__init__.py", "train.nanogpt")]
)
def test_a_command_names_the_file_that_hides_a_package(file, command, tmp_path):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).touch()
    result = python("-m", command, "--help", cwd=tmp_path)
    [line] = result.stderr.splitlines()
    assert result.returncode == 1
    assert line.startswith(f"error: {tmp_path / file} hides the package")


def test_importing_the_engine_names_it_too(tmp_path):
    (tmp_path / "models.py").touch()
    error = python("-c", "from infer import Engine", cwd=tmp_path).stderr.splitlines()[-1]
    assert error.startswith(f"ImportError: {tmp_path / 'models.py'} hides the package `models`")


@pytest.mark.slow
def test_the_ops_package_holds_the_kernels_alone(tmp_path):
    built = python("-m", "hatchling", "build", "-twheel", "-d", tmp_path, cwd=ROOT / "ops-package")
    assert built.returncode == 0, built.stderr
    [wheel] = tmp_path.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(site := tmp_path / "site")
    ours, full = (
        tomllib.loads((ROOT / f"{folder}/pyproject.toml").read_text())["project"]
        for folder in ("ops-package", ".")
    )
    assert ours["version"] == full["version"]
    assert {*ours["dependencies"]} <= {*full["dependencies"]}
    assert {path.name.split("-")[0] for path in site.iterdir()} == {
        "pallas_kernels",
        "pallas_kernels_ops",
    }
    assert list((site / "pallas_kernels" / "matmul" / "tables").glob("*.json"))
    code = "import pallas_kernels as pk, numpy as np; print(pk.__file__, pk.softmax(np.zeros(2)))"
    result = python("-c", code, cwd=tmp_path, installed=site)
    assert result.stdout == f"{site}/pallas_kernels/__init__.py [0.5 0.5]\n"
