"""The language model under training, whatever the loss: its weights, and how they are saved."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from infer.text.tokenizer import Tokenizer
from models.checkpoint.lora import save_adapter
from models.checkpoint.read import Checkpoint, named_parameters, resolve_dtype
from models.checkpoint.write import write
from models.files import hub
from models.files.other_parts import OtherParts
from models.files.tensors import checksum
from models.nn.experts import stacks
from models.nn.linear import linears
from models.text.base import LanguageModel
from models.towers.design import Design
from train.language.batch import Batches
from train.language.lora import Lora
from train.language.model import Model
from train.language.tower import Tower, apart
from train.trainer.settings import Run
from train.trainer.task import Loss, Task, Weights, outline_of, with_weights


@dataclasses.dataclass(frozen=True)
class Student:
    settings: Model
    lora: Lora
    outline: LanguageModel  # The model, with shapes in place of its weights.
    first: Weights  # The trained weights before the first step, on the host.
    frozen: Weights
    config: Mapping[str, Any]  # config.json
    base: Checkpoint | None  # The checkpoint under an adapter.
    tokenizer: Tokenizer
    tower: Tower | None
    # They are read before training, since a run may replace the model that it started from.
    other_parts: OtherParts | None

    @classmethod
    def open(
        cls,
        run: Run,
        settings: Model,
        lora: Lora,
        tokenizer: Tokenizer,
        design: Design | None = None,
    ) -> "Student":
        """`design` is that of the model's tower, if the data has pictures."""
        if settings.tune_tower and not design:
            raise ValueError("model.tune_tower needs chats with pictures")
        dtype = resolve_dtype(run.dtype)
        base = tower = other_parts = None
        if lora.rank:
            base = settings.open(tokenizer, dtype)
            if settings.adapter:
                lora.attach_stored(base.model, settings.adapter.named_for(base.family))
            else:
                lora.attach(base.model, run.seed)
            model = base.read(settings.scheme, only="(?!.*lora_)")
            config = base.settings.values
        else:
            model, config, other_parts = settings.build(tokenizer, run.seed)
        if settings.fp8 and any(layer.is_quantized for layer in linears(model).values()):
            raise ValueError("model.fp8 needs weights that are not quantized")
        values = {name: p.get_value() for name, p in named_parameters(model).items()}
        frozen = {name: w for name, w in values.items() if lora.rank and ".lora_" not in name}
        first = jax.device_get({name: w for name, w in values.items() if name not in frozen})
        if jax.device_count() > 1:  # Or the first device would keep a whole copy beside its share.
            frozen = jax.device_get(frozen)
        if design:
            tower = Tower.open(settings.base, design, dtype, settings.tune_tower)
            first |= tower.first
            frozen |= tower.frozen
        # The sampling defaults are the pretrained model's, whichever tokenizer reads the data.
        generation = hub.generation_config(settings.folders())
        tokenizer = dataclasses.replace(tokenizer, generation=generation)
        outline = outline_of(model)
        outline.jits_layers = True
        return cls(
            settings, lora, outline, first, frozen, config, base, tokenizer, tower, other_parts
        )

    def model(self, weights: Weights) -> LanguageModel:
        return with_weights(self.outline, named_parameters, weights)

    def task(self, loss: Loss, batches: Batches, identity: Mapping[str, Any]) -> Task:
        """Returns its task. `identity` is what a resumed run must share, besides the model."""
        flops = _flops_per_token(self.outline, self.settings.context, self.lora.rank > 0)
        return Task(
            self.first,
            loss,
            batches.training,
            batches.validation,
            batches.validation_count,
            batches.steps_per_epoch,
            self.export,
            {**identity, **self._identity()},
            "tokens",
            batches.tokens_per_step,
            batches.tokens_per_step * flops,
            _hidden_matrices(self.outline).intersection(self.first),
            self.frozen,
        )

    def _identity(self) -> dict[str, Any]:
        settings = self.settings
        facts = {f"lora.{key}": value for key, value in dataclasses.asdict(self.lora).items()}
        del facts["lora.dropout"]
        facts["model.context"] = settings.context
        facts["model.tune_tower"] = settings.tune_tower
        facts["model.quantize"] = settings.scheme and settings.scheme.name
        if self.base:
            facts["model.pretrained"] = f"weights of checksum {checksum(self.base.stored):08x}"
        return facts | {k: v for k, v in self.config.items() if not k.endswith("_pdrop")}

    def export(self, weights: Mapping[str, np.ndarray], folder: Path) -> None:
        if self.base:
            path = Path(self.settings.base).expanduser()
            source = str(path.absolute()) if path.is_dir() else os.fspath(self.settings.base)
            recipe = self.settings.scheme, self.lora.settled_alpha, self.lora.dropout
            save_adapter(self.base, source, *recipe, weights, folder)
        else:
            text, tuned = apart(weights)
            parts = self.other_parts
            write(
                self.config,
                text,
                folder,
                parts and parts._replace(tensors={**parts.tensors, **tuned}),
            )
        self.tokenizer.write(folder)


def _hidden_matrices(model: LanguageModel) -> frozenset[str]:
    """Returns the names that the matrices of linear layers, adapters and experts can have."""
    layers = linears(model) | stacks(model)
    return frozenset(f"{name}.{each}" for name in layers for each in ("weight", "lora_A", "lora_B"))


def _flops_per_token(model: LanguageModel, context: int, adapts: bool) -> int:
    """Returns the usual count for MFU: six for each multiplied weight, and unmasked attention.

    A frozen weight counts four, since it has no gradient.
    """
    parameters = named_parameters(model)
    own = model.head()[1].matrix.size + model.multiplied_weights()
    factors = sum(p.size for name, p in parameters.items() if ".lora_" in name)
    mixing = sum(layer.mixer.flops_per_token(context) for layer in model.config.layers)
    return (4 if adapts else 6) * own + 6 * factors + 3 * mixing
