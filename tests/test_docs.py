import re
from pathlib import Path

import pytest

from configs.parse import parse
from infer.generate import Command
from tests.hub import on_a_served_model
from train import nanogpt

ROOT = Path(__file__).parent.parent
TINY_FLUX = ROOT / "tests" / "fixtures" / "flux" / "tiny"
PAGES = [
    "README.md",
    "CHANGELOG.md",
    *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md")),
]


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


@pytest.mark.hub
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page, "python")])
def test_python_examples_run(page, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for example in examples(page, "python"):
        example = example.replace("black-forest-labs/FLUX.2-klein-4B", str(TINY_FLUX))
        exec(on_a_served_model(example), {})
    assert capsys.readouterr().out.strip()


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", (ROOT / page).read_text("utf-8")):
        file = (ROOT / page).parent / name if name else ROOT / page
        assert file.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def test_training_config_example(tmp_path):
    [text] = examples("docs/training.md", "yaml")
    (tmp_path / "example.yaml").write_text(text)
    command = parse(nanogpt.Command, "nanogpt", ["--config", str(tmp_path / "example.yaml")])
    assert (command.model.family, command.optimizer.learning_rate) == ("llama", 3e-4)


def test_config_example(tmp_path):
    [text] = examples("docs/inference.md", "yaml")
    (tmp_path / "example.yaml").write_text(text)
    command = parse(Command, "generate", ["--config", str(tmp_path / "example.yaml")])
    assert (command.chat, command.temperature, command.stops) == (True, 0.7, ("###", "\n\n"))
