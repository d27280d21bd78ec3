"""Next-token prediction as a `Task`."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from models.checkpoint.lora import save_adapter
from models.checkpoint.read import named_parameters, resolve_dtype
from models.checkpoint.write import write
from models.files import hub
from models.files.tensors import checksum
from models.nn.dropout import NO_DROPOUT, Dropout
from models.nn.experts import Mixture, Routing, stacks
from models.nn.layers import named
from models.nn.linear import linears
from models.text.base import LanguageModel
from train.language.batch import Batch
from train.language.chats.dataset import Chats
from train.language.corpus import Corpus
from train.language.lora import Lora
from train.language.model import Model
from train.trainer.settings import Run
from train.trainer.task import IGNORED, Notes, Task, Weights, outline_of, with_weights

_ADAPTERS = 2**31 - 1  # The place of the adapters' dropout, which differs from every layer's.


def next_token_task(run: Run, settings: Model, corpus: Corpus | Chats, lora: Lora) -> Task:
    context = settings.context
    batches = corpus.batches(run, context)
    adapter = {f"lora.{key}": value for key, value in dataclasses.asdict(lora).items()}
    del adapter["lora.dropout"]
    adapter["model.quantize"] = settings.scheme and settings.scheme.name
    if lora.rank:
        base = settings.open(corpus.tokenizer, resolve_dtype(run.dtype))
        adapter["model.pretrained"] = f"weights of checksum {checksum(base.stored):08x}"
        lora.attach(base.model, run.seed)
        model = base.read(settings.scheme, only="(?!.*lora_)")
        config = base.settings.values
    else:
        model, config = settings.build(corpus.tokenizer, run.seed)
    if settings.fp8 and any(layer.is_quantized for layer in linears(model).values()):
        raise ValueError("model.fp8 needs weights that are not quantized")
    values = jax.device_get({name: p.get_value() for name, p in named_parameters(model).items()})
    frozen = {name: w for name, w in values.items() if lora.rank and ".lora_" not in name}
    first = {name: w for name, w in values.items() if name not in frozen}
    outline = outline_of(model)
    # The sampling defaults are those of the pretrained model, whichever tokenizer reads the data.
    folders = [hub.folder(settings.pretrained, weights=False)] if settings.pretrained else []
    tokenizer = dataclasses.replace(corpus.tokenizer, generation=hub.generation_config(folders))

    def loss(weights: Weights, batch: Batch, key: Any) -> tuple[jax.Array, Notes]:
        model = with_weights(outline, named_parameters, weights)
        dropout = NO_DROPOUT
        terms = {}
        if key is not None:
            dropout = Dropout(settings.dropout, key)
            terms = {"z_loss": settings.z_loss, "label_smoothing": settings.label_smoothing}
            lora.drop_inputs(model, jax.random.fold_in(key, _ADAPTERS))
            for layer in linears(model).values():
                layer.fp8 = settings.fp8
        entropy, routings = model.loss_and_routings(*batch, dropout, run.remat, **terms)
        notes = Notes()
        if batch.segment_ids is not None:
            notes = Notes(share=(batch.labels != IGNORED).mean(dtype=jnp.float32))
        if not routings:
            return entropy, notes
        metrics = {"loss": entropy, **_routing_metrics(routings)}
        balancing = settings.settled_balancing * metrics["balancing_loss"]
        return entropy + balancing, notes._replace(metrics=metrics)

    def export(weights: Mapping[str, np.ndarray], folder: Path) -> None:
        if lora.rank:
            path = Path(settings.pretrained).expanduser()
            source = str(path.absolute()) if path.is_dir() else settings.pretrained
            recipe = settings.scheme, lora.settled_alpha, lora.dropout
            save_adapter(base, source, *recipe, weights, folder)
        else:
            write(config, weights, folder)
        tokenizer.write(folder)

    shape = {key: value for key, value in config.items() if not key.endswith("_pdrop")}
    return Task(
        first,
        loss,
        batches.training,
        batches.validation,
        batches.validation_count,
        batches.steps_per_epoch,
        export,
        {"data": corpus.fingerprint(), "model.context": context, **adapter, **shape},
        "tokens",
        batches.tokens_per_step,
        batches.tokens_per_step * _flops_per_token(model, context, lora.rank > 0),
        _hidden_matrices(model).intersection(first),
        frozen,
    )


def _hidden_matrices(model: LanguageModel) -> frozenset[str]:
    """Returns the names that the matrices of linear layers, adapters and experts can have."""
    layers = linears(model) | stacks(model)
    return frozenset(f"{name}.{each}" for name in layers for each in ("weight", "lora_A", "lora_B"))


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


def _flops_per_token(model: LanguageModel, context: int, adapts: bool) -> int:
    """Returns the usual count for MFU: six for each multiplied weight, and unmasked attention.

    A frozen weight counts four, since it has no gradient.
    """
    layers = linears(model)
    parameters = named_parameters(model)
    own = model.head()[1].matrix.size + sum(y.inputs * y.outputs for y in layers.values())
    for each in named(model, Mixture).values():
        own += each.router.weight.size + each.spec.chosen * 3 * each.down.inputs * each.down.outputs
    factors = sum(p.size for name, p in parameters.items() if ".lora_" in name)
    mixing = sum(layer.mixer.flops_per_token(context) for layer in model.config.layers)
    return (4 if adapts else 6) * own + 6 * factors + 3 * mixing
