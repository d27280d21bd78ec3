"""What the tests of DPO, GRPO and evaluation share."""

import json

import numpy as np

from tests.checkpoints import FIXTURES, edit_json, with_chat
from tests.train.runs import flags
from tests.train.test_chats import written
from train import nanogpt

TRL = json.loads((FIXTURES / "golden" / "trl.json").read_text())
WORDS = ["cat", "dog", "bird", "fish", "ant", "bee", "owl", "elk", "fox", "hen", "yak", "eel"]
PAIRS = [{"prompt": word, "chosen": "yes " + word[0], "rejected": "no"} for word in WORDS]
PROMPTS = [{"prompt": word, "Answer": len(word)} for word in WORDS]


def base(tmp_path):
    """The tiny Llama with a chat template, and <end> as its only EOS."""
    if not (folder := tmp_path / "llama3").exists():
        with_chat("llama3", tmp_path)
        edit_json(folder / "config.json", lambda config: config.update(eos_token_id=None))
    return folder


def train(tmp_path, method, name="run", /, *extra, **options):
    lines = {"dpo": PAIRS, "grpo": PROMPTS}[method]
    settings = {"config": method, "model.pretrained": base(tmp_path), "model.context": 32}
    settings |= {"data.path": written(tmp_path, lines), "data.validation": 0.25}
    if method == "grpo":
        settings |= {"batch_size": 16, "grpo.answers": 4, "grpo.max_new_tokens": 4}
    nanogpt.main([*flags(tmp_path / name, settings | options), *extra])
    return tmp_path / name


def assert_like_trl(loss, gradients, expected):
    np.testing.assert_allclose(loss, expected["loss"], atol=1e-5)
    for name, values in expected["gradients"].items():
        ours = gradients[name.removeprefix("model.")].ravel()[: len(values)]
        np.testing.assert_allclose(ours, values, atol=1e-4 * np.abs(values).max())
