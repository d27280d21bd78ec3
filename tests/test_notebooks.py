import re
from pathlib import Path

import nbclient
import nbformat
import pytest

from tests.hub import on_a_served_model

ROOT = Path(__file__).parent.parent


@pytest.mark.rotated
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "printed"),
    [
        pytest.param("generate", "Paris", marks=pytest.mark.hub),
        ("train", "temperature 1.2"),
        ("write_a_kernel", "simulated"),
    ],
)
def test_it_runs_on_the_cpu_and_shows_pictures(name, printed, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "compiled"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    text = (ROOT / "notebooks" / f"{name}.ipynb").read_text("utf-8")
    text = re.sub(r"max_new_tokens=\d+", "max_new_tokens=8", text)  # Less work, by the same code.
    text = text.replace("--sample_tokens 0", "--sample_tokens 0 --steps 20")
    notebook = nbformat.reads(on_a_served_model(text), as_version=4)
    nbclient.execute(notebook, cwd=tmp_path)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert not [output for output in outputs if output.output_type == "error"]
    assert printed in "".join(output.get("text", "") for output in outputs)
    assert any("image/png" in output.get("data", {}) for output in outputs)
