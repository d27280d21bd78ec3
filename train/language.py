"""Next-token prediction as a `Task`."""

import functools
from collections.abc import Mapping
from pathlib import Path

import jax
import numpy as np

from models.checkpoint import named_parameters
from models.dropout import NO_DROPOUT, Dropout
from models.save import save
from train.architecture import Model
from train.corpus import Corpus
from train.settings import Run
from train.task import Task, Weights


def next_token_task(run: Run, settings: Model, corpus: Corpus) -> Task:
    context = settings.context
    corpus.check(context)
    model, config = settings.build(corpus.tokenizer, run.seed)
    first = {name: np.asarray(weight[...]) for name, weight in named_parameters(model).items()}
    outline = jax.tree.map(lambda weight: jax.ShapeDtypeStruct(weight.shape, weight.dtype), model)

    def loss(weights: Weights, windows: jax.Array, key: jax.Array | None) -> jax.Array:
        model = jax.tree.map(lambda leaf: leaf, outline)
        for name, parameter in named_parameters(model).items():
            parameter.set_value(weights[name])
        dropout = NO_DROPOUT if key is None else Dropout(settings.dropout, key)
        return model._loss(windows[:, :-1], windows[:, 1:], dropout, run.remat)

    def export(weights: Mapping[str, np.ndarray], folder: Path) -> None:
        save(config, weights, folder)
        corpus.tokenizer.write(folder)

    shape = {key: value for key, value in config.items() if not key.endswith("_pdrop")}
    tokens = run.batch_size * context
    return Task(
        first,
        loss,
        functools.partial(corpus.training_batch, run.batch_size, context, run.seed),
        functools.partial(corpus.validation_batch, run.batch_size, context, run.validation_batches),
        export,
        {"data": corpus.fingerprint(), "model.context": context, **shape},
        tokens,
        tokens * _flops_per_token(first, context),
    )


def _flops_per_token(weights: Weights, context: int) -> int:
    """The usual count for MFU: six for each multiplied weight, and attention without its mask."""
    tables = ["wpe.weight"]
    if "lm_head.weight" in weights:
        tables += ["wte.weight", "embed_tokens.weight"]
    multiplied = sum(w.size for name, w in weights.items() if w.ndim > 1 and name not in tables)
    ends = "attn.c_proj.weight", "o_proj.weight"
    return 6 * multiplied + 12 * context * sum(
        w.shape[1] for name, w in weights.items() if name.endswith(ends)
    )
