"""Next-token prediction as a `Task`."""

from typing import Any

import jax
import jax.numpy as jnp

from models.nn.dropout import NO_DROPOUT, Dropout
from models.nn.experts import Routing
from models.nn.linear import linears
from train.language.batch import Batch
from train.language.chats.dataset import Chats
from train.language.corpus import Corpus
from train.language.lora import Lora
from train.language.model import Model
from train.language.student import Student
from train.trainer.settings import Run
from train.trainer.task import IGNORED, Notes, Task, Weights

_ADAPTERS = 2**31 - 1  # The place of the adapters' dropout, which differs from every layer's.


def next_token_task(run: Run, settings: Model, corpus: Corpus | Chats, lora: Lora) -> Task:
    batches = corpus.batches(run, settings.context)
    design = corpus.design if isinstance(corpus, Chats) else None
    student = Student.open(run, settings, lora, corpus.tokenizer, design)

    def loss(weights: Weights, batch: Batch, key: Any) -> tuple[jax.Array, Notes]:
        model = student.model(weights)
        dropout = NO_DROPOUT
        terms = {}
        if key is not None:
            dropout = Dropout(settings.dropout, key)
            terms = {"z_loss": settings.z_loss, "label_smoothing": settings.label_smoothing}
            lora.drop_inputs(model, jax.random.fold_in(key, _ADAPTERS))
            for layer in linears(model).values():
                layer.fp8 = settings.fp8 and not layer.stays_dense
        pictures = None
        if student.tower and batch.pictures:
            pictures = student.tower.tokens(weights, batch.pictures)
        entropy, routings = model.loss_and_routings(
            batch.tokens, batch.labels, batch.segment_ids, dropout, run.remat, pictures, **terms
        )
        notes = Notes()
        if batch.segment_ids is not None:
            notes = Notes(share=(batch.labels != IGNORED).mean(dtype=jnp.float32))
        if not routings:
            return entropy, notes
        metrics = {"loss": entropy, **_routing_metrics(routings)}
        balancing = settings.settled_balancing * metrics["balancing_loss"]
        return entropy + balancing, notes._replace(metrics=metrics)

    return student.task(loss, batches, {"method": "sft", "data": corpus.fingerprint()})


def _routing_metrics(routings: list[Routing]) -> dict[str, jax.Array]:
    """Returns the balancing loss, and the loads of the busiest and idlest expert of any layer.

    Even loads would be 1.
    """
    loads = jnp.stack([each.load * len(each.load) for each in routings])
    return {
        "balancing_loss": jnp.stack([each.imbalance for each in routings]).mean(),
        "expert_load_max": loads.max(),
        "expert_load_min": loads.min(),
    }
