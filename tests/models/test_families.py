"""Each newer family generates, trains and quantizes. Its logits are in test_checkpoints.py."""

import string

import numpy as np
import pytest
from safetensors.numpy import load_file

import models
from infer import Engine, quantize
from infer.text.tokenizer import Tokenizer
from tests.checkpoints import CHECKPOINTS, copy_checkpoint, edit_json, with_tokenizer
from tests.infer.engines import BUCKETS, exact_arithmetic  # noqa: F401
from tests.models.test_checkpoints import expected
from tests.models.test_quantized import logits_of
from tests.train.runs import rows, run


@pytest.mark.slow
@pytest.mark.parametrize("name", ["granite", "phi3"])
def test_generating_with_frequencies_that_depend_on_the_length(name, monkeypatch):
    """One sequence grows past the threshold of 16, beside one that starts past it."""
    monkeypatch.setattr("infer.engine.device.capacity.buckets", lambda *_: BUCKETS)
    stored = load_file(CHECKPOINTS / name / "expected.safetensors")
    engine = Engine(
        models.load(CHECKPOINTS / name, "float32"), Tokenizer.of_characters(string.printable)
    )
    prompts, wanted = (
        [stored["tokens"][0, :n] for n in (13, 20)],
        [stored[f"after {n}"] for n in (13, 20)],
    )
    for copies in 1, 2:  # In bursts, and with too many rows for those.
        results = engine.generate(prompts * copies, max_new_tokens=8, logprobs=0)[:2]
        assert [result.token_ids for result in results] == [x.argmax(1).tolist() for x in wanted]
        np.testing.assert_allclose([r.logprobs for r in results], np.max(wanted, 2), atol=1e-4)


@pytest.mark.rotated
@pytest.mark.slow
@pytest.mark.parametrize(("name", "rank"), [("gemma3-multimodal", 0), ("phi3", 4)])
def test_the_saved_model_is_the_trained_one(name, rank, tmp_path):
    (tmp_path / "text.txt").write_text("abcdefghijklmno " * 100)
    options = {"model.pretrained": with_tokenizer(name, tmp_path), "lora.rank": rank, "steps": 10}
    losses = run(tmp_path / "run", options | {"validation_batches": 1, "batch_size": 4})
    assert losses[-1] < losses[0]
    held_out = np.tile([*range(1, 16), 0], 10)
    windows = np.stack([held_out[i : i + 17] for i in np.linspace(0, 143, 4, dtype=int)])
    loss = models.load(tmp_path / "run" / "model", "float32").loss(windows[:, :-1], windows[:, 1:])
    assert loss == pytest.approx(rows(tmp_path / "run")[-1]["validation_loss"], 1e-4)


@pytest.mark.rotated
@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma2", "phi3"])
def test_calibrated_quantization(name, tmp_path):
    (tmp_path / "text.txt").write_text(f"{string.ascii_lowercase} " * 20)
    flags = f"--model={with_tokenizer(name, tmp_path)}", f"--calibration={tmp_path / 'text.txt'}"
    flags += "--quantize=int8", "--dtype=float32", "--implementation=xla"
    quantize.main([*flags, f"--out_dir={tmp_path / 'out'}"])
    tokens, logits = expected(CHECKPOINTS / name)
    errors = logits_of(models.load(tmp_path / "out", "float32"), tokens) - logits
    assert 0 < np.abs(errors).mean() < 0.03 * np.abs(logits).mean()


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"layer_types": ["mamba", "attention"]}, "Mamba"), ({"num_local_experts": 4}, "experts")],
)
def test_granite_4_opens_only_with_attention_and_plain_mlps(changes, message, tmp_path):
    folder = copy_checkpoint("granite4", tmp_path)
    edit_json(folder / "config.json", lambda config: config.update(changes))
    with pytest.raises(ValueError, match=message):
        models.load(folder)
