"""The peer for training: GPT-2 or Llama in PyTorch, with every setting that makes it faster."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.peers.torch_llama import Llama
from benchmarks.random_llama import LLAMA_1B
from pallas_kernels.shapes import round_up
from train.language.model import Model
from train.nanogpt import Command


class _Layer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU("tanh"),
            nn.Linear(4 * width, width),
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (
            part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in self.qkv(x).chunk(3, 2)
        )
        heads = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(heads.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class _GPT(nn.Module):
    def __init__(self, size: Model, vocabulary: int) -> None:
        super().__init__()
        self.tokens = nn.Parameter(0.02 * torch.randn(vocabulary, size.width))
        self.positions = nn.Parameter(0.02 * torch.randn(size.context, size.width))
        layers = (_Layer(size.width, size.heads) for _ in range(size.layers))
        self.layers = nn.Sequential(*layers, nn.LayerNorm(size.width))

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        hidden = self.layers(functional.embedding(tokens, self.tokens) + self.positions)
        logits = functional.linear(hidden, self.tokens)
        return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def step(command: Command, vocabulary: int) -> Callable[[int], Tensor]:
    """Returns a step with autocast, cuDNN attention, a padded vocabulary, clipping, fused AdamW."""
    model: nn.Module
    with torch.device("cuda"):
        if command.model.family == "llama":
            model = Llama(LLAMA_1B, command.model.context)
        else:
            model = _GPT(command.model, round_up(vocabulary, 128))
            model.compile()
    optimizer = torch.optim.AdamW(model.parameters(), command.optimizer.learning_rate, fused=True)
    shape = command.batch_size, command.model.context

    def update(_: int) -> Tensor:
        tokens, labels = (torch.randint(vocabulary, shape, device="cuda") for _ in range(2))
        with torch.autocast("cuda", torch.bfloat16), sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            loss = model(tokens, labels)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), command.optimizer.clip)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return update


def peak_bytes() -> int:
    return torch.cuda.max_memory_allocated()
