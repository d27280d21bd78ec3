import json

import jax
import numpy as np
import pytest

import models
from infer import Completion
from infer.engine.device import capacity
from models.checkpoint.read import named_parameters
from tests.checkpoints import CHECKPOINTS
from tests.infer.engines import BUCKETS
from tests.support import precise_xla
from tests.train.post_training import PROMPTS, TRL, assert_like_trl, base, train
from tests.train.runs import on_cpu, rows
from tests.train.test_chats import written
from train import evaluate
from train.language.grpo.prompts import Prompt
from train.language.grpo.rewards import Rewards
from train.language.grpo.task import Rollouts, policy_loss
from train.trainer.task import BatchError

REWARDS = """
import os

def vowels(completions, Answer, trainer_state, **_):
    assert set(Answer) <= {3, 4}
    if str(trainer_state.global_step) == os.environ.get("FAILING_STEP"):
        return [float("nan")] * len(completions)
    return [sum(map(text.count, "aeiou")) for text in completions]

async def roles(prompts, completions):
    return [len(prompt) + len(answer[0]["role"]) for prompt, answer in zip(prompts, completions)]

def abstains(completions): return [None] * len(completions)
def raises(**_): return 1 / 0
def short(**_): return []
def text(completions): return completions
"""


@pytest.fixture(autouse=True)
def few_programs(monkeypatch):
    monkeypatch.setattr(capacity, "buckets", lambda *_: BUCKETS)


@pytest.fixture
def file(tmp_path):
    (tmp_path / "mine.py").write_text(REWARDS)
    return tmp_path / "mine.py"


def score(names, text, given="q", **columns):
    prompts = [Prompt([1], given, columns, "line 7")]
    return Rewards.open(names, prompts)(prompts, [Completion(text, [], "eos", 0, 0)], 0).item()


@pytest.mark.parametrize(
    ("name", "text", "answer", "expected"),
    [
        ("exact", " Paris\n", "Paris", 1),
        ("Exact", "Paris.", "Paris", 0),
        ("exact", "12", 12.0, 1),
        ("number", "3 + 4 makes 7.", 7, 1),
        ("number", "7, or rather 8", 7, 0),
        ("number", "It costs $1,234.50.", "2 + 2 #### 1234.5", 1),
        ("number", "It is -3", 3, 0),
        ("number", "pages 2-3", 3, 1),
        ("number", "about .5", 0.5, 1),
        ("number", "none", 0, 0),
        ("pattern:^<a>.*</a>$", "<a>\n</a>", None, 1),
        ("pattern:x.py:y", "", None, 0),
    ],
)
def test_built_in_rewards(name, text, answer, expected):
    assert score([name], text, ANSWER=answer) == expected


def test_a_users_rewards_add_up_and_get_messages_for_messages(file):
    names = [f"{file}:roles", f"{file}:abstains", "pattern:b"]
    assert score(names, "b", [{"role": "user", "content": "a"}]) == 1 + len("assistant") + 1


@pytest.mark.parametrize(
    ("name", "error", "message"),
    [
        ("{}:raises", BatchError, r"failed: ZeroDivisionError: .*mine\.py, line 14"),
        ("{}:short", BatchError, "gave 0 scores for 1 answers"),
        ("{}:text", BatchError, "gave 'a' for an answer to line 7"),
        ("{}:abstains", BatchError, "every reward gave None"),
        ("{}:absent", ValueError, "defines no function 'absent'"),
        ("absent.py:f", ValueError, "cannot load .*FileNotFoundError"),
        ("number", ValueError, "line 7: this reward needs a text or a number in `answer`"),
        ("pattern:(", ValueError, "is no regular expression"),
        ("os:system", ValueError, "a reward must be exact, number"),
    ],
)
def test_bad_rewards(name, error, message, file):
    with pytest.raises(error, match=message):
        score([name.format(file)], "a")


def test_a_config_cannot_name_a_rewards_file(tmp_path):
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (config := tmp_path / "mine.yaml").write_text(f"method: grpo\nreward: {tmp_path}/mine.py:f")
    with pytest.raises(SystemExit, match="only the command line can name it"):
        train(tmp_path, "grpo", config=config)
    flags = f"--model={base(tmp_path)}", "--data=chats.jsonl", "--grpo.max_new_tokens=4"
    with pytest.raises(SystemExit, match="only the command line can name it"):
        evaluate.main([f"--config={config}", *flags])
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("line", "options", "message"),
    [
        ({"question": "a"}, {}, 'line 2: it must have a "prompt", but its keys are question'),
        ({"prompt": "a"}, {}, "line 2: this reward needs"),
        (PROMPTS[1], {"grpo.answers": 3}, "must be a multiple of grpo.answers 3"),
        (PROMPTS[1], {"grpo.max_new_tokens": 30}, "no training prompt has at most 2 tokens"),
    ],
)
@pytest.mark.sample(1)
def test_bad_input(line, options, message, tmp_path):
    path = written(tmp_path, [PROMPTS[0], line], "bad.jsonl")
    with pytest.raises(SystemExit, match=message):
        train(tmp_path, "grpo", reward="exact", **{"data.path": path} | options)


@pytest.mark.slow
def test_the_loss_and_the_gradients_are_trls():
    expected = TRL["grpo"]
    prompts, answers = [], []
    for row in expected["rows"]:
        prompts.append(Prompt(row["prompt"], "", {}, ""))
        (*ids, end), (*logprobs, last) = row["answer"], row["logprobs"]
        answers.append(Completion("", ids, "eos", 0, 0, logprobs, None, None, end, last))
    batch = Rollouts.blank(8, 24)
    batch.fill(prompts, answers, np.reshape([row["reward"] for row in expected["rows"]], (2, 4)))
    with precise_xla():
        model = models.load(CHECKPOINTS / "llama3", "float32")
        loss, gradients = jax.jit(jax.value_and_grad(policy_loss))(model, batch)
    named = {name: each[...] for name, each in named_parameters(gradients).items()}
    assert_like_trl(loss, named, expected)


@pytest.mark.slow
@pytest.mark.rotated
def test_the_reward_rises_with_no_later_compilation(file, tmp_path, capsys, caplog):
    (tmp_path / "counting.py").write_text(
        "import logging\n"
        "def zero(completions, trainer_state):\n"
        "    logging.getLogger('jax').warning(f'at step {trainer_state.global_step}.')\n"
        "    return [0] * len(completions)"
    )
    rewards = f"--reward={file}:vowels", f"--reward={tmp_path}/counting.py:zero"
    with jax.log_compiles():
        folder = train(tmp_path, "grpo", "run", *rewards, steps=12, accumulation=2)
    assert "Compiling" not in caplog.text.partition("at step 2.")[2].partition("at step 11.")[0]
    first, *_, last = rows(folder)
    assert last["validation_reward"] > first["initial_validation_reward"] + 1
    assert 1 <= last["answer_tokens"] <= 4
    assert "for an answer to" in capsys.readouterr().err

    flags = [f"--model={folder / 'model'}", f"--data={tmp_path / 'chats.jsonl'}", "--method=grpo"]
    flags += ["--grpo.max_new_tokens=4", "--dtype=float32", "--implementation=xla", rewards[0]]
    evaluate.main(flags)
    assert json.loads(capsys.readouterr().out)["reward"] > first["initial_validation_reward"] + 1


@on_cpu
@pytest.mark.slow
@pytest.mark.rotated
@pytest.mark.parametrize(
    "options",
    [{"fsdp": True, "dtype": "bfloat16"}, {"lora.rank": 2, "model.quantize": "int8"}],
    ids=["all weights", "qlora"],
)
def test_a_failed_reward_loses_no_step_and_the_resume_is_exact(
    options, file, tmp_path, monkeypatch
):
    def figures(folder):
        return [(row["loss"], row["reward"], row["gradient_norm"]) for row in rows(folder)]

    reward = f"--reward={file}:vowels"
    whole = figures(train(tmp_path, "grpo", "whole", reward, **options))
    monkeypatch.setenv("FAILING_STEP", "3")
    with pytest.raises(SystemExit, match=r"gave nan for an answer to .*; step 3 is saved"):
        train(tmp_path, "grpo", "broken", reward, **options)
    monkeypatch.delenv("FAILING_STEP")
    with pytest.raises(SystemExit, match="only the command line can name it"):
        train(tmp_path, "grpo", "broken", "--resume", **options)
    assert figures(train(tmp_path, "grpo", "broken", "--resume", reward, **options)) == whole


@pytest.mark.slow
@pytest.mark.rotated
def test_a_reward_that_fails_in_validation_loses_no_step(tmp_path):
    code = "calls = []\ndef f(completions):\n    calls.append(0)\n"
    (tmp_path / "f.py").write_text(code + "    return [1 / (4 - len(calls))] * len(completions)")
    with pytest.raises(SystemExit, match=r"ZeroDivisionError.*; step 2 is saved"):
        train(tmp_path, "grpo", "run", f"--reward={tmp_path}/f.py:f", steps=2)
    assert [row["step"] for row in rows(tmp_path / "run")] == [1, 2]
    assert (tmp_path / "run/checkpoints/2").exists()
    assert (tmp_path / "run/model/model.safetensors").exists()
