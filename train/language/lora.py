"""Low-rank adaptation: the pretrained weights stay as they are, and small factors are trained."""

import dataclasses
import math

import jax
import numpy as np

from models.checkpoint.lora import Adapter
from models.nn.dropout import ProductDropout
from models.nn.linear import linears
from models.text.base import LanguageModel
from train.language.model import Model
from train.trainer.settings import check_range


@dataclasses.dataclass(frozen=True)
class Lora:
    """The adapter.

    Args:
      rank: Above 0, train an adapter of this rank for model.pretrained, instead of its weights.
      alpha: The adapter is scaled by alpha / rank. By default twice the rank.
      targets: Names of linear layers with commas between, as in q_proj,v_proj. By default all.
      dropout: On the input of each adapter, and not of the layer beside it.
    """

    rank: int = 0
    alpha: float | None = None
    targets: str = ""
    dropout: float = 0.0

    @classmethod
    def for_reading(cls, model: Model) -> "Lora":
        """Returns settings under which a model is frozen, and computes as it was stored."""
        return cls.of(model.adapter) if model.adapter else cls(rank=1)

    @classmethod
    def of(cls, adapter: Adapter) -> "Lora":
        return cls(adapter.rank, adapter.scale * adapter.rank)

    def check(self) -> None:
        check_range(self, "lora.", 0, 4097, "rank")
        if self.alpha is not None and not 0 < self.alpha < math.inf:
            raise ValueError(f"lora.alpha must be positive, not {self.alpha}")
        check_range(self, "lora.", 0, 1, "dropout")
        if not self.rank and (self.alpha or self.targets or self.dropout):
            raise ValueError("lora.alpha, lora.targets and lora.dropout need lora.rank")

    @property
    def settled_alpha(self) -> float:
        return self.alpha or 2 * self.rank

    def attach(self, model: LanguageModel, seed: int) -> None:
        """Gives the targets float32 factors whose product starts at zero."""
        layers = [(name.rpartition(".")[2], layer) for name, layer in linears(model).items()]
        known = {kind for kind, _ in layers}
        targets = set(self.targets.lower().replace(",", " ").split()) or known
        if unknown := targets - known:
            raise ValueError(
                f"lora.targets: the model has no {min(unknown)}, only {', '.join(sorted(known))}"
            )
        random = np.random.default_rng(seed)
        for kind, layer in layers:
            if kind in targets:
                a = random.uniform(-1, 1, (self.rank, layer.inputs)) / math.sqrt(layer.inputs)
                b = np.zeros((layer.outputs, self.rank), np.float32)
                layer.adapt(a.astype(np.float32), b, self.settled_alpha / self.rank)

    def attach_stored(self, model: LanguageModel, adapter: Adapter) -> None:
        """Gives the layers that a stored adapter has its factors, in float32."""
        adapter.check(model)
        for name, layer in linears(model).items():
            if f"{name}.lora_A.weight" in adapter.stored:
                a, b = (adapter.stored[f"{name}.lora_{part}.weight"].read() for part in "AB")
                layer.adapt(a.astype(np.float32), b.astype(np.float32), adapter.scale)

    def drop_inputs(self, model: LanguageModel, key: jax.Array) -> None:
        if not self.dropout:
            return
        layers = linears(model).values()
        row_key, column_key = jax.random.split(key)
        shape = len(layers), max(layer.inputs for layer in layers)
        odd = jax.random.bits(column_key, shape, "uint32") | 1
        for layer, words in zip(layers, odd, strict=True):
            layer.lora_dropout = ProductDropout(self.dropout, row_key, words)
