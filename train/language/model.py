"""The language model to train: a new one of a given family and size, or a pretrained one."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from infer.text.tokenizer import Tokenizer
from models.checkpoint import read as checkpoint
from models.checkpoint.lora import Adapter, has_adapter
from models.files import hub
from models.files.json_config import Settings
from models.files.other_parts import OtherParts
from models.nn.layers import MAX_LAYERS, Init, Matrix, named
from models.quantization.scheme import Scheme
from models.text.base import LanguageModel
from models.text.families import family_of
from models.towers.design import Design
from models.towers.read import read_design
from train.trainer.settings import check_choice, check_range

_CHAT_CONTEXT = 1024
_PICTURE_CONTEXT = 2048  # One picture may take over 1,024 tokens.


@dataclasses.dataclass(frozen=True)
class Model:
    """The model.

    Args:
      pretrained: A hub id or folder to fine-tune, or a folder with an adapter to train further.
        Then the family and sizes do not apply.
      family: gpt2, llama, or qwen3_5, in which three layers of four are Gated DeltaNet.
      layers: How many layers.
      heads: Attention heads in each.
      kv_heads: Not for gpt2; by default as many as heads.
      width: Of the residual stream.
      mlp_width: By default 4 times the width for gpt2, and about 8/3 times for others.
      tied: With false, the head is trained apart from the embedding, in a pretrained model too.
      context: Tokens in each training sequence.
      dropout: On the embeddings, the attention weights and each residual branch.
      quantize: int8, int4 or fp8, to round the pretrained weights under a LoRA adapter.
      experts: For llama: above 0, each MLP is a mixture of this many, as in Mixtral.
      experts_per_token: How many of them each token goes to.
      balancing: The weight of the loss that evens out the experts' load. By default 0.01 for a new
        model, and 0 for a pretrained one.
      z_loss: The weight of the squared log-sum-exp of the logits in the training loss.
      label_smoothing: The share of each training target that is spread over all tokens.
      fp8: Train the linear layers with fp8 matmuls. The weights that are saved stay float32.
      tune_tower: Train the vision tower and its connector too, on chats with pictures.
    """

    pretrained: str = ""
    family: str = "gpt2"
    layers: int = 3
    heads: int = 4
    kv_heads: int | None = None
    width: int = 128
    mlp_width: int | None = None
    tied: bool = True
    context: int = 128
    dropout: float = 0.0
    quantize: str | None = None
    experts: int = 0
    experts_per_token: int = 2
    balancing: float | None = None
    z_loss: float = 0.0
    label_smoothing: float = 0.0
    fp8: bool = False
    tune_tower: bool = False

    @property
    def settled_balancing(self) -> float:
        return (0 if self.pretrained else 0.01) if self.balancing is None else self.balancing

    @property
    def scheme(self) -> Scheme | None:
        return Scheme.named(self.quantize)

    @functools.cached_property
    def adapter(self) -> Adapter | None:
        """The adapter that `pretrained` holds, if it holds one."""
        is_one = self.pretrained and has_adapter(self.pretrained)
        return Adapter.open(self.pretrained) if is_one else None

    @property
    def base(self) -> hub.Source:
        """The pretrained checkpoint, under any adapter."""
        return self.adapter.base if self.adapter else self.pretrained

    def folders(self) -> list[Path]:
        """Returns the folders of any adapter and of the base, which have no weights yet."""
        base = [hub.folder(self.base, weights=False)] if self.pretrained else []
        return [self.adapter.folder, *base] if self.adapter else base

    def with_its_adapters_scheme(self) -> "Model":
        """Returns settings that round the base as it was when its adapter was trained."""
        scheme = self.adapter and self.adapter.scheme
        return dataclasses.replace(self, quantize=scheme.name) if scheme else self

    def check(self) -> None:
        if isinstance(self.base, hub.Revision) and self.base.name:
            raise ValueError(f"{self.pretrained} needs one revision of its base: merge it first")
        check_choice("model.family", self.family, ("gpt2", "llama", "qwen3_5"))
        check_range(self, "model.", 1, MAX_LAYERS + 1, "layers")
        check_range(self, "model.", 1, 2**17, "heads", "kv_heads", "width", "mlp_width")
        check_range(self, "model.", 2, 2**24, "context")
        check_range(self, "model.", 0, 1, "dropout", "z_loss", "label_smoothing")
        check_range(self, "model.", 0, 1025, "experts")
        check_range(self, "model.", 0, 100, "balancing")
        if self.experts and not self.pretrained:
            check_range(self, "model.", 1, min(self.experts, 64) + 1, "experts_per_token")
            if self.family.lower() != "llama":
                raise ValueError("model.experts needs model.family llama")
        if self.width % self.heads:
            raise ValueError(f"model.width {self.width} is no multiple of model.heads {self.heads}")
        if self.family.lower() == "gpt2" and self.kv_heads not in (None, self.heads):
            raise ValueError("model.kv_heads needs model.family llama or qwen3_5")

    def design(self) -> Design | str:
        """Returns the design of the model's tower, or why it reads no pictures."""
        if not self.pretrained:
            return "only a pretrained model reads pictures"
        try:
            return read_design(self.base)
        except (OSError, ValueError) as error:  # Text does not depend on the tower.
            return f"this model reads no pictures: {error}"

    def usual_chat_context(self, has_pictures: bool) -> int:
        whole = Settings.read(hub.config_file(self.base))
        family = family_of(whole)
        usual = _PICTURE_CONTEXT if has_pictures else _CHAT_CONTEXT
        return min(family.config(family.text_part(whole)).context, usual)

    def build(
        self, tokenizer: Tokenizer, seed: int
    ) -> tuple[LanguageModel, Mapping[str, Any], OtherParts | None]:
        """Returns the model to train whole, in float32, its config, and what is saved beside it."""
        if self.pretrained:
            opened = self.open(tokenizer, jnp.float32)
            if opened.packing:
                raise ValueError(f"{self.pretrained} is quantized, so it needs lora.rank to train")
            pretrained: Any = opened.read()
            if pretrained.config.tied and not self.tied:
                pretrained.lm_head = nnx.data(nnx.clone(pretrained.head()[1]))
                pretrained.config = dataclasses.replace(pretrained.config, tied=False)
            parts = opened.other_parts
            return pretrained, opened.settings.values, parts.read() if parts else None

        families = {"gpt2": self._gpt2, "llama": self._llama, "qwen3_5": self._qwen3_5}
        config = families[self.family.lower()]()
        config |= {
            "vocab_size": tokenizer.size,
            "tie_word_embeddings": self.tied,
            **tokenizer.special_ids,
        }
        model = checkpoint.fresh(
            Settings(config, "model"), Init(jnp.float32, nnx.Rngs(jax.random.key(seed)))
        )
        for layer in named(model, Matrix).values():
            if layer.ends_a_branch:  # This makes the stream's variance the same at any depth.
                layer.weight[...] /= math.sqrt(2 * self.layers)
        return model, config, None

    def open(self, tokenizer: Tokenizer, dtype: DTypeLike) -> checkpoint.Checkpoint:
        """Returns the pretrained checkpoint, which is not yet read."""
        opened = checkpoint.Checkpoint.open(self.base, dtype, self.scheme is not None)
        context = opened.model.context
        vocabulary = opened.model.vocabulary
        if self.context > context:
            raise ValueError(f"model.context {self.context} exceeds the model's {context}")
        if tokenizer.size > vocabulary:
            raise ValueError(
                f"the tokenizer's {tokenizer.size} tokens exceed the model's {vocabulary}"
            )
        return opened

    def _gpt2(self) -> dict[str, Any]:
        return {
            "model_type": "gpt2",
            "architectures": ["GPT2LMHeadModel"],
            "n_layer": self.layers,
            "n_head": self.heads,
            "n_embd": self.width,
            "n_inner": self.mlp_width or 4 * self.width,
            "n_positions": self.context,
            **dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), self.dropout),
        }

    def _qwen3_5(self) -> dict[str, Any]:
        head_dim = self.width // self.heads
        return self._llama() | {
            "model_type": "qwen3_5_text",
            "architectures": ["Qwen3_5ForCausalLM"],
            "head_dim": head_dim,
            "linear_num_value_heads": self.heads,
            "linear_num_key_heads": self.kv_heads or self.heads,
            "linear_key_head_dim": head_dim,
            "linear_value_head_dim": head_dim,
        }

    def _llama(self) -> dict[str, Any]:
        plain = {
            "model_type": "llama",
            "architectures": ["LlamaForCausalLM"],
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads or self.heads,
            "hidden_size": self.width,
            "intermediate_size": self.mlp_width or 64 * math.ceil(self.width * 8 / 3 / 64),
            "max_position_embeddings": self.context,
        }
        if not self.experts:
            return plain
        return plain | {
            "model_type": "mixtral",
            "architectures": ["MixtralForCausalLM"],
            "num_local_experts": self.experts,
            "num_experts_per_tok": self.experts_per_token,
            "rope_theta": 10_000.0,
        }
