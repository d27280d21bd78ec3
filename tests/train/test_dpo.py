import gzip
import json
import math

import jax
import numpy as np
import pytest

import models
import pallas_kernels as pk
from configs.parse import parse
from infer.data import records
from tests.checkpoints import edit_json, with_tokenizer
from tests.support import precise_xla
from tests.train.post_training import PAIRS, TRL, assert_like_trl, base, train
from tests.train.runs import losses, on_cpu, rows
from tests.train.test_chats import written
from train import evaluate, nanogpt
from train.trainer.run_folder import RunFolder


def turn(role, content):
    return {"role": role, "content": content}


ASKED, YES, NO = turn("user", "q"), turn("assistant", "yes"), turn("assistant", "no")


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "q", "chosen": "yes", "rejected": "no"},
        {"Prompt": [ASKED], "Chosen": [YES], "Rejected": [NO]},
        {"chosen": [ASKED, YES], "rejected": [ASKED, NO]},
        {"prompt": "q", "chosen": [ASKED, YES], "rejected": [ASKED, NO], "messages": [ASKED, YES]},
    ],
)
def test_the_forms_of_a_pair(row):
    pair = records.parse_pair(row, has_template=True)
    assert [(x.messages, x.trained) for x in pair] == [([ASKED, YES], [1]), ([ASKED, NO], [1])]
    assert pair[0].unread == row.keys() & {"messages"}


def test_two_texts_share_their_start_and_take_no_template():
    pair = records.parse_pair({"chosen": "It is blue", "rejected": "It is green"}, True)
    assert [(x.prompt, x.completion) for x in pair] == [("It is", " blue"), ("It is", " green")]


@pytest.mark.parametrize(
    ("line", "options", "message"),
    [
        ({"prompt": "a", "chosen": "b"}, {}, 'line 2: it must have "chosen" and "rejected"'),
        ({"chosen": "a", "rejected": "b"}, {}, "line 2: it has no prompt"),
        ({"prompt": "a", "chosen": [], "rejected": "b"}, {}, "line 2: "),
        (PAIRS[0], {"method": "sft"}, "line 1: it is a pair .* so it is for DPO"),
        (PAIRS[0], {"dpo.beta": 0}, "dpo.beta must be at least"),
        (PAIRS[0], {"reward": "exact"}, "no other method takes one"),
        (PAIRS[0], {"data.validation_path": "absent"}, "validation_path absent does not exist"),
    ],
)
@pytest.mark.sample(2)
def test_bad_input(line, options, message, tmp_path):
    path = written(tmp_path, [PAIRS[0], line], "bad.jsonl")
    with pytest.raises(SystemExit, match=message):
        train(tmp_path, "dpo", **{"data.path": path} | options)


@pytest.mark.slow
def test_the_loss_and_the_gradients_are_trls(tmp_path):
    expected = TRL["dpo"]
    folder = with_tokenizer("llama3", tmp_path)
    edit_json(folder / "config.json", lambda config: config.update(eos_token_id=27))
    flags = [f"--model.pretrained={folder}", f"--data.path={written(tmp_path, expected['pairs'])}"]
    flags += ["--method=dpo", "--data.validation=0", "--model.context=40", "--batch_size=4"]
    command = parse(nanogpt.Command, "nanogpt", [*flags, "--dtype=float32"])
    with precise_xla():
        task = command.task(command.open_data(RunFolder(str(tmp_path))))
        batch = task.training_batch(0)
        assert (batch.pairs >= 0).sum(axis=1).max() > 1  # Some pairs share a row.
        weights = {name: each * expected["scale"] for name, each in task.weights.items()}
        both = jax.jit(jax.value_and_grad(task.loss, has_aux=True))
        (loss, notes), gradients = both(weights, batch, None)
    assert_like_trl(loss, gradients, expected)
    assert notes.metrics["margin"] == pytest.approx(expected["margin"], abs=1e-5)


def evaluated(capsys, *flags):
    capsys.readouterr()
    evaluate.main([*flags, "--dtype=float32", "--implementation=xla", "--context=32"])
    return json.loads(capsys.readouterr().out)


@pytest.mark.slow
@pytest.mark.rotated
def test_it_learns_held_out_pairs_and_evaluation_agrees(tmp_path, capsys):
    held = tmp_path / "held.jsonl.GZ"
    lines = [{"prompt": word, "chosen": "yes", "rejected": "no"} for word in ("pig", "ram", "ox")]
    held.write_bytes(gzip.compress(written(tmp_path, lines, "plain.jsonl").read_bytes()))
    folder = train(tmp_path, "dpo", **{"data.validation_path": held})
    errors = capsys.readouterr().err
    first, *_, last = rows(folder)
    assert "12 training and 3 validation pairs" in errors
    assert "The start had validation loss 0.6931, margin 0.0000, accuracy 50.00%" in errors
    assert first["loss"] == first["initial_validation_loss"] == pytest.approx(math.log(2))
    assert last["validation_accuracy"] == 1 and last["validation_margin"] > 0.1

    flags = f"--model={folder / 'model'}", f"--data={held}", "--method=dpo"
    metrics = evaluated(capsys, *flags, f"--dpo.reference={base(tmp_path)}")
    assert metrics == pytest.approx({key: last[f"validation_{key}"] for key in metrics}, abs=1e-4)
    with pytest.raises(SystemExit, match=r"with --dpo\.reference"):
        evaluate.main(flags)


@on_cpu
@pytest.mark.slow
@pytest.mark.rotated
def test_slices_and_fsdp_change_nothing_and_a_resume_is_exact(tmp_path):
    options = {"steps": 4, "optimizer.decay_steps": 4}
    whole = losses(train(tmp_path, "dpo", "whole", **options))
    sliced = train(tmp_path, "dpo", "sliced", accumulation=2, fsdp=True, **options)
    assert losses(sliced) == pytest.approx(whole, abs=1e-4)
    train(tmp_path, "dpo", "halves", **options | {"steps": 2})
    assert losses(train(tmp_path, "dpo", "halves", "--resume", **options)) == whole
    with pytest.raises(SystemExit, match=r"the run's dpo\.beta was 0\.1"):
        train(tmp_path, "dpo", "halves", "--resume", "--dpo.beta=0.2")


@pytest.mark.slow
@pytest.mark.rotated
def test_it_follows_a_supervised_adapter_over_a_quantized_base(tmp_path, capsys):
    chats = [{"prompt": each["prompt"], "completion": "maybe"} for each in PAIRS]
    options = {"method": "sft", "data.path": written(tmp_path, chats, "sft.jsonl")}
    options |= {"lora.rank": 2, "lora.targets": "v_proj", "model.quantize": "int8"}
    first = train(tmp_path, "dpo", "sft", **options) / "model"
    options = {"model.pretrained": first, "optimizer.learning_rate": 0, "steps": 1}
    same = train(tmp_path, "dpo", "same", **options)
    assert losses(same) == [pytest.approx(math.log(2))]  # The reference is the adapter.
    with pk.use_implementation("xla"):
        before, after = (models.load(x, "float32")([[1, 2, 3]]) for x in (first, same / "model"))
    np.testing.assert_array_equal(before, after)

    second = train(tmp_path, "dpo", "dpo", **{"model.pretrained": first, "data.validation": 0})
    flags = f"--model={second / 'model'}", f"--data={tmp_path / 'chats.jsonl'}", "--method=dpo"
    loss = evaluated(capsys, *flags, f"--dpo.reference={first}")["loss"]
    assert loss == pytest.approx(rows(second)[-1]["validation_loss"], abs=1e-4)
    assert loss < 0.69
    with pytest.raises(SystemExit, match=r"has lora\.rank 2 and lora\.alpha 4"):
        train(tmp_path, "dpo", "other", **{"model.pretrained": first, "lora.rank": 3})


@pytest.mark.slow
@pytest.mark.rotated
def test_an_adapters_default_reference_is_rounded_as_in_training(tmp_path, capsys):
    options = {"lora.rank": 2, "model.quantize": "int4", "optimizer.learning_rate": 0, "steps": 1}
    model = train(tmp_path, "dpo", **options) / "model"
    flags = f"--model={model}", f"--data={tmp_path / 'chats.jsonl'}", "--method=dpo"
    assert evaluated(capsys, *flags)["margin"] == pytest.approx(0, abs=1e-6)
