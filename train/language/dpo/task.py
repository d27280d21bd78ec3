"""DPO with the sigmoid loss, as a `Task`.

The reference's log-probabilities are computed before the first step, for the pairs that the run
will see. So no second model is held, and a step has one forward pass.
"""

import dataclasses
import math
import os
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from configs.command import track
from models.checkpoint.read import resolve_dtype
from models.files.tensors import checksum
from models.text.base import LanguageModel
from train.language.chats.dataset import Chats
from train.language.dpo.pairs import PairBatch, pair_batches
from train.language.lora import Lora
from train.language.method import Dpo
from train.language.model import Model
from train.language.student import Student
from train.trainer import devices
from train.trainer.settings import Run
from train.trainer.step import for_computing
from train.trainer.task import Notes, Task, Weights


def dpo_task(run: Run, settings: Model, chats: Chats, lora: Lora, dpo: Dpo) -> Task:
    packed = pair_batches(chats, run, settings.context)
    steps = math.ceil(run.epochs * packed.steps_per_epoch) if run.epochs else run.steps
    seen = [(packed.training, step) for step in range(int(min(steps, packed.steps_per_epoch)))]
    seen += [(packed.validation, index) for index in range(packed.validation_count)]

    def scored_by(model: Student) -> np.ndarray:
        batches = (make(index) for make, index in track(seen, "Scoring with the reference"))
        return _log_probabilities_of_pairs(run, model, batches, len(chats.starts) // 2)

    if dpo.reference:
        is_the_base = dpo.reference == os.fspath(settings.base)  # It is then rounded alike.
        quantize = settings.quantize if is_the_base else None
        other = Model(dpo.reference, context=settings.context, quantize=quantize)
        other = other.with_its_adapters_scheme()
        reference = scored_by(Student.open(run, other, Lora.for_reading(other), chats.tokenizer))
    student = Student.open(run, settings, lora, chats.tokenizer)
    if not dpo.reference:
        other = settings
        reference = scored_by(student)

    def with_reference(batch: PairBatch) -> PairBatch:
        return batch._replace(reference=reference[batch.pairs].swapaxes(1, 2))

    def loss(weights: Weights, batch: PairBatch, _: Any) -> tuple[jax.Array, Notes]:
        own = log_probabilities(student.model(weights), batch, run.remat)
        return preference_loss(own, batch, dpo.beta)

    batches = packed._replace(
        training=lambda step: with_reference(packed.training(step)),
        validation=lambda index: with_reference(packed.validation(index)),
    )
    stored = other.open(chats.tokenizer, "float32").stored
    stored = stored | (other.adapter.stored if other.adapter else {})
    identity = {"method": "dpo", "data": chats.fingerprint(), "dpo.beta": dpo.beta}
    identity["dpo.reference"] = f"weights of checksum {checksum(stored):08x}"
    return dataclasses.replace(student.task(loss, batches, identity), shown=("margin", "accuracy"))


def log_probabilities(model: LanguageModel, batch: PairBatch, remat: bool = False) -> jax.Array:
    """Returns the log-probability of each answer, as `[rows, 2, most pairs]`."""
    rows, _, context = batch.tokens.shape
    tokens, labels, segment_ids = (x.reshape(2 * rows, context) for x in batch[:3])
    losses = model.loss(tokens, labels, segment_ids=segment_ids, reduction="none", remat=remat)
    slots = jnp.arange(1, batch.pairs.shape[1] + 1, dtype=segment_ids.dtype)
    is_own = batch.segment_ids[:, :, None] == slots[None, None, :, None]
    return -jnp.where(is_own, losses.reshape(rows, 2, 1, context), 0).sum(axis=3)


def preference_loss(own: jax.Array, batch: PairBatch, beta: float) -> tuple[jax.Array, Notes]:
    """Returns the mean over the pairs. A margin is by how much the chosen answer's reward leads."""
    rewards = beta * (own - batch.reference)
    margins = rewards[:, 0] - rewards[:, 1]
    is_pair = batch.pairs >= 0
    count = is_pair.sum(dtype=jnp.float32)

    def mean(values: jax.Array) -> jax.Array:
        return jnp.where(is_pair, values.astype(jnp.float32), 0).sum() / jnp.maximum(count, 1)

    # A tie counts half, so a model that equals its reference does as well as chance.
    metrics = {"margin": mean(margins), "accuracy": mean((jnp.sign(margins) + 1) / 2)}
    return mean(-jax.nn.log_sigmoid(margins)), Notes(metrics, count / is_pair.size)


def _log_probabilities_of_pairs(
    run: Run, student: Student, batches: Iterable[PairBatch], pairs: int
) -> np.ndarray:
    """Returns `[pairs + 1, 2]` under the first weights. The last row is for empty places."""
    placement = devices.Placement(run)
    dtype = resolve_dtype(run.dtype)

    @jax.jit
    def score(weights: Weights, frozen: Weights, slices: PairBatch) -> jax.Array:
        model = student.model(for_computing(weights, dtype) | frozen)
        return jax.lax.map(lambda each: log_probabilities(model, each), slices)

    weights = jax.tree.map(placement.weight, (student.first, student.frozen))
    results = np.zeros((pairs + 1, 2), np.float32)
    for batch in batches:
        with jax.set_mesh(placement.mesh):
            scores = score(*weights, placement.batch(batch))
        results[batch.pairs] = np.concatenate(devices.gather(scores)).swapaxes(1, 2)
    return results
