"""GRPO as a `Task`, whose batches the engine draws from the weights under training.

Each batch serves one update, so the policy's ratio is 1 and needs no clipping. The loss is the mean
over all of a step's drawn tokens, as in DAPO. The engine and the trainer round differently, so each
answer is weighted by the ratio of its two probabilities.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from configs.command import note
from infer.engine.api import Engine
from infer.engine.options import Request
from infer.engine.request_state import Completion
from models.checkpoint.read import resolve_dtype
from models.text.base import LanguageModel
from train.language.batch import Batches
from train.language.grpo.prompts import Prompt, Prompts
from train.language.grpo.rewards import Rewards, drawn_ids
from train.language.lora import Lora
from train.language.method import Grpo
from train.language.model import Model
from train.language.student import Student
from train.trainer import devices
from train.trainer.settings import Run
from train.trainer.task import IGNORED, Drawing, Notes, Task, Weights, shuffled

_LARGEST_RATIO = 3  # An answer that the trainer finds so much likelier than the engine is dropped.
_MOST_CACHE_TOKENS = 2**17
_SAMPLES = 2  # Answers that each validation prints.
_SHOWN = 300  # Characters of each.


class Rollouts(NamedTuple):
    """The drawn answers, one to a row after its prompt."""

    tokens: Any  # [answers, length], as are the next two.
    labels: Any
    logprobs: Any  # The engine's, of the labels.
    advantages: Any  # [answers], as are the rest. These are divided by the answers' mean length.
    rewards: Any
    lengths: Any  # 0 in a row with no answer.

    @classmethod
    def blank(cls, rows: int, length: int) -> "Rollouts":
        shape = rows, length
        tokens, labels = (np.full(shape, fill, np.int32) for fill in (0, IGNORED))
        return cls(tokens, labels, np.zeros(shape, np.float32), *np.zeros((3, rows), np.float32))

    def fill(
        self, prompts: Sequence[Prompt], answers: Sequence[Completion], rewards: np.ndarray
    ) -> None:
        """Writes the first rows. `rewards` is `[groups, answers in each]`."""
        for row, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
            new = drawn_ids(answer)
            self.tokens[row, : len(prompt.ids) + len(new) - 1] = prompt.ids + new[:-1]
            drawn = row, slice(len(prompt.ids) - 1, len(prompt.ids) - 1 + len(new))
            self.labels[drawn] = new
            self.logprobs[drawn] = [*(answer.logprobs or ()), answer.end_logprob][: len(new)]
            self.lengths[row] = len(new)
        spread = rewards.std(axis=1, ddof=1, keepdims=True) + 1e-4
        advantages = (rewards - rewards.mean(axis=1, keepdims=True)) / spread
        self.advantages[: rewards.size] = advantages.ravel() / self.lengths.mean()
        self.rewards[: rewards.size] = rewards.ravel()


def policy_loss(model: LanguageModel, batch: Rollouts, remat: bool = False) -> jax.Array:
    logprobs = -model.loss(batch.tokens, batch.labels, reduction="none", remat=remat)
    fixed = jax.lax.stop_gradient(logprobs)
    ratios = jnp.exp((fixed - batch.logprobs).sum(axis=1))
    weights = jnp.where(ratios > _LARGEST_RATIO, 0, ratios) * batch.advantages
    # Each term is 1, and has the gradient of its log-probability.
    terms = jnp.where(batch.labels == IGNORED, 0, jnp.exp(logprobs - fixed))
    return -(weights * terms.sum(axis=1)).mean()


class Sampler:
    """An engine on the first device, which shares the weights that it is shown."""

    def __init__(self, student: Student, dtype: jnp.dtype, grpo: Grpo, cache_tokens: int) -> None:
        self._student = student
        self._dtype = dtype
        self._grpo = grpo
        self._cache_tokens = cache_tokens
        self._engine: Engine | None = None

    def show_weights(self, weights: Weights) -> None:
        def own(name: str) -> Any:
            weight = jax.tree.map(devices.on_first_device, weights[name])
            return weight.astype(self._dtype) if name in self._student.first else weight

        model = self._student.model({name: own(name) for name in weights})
        if self._engine:
            self._engine.update_weights(model)
        else:
            self._engine = Engine(model, self._student.tokenizer, cache_tokens=self._cache_tokens)
            self._engine.warm_up()

    def draw(self, prompts: Sequence[Prompt], *seed: int) -> list[Completion]:
        """Returns a group of answers to each prompt, from the model's own distribution."""
        assert self._engine
        seeds = np.random.SeedSequence(seed).generate_state(len(prompts)).tolist()
        requests = [Request(x.ids, seed=own) for x, own in zip(prompts, seeds, strict=True)]
        sizes: Any = {"n": self._grpo.answers, "max_new_tokens": self._grpo.max_new_tokens}
        return self._engine.generate(requests, temperature=1, logprobs=0, **sizes)


def grpo_task(
    run: Run, settings: Model, prompts: Prompts, lora: Lora, grpo: Grpo, rewards: Rewards
) -> Task:
    if jax.process_count() > 1:
        raise ValueError("the method grpo runs on one host")
    student = Student.open(run, settings, lora, prompts.tokenizer)
    groups = run.batch_size // grpo.answers
    sizes = [len(each.ids) for each in (*prompts.training, *prompts.validation)]
    length = min(64 * math.ceil((max(sizes) + grpo.max_new_tokens) / 64), settings.context)
    cache_tokens = grpo.cache_tokens or max(
        min(run.batch_size * length, _MOST_CACHE_TOKENS), length
    )
    sampler = Sampler(student, resolve_dtype(run.dtype), grpo, cache_tokens)
    last_step = 0

    def rollouts(chosen: Sequence[Prompt], seed: tuple[int, ...], samples: int = 0) -> Rollouts:
        answers = sampler.draw(chosen, *seed)
        each = [prompt for prompt in chosen for _ in range(grpo.answers)]
        scores = rewards(each, answers, last_step)
        for i in range(0, len(answers), grpo.answers)[:samples]:
            text = answers[i].text[:_SHOWN]
            note(f"  reward {scores[i]:g} for an answer to {each[i].place}: {text!r}")
        batch = Rollouts.blank(run.batch_size, length)
        batch.fill(each, answers, scores.reshape(-1, grpo.answers))
        return batch

    def training(step: int) -> Rollouts:
        nonlocal last_step
        last_step = step
        count = len(prompts.training)
        places = (divmod(step * groups + i, count) for i in range(groups))
        chosen = [prompts.training[shuffled(count, run.seed, epoch)[i]] for epoch, i in places]
        return rollouts(chosen, (0, run.seed, step))

    def validation(index: int) -> Rollouts:
        order = shuffled(len(prompts.validation), 0, 0)[index * groups : (index + 1) * groups]
        return rollouts([prompts.validation[i] for i in order], (1, index), _SAMPLES * (not index))

    def loss(weights: Weights, batch: Rollouts, key: Any) -> tuple[jax.Array, Notes]:
        """Returns the policy's loss in training, and the negative reward in validation."""
        count = (batch.lengths > 0).sum(dtype=jnp.float32)
        reward, size = (x.sum() / jnp.maximum(count, 1) for x in (batch.rewards, batch.lengths))
        notes = Notes({"reward": reward, "answer_tokens": size}, count / len(batch.lengths))
        if key is None:
            return -reward, notes
        return policy_loss(student.model(weights), batch, run.remat), notes

    batches = Batches(
        training,
        validation,
        min(math.ceil(len(prompts.validation) / groups), run.validation_batches),
        len(prompts.training) / groups,
        run.batch_size * length,
    )
    identity = {"method": "grpo", "data": prompts.fingerprint(), "grpo.answers": grpo.answers}
    drawing = Drawing(sampler.show_weights, Rollouts.blank(run.batch_size, length))
    task = student.task(loss, batches, identity)
    return dataclasses.replace(task, shown=("reward",), drawing=drawing)
