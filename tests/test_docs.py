import re
from pathlib import Path

import pytest

from configs.parse import parse
from infer.generate import Command
from train import nanogpt

ROOT = Path(__file__).parent.parent


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


@pytest.mark.hub
@pytest.mark.parametrize(
    "page", ["README.md", "docs/ops.md", "docs/inference.md", "docs/quantization.md"]
)
def test_python_examples_run(page, capsys):
    for example in examples(page, "python"):
        exec(example, {})
    assert capsys.readouterr().out.strip()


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
