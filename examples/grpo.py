"""Reinforcement learning by GRPO (Shao et al., 2024), on sums that a program can score.

    python examples/grpo.py [HUB_ID] [STEPS]

The engine draws a group of answers to each question. Answers that score above their group's mean
become likelier, and the engine takes the new weights without compiling again.
"""

import functools
import re
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tokenizers import Tokenizer

import models
from infer import Completion, Engine

QUESTIONS = 4
GROUP = 8
NEW_TOKENS = 10
LENGTH = 32
PROMPT = "<|im_start|>user\nWhat is {} + {}?<|im_end|>\n<|im_start|>assistant\n"  # ChatML.
CLIP = 0.2
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1), optax.adam(2e-5))


class Rollouts(NamedTuple):
    """The sampled answers. Each array is `[answers, LENGTH]`."""

    tokens: Any
    labels: Any  # -100 outside the answers.
    logprobs: Any  # The labels' log-probabilities when the engine drew them.
    advantages: Any


def is_right(answer: Completion, total: int) -> bool:
    """Checks the answer's last number. At first the model seldom gets there within `NEW_TOKENS`."""
    return re.findall(r"\d+", answer.text)[-1:] == [str(total)]


def rollouts(prompts: list[list[int]], answers: list[Completion], rewards: np.ndarray) -> Rollouts:
    advantages = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, keepdims=True) + 1e-4)
    shape = len(answers), LENGTH
    batch = Rollouts(np.zeros(shape, int), np.full(shape, -100), np.zeros(shape), np.zeros(shape))
    for row, answer in enumerate(answers):
        prompt = prompts[row // GROUP]
        ends = answer.end_token_id is not None  # The choice to stop is trained too.
        new = answer.token_ids + [answer.end_token_id] * ends
        batch.tokens[row, : len(prompt) + len(new)] = prompt + new
        drawn = row, slice(len(prompt) - 1, len(prompt) - 1 + len(new))
        batch.labels[drawn] = new
        batch.logprobs[drawn] = [*(answer.logprobs or ()), *[answer.end_logprob] * ends]
        batch.advantages[drawn] = advantages.flat[row]
    return batch


@functools.partial(jax.jit, donate_argnums=1)
def update(model: Any, state: Any, batch: Rollouts) -> tuple[Any, Any]:
    def loss(model: Any) -> jax.Array:
        logprobs = -model.loss(batch.tokens, batch.labels, reduction="none")
        ratios = jnp.exp(logprobs - batch.logprobs)
        clipped = jnp.clip(ratios, 1 - CLIP, 1 + CLIP)
        gains = jnp.minimum(ratios * batch.advantages, clipped * batch.advantages)
        return -gains.sum(axis=1).mean() / NEW_TOKENS

    with jax.numpy_dtype_promotion("standard"):  # Optax mixes its integer count with floats.
        changes, state = OPTIMIZER.update(jax.grad(loss)(model), state)
    return optax.apply_updates(model, changes), state


def train(name: str, steps: int) -> Iterator[float]:
    """Yields each step's mean reward."""
    model = models.load(name, "float32")
    engine = Engine.load(name, "float32", cache_tokens=4096)
    tokenizer = Tokenizer.from_pretrained(name)
    state = OPTIMIZER.init(model)
    random = np.random.default_rng(0)
    for step in range(steps):
        terms = random.integers(10, size=(QUESTIONS, 2))
        prompts = [tokenizer.encode(PROMPT.format(*pair)).ids for pair in terms]
        answers = engine.generate(
            prompts, n=GROUP, temperature=1, max_new_tokens=NEW_TOKENS, logprobs=0, seed=step
        )
        scores = map(is_right, answers, terms.sum(axis=1).repeat(GROUP).tolist())
        rewards = np.reshape(list(scores), (QUESTIONS, GROUP))
        yield rewards.mean()
        model, state = update(model, state, rollouts(prompts, answers, rewards))
        engine.update_weights(model)


if __name__ == "__main__":
    name = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
    for step, mean in enumerate(train(name, int(sys.argv[2]) if sys.argv[2:] else 8)):
        print(f"step {step}: mean reward {mean:.2f}", flush=True)
