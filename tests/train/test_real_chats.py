"""Fine-tuning SmolLM2-135M-Instruct."""

import json

import pytest

from tests.checkpoints import FIXTURES
from tests.hub import first_served
from tests.train.runs import run
from tests.train.test_chats import written

pytestmark = pytest.mark.hub


@pytest.mark.rotated
def test_the_first_loss_is_that_of_transformers(tmp_path):
    golden = json.loads((FIXTURES / "golden" / "chat-loss.json").read_text())
    path = written(tmp_path, [{"messages": each} for each in golden["chats"]])
    settings = {"config": "chat", "model.pretrained": first_served(golden["model"]), "steps": 1}
    settings |= {"data.path": path, "data.validation": 0, "model.context": 96, "batch_size": 4}
    settings |= {"lora.rank": 1, "lora.targets": "o_proj"}  # It starts at zero, and is quick.
    assert run(tmp_path / "run", settings) == pytest.approx([golden["loss"]], 1e-3)
