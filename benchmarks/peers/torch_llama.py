"""Llama in PyTorch: the peer for training and, in the manner of gpt-fast, for decoding.

Every layer runs the same compiled program, which takes seconds to build and not minutes.
"""

import time

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.random_llama import ROPE_THETA
from pallas_kernels.presets import Sizes

_EPS = 1e-6

type _Cache = tuple[Tensor, Tensor, Tensor]  # Keys, values, and the position to write.


class _Int4(nn.Module):
    """Random weights for tinygemm, in groups of 128."""

    def __init__(self, inputs: int, outputs: int, bias: bool) -> None:
        super().__init__()
        codes = torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8)
        self.words = nn.Buffer(torch._convert_weight_to_int4pack(codes, 8))
        self.tables = nn.Buffer(0.003 * torch.randn(inputs // 128, outputs, 2))

    def forward(self, x: Tensor) -> Tensor:
        y = torch._weight_int4pack_mm(x.flatten(0, 1), self.words, 128, self.tables)
        return y.unflatten(0, x.shape[:2])


class _Layer(nn.Module):
    def __init__(self, sizes: Sizes, linear: type[nn.Module]) -> None:
        super().__init__()
        width = sizes.width
        self.heads = [sizes.heads, sizes.kv_heads, sizes.kv_heads]
        self.first_norm, self.second_norm = (nn.RMSNorm(width, _EPS) for _ in range(2))
        self.qkv = linear(width, sum(self.heads) * sizes.head_dim, bias=False)
        self.mix = linear(sizes.heads * sizes.head_dim, width, bias=False)
        self.gate, self.up = (linear(width, sizes.mlp_width, bias=False) for _ in range(2))
        self.down = linear(sizes.mlp_width, width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, cache: _Cache | None = None) -> Tensor:
        def rotated(heads: Tensor) -> Tensor:
            a, b = heads.chunk(2, -1)
            return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(heads.dtype)

        heads = self.qkv(self.first_norm(x)).unflatten(2, (sum(self.heads), -1))
        q, k, v = heads.split(self.heads, 2)
        q, k, v = (each.transpose(1, 2) for each in (rotated(q), rotated(k), v))
        if cache is None:
            out = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        else:
            keys, values, position = cache
            keys[:, :, position] = k
            values[:, :, position] = v
            visible = torch.arange(keys.shape[2], device=x.device) <= position
            rows = q.reshape(*k.shape[:2], -1, k.shape[3])  # A group's heads share one read.
            mask = visible.expand(rows.shape[2], -1)
            out = functional.scaled_dot_product_attention(rows, keys, values, mask).reshape(q.shape)
        x = x + self.mix(out.transpose(1, 2).flatten(2))
        y = self.second_norm(x)
        return x + self.down(functional.silu(self.gate(y)) * self.up(y))


class Llama(nn.Module):
    def __init__(self, sizes: Sizes, context: int, int4: bool = False) -> None:
        super().__init__()
        shape = sizes.vocabulary, sizes.width
        self.tokens = nn.Parameter(0.02 * torch.randn(shape))
        self.head = self.tokens if sizes.tied else nn.Parameter(0.02 * torch.randn(shape))
        self.layers = nn.ModuleList(
            _Layer(sizes, _Int4 if int4 else nn.Linear) for _ in range(sizes.layers)
        )
        self.norm = nn.RMSNorm(sizes.width, _EPS)
        pairs = torch.arange(0, sizes.head_dim, 2).float() / sizes.head_dim
        angles = torch.arange(context)[:, None, None] * ROPE_THETA**-pairs
        self.cos = angles.cos()
        self.sin = angles.sin()
        for layer in self.layers:
            layer.compile(fullgraph=True, dynamic=False)

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        x = functional.embedding(tokens, self.tokens)
        for layer in self.layers:
            x = layer(x, self.cos, self.sin)
        return self._loss(x, labels)

    def advance(self, tokens: Tensor, position: Tensor, caches: list[list[Tensor]]) -> None:
        """Takes one greedy step, in place."""
        x = functional.embedding(tokens, self.tokens)
        rope = self.cos[position], self.sin[position]
        for layer, cache in zip(self.layers, caches, strict=True):
            x = layer(x, *rope, (*cache, position))
        tokens.copy_(self._likeliest(x))
        position += 1

    @torch.compile
    def _loss(self, x: Tensor, labels: Tensor) -> Tensor:
        logits = functional.linear(self.norm(x), self.head)
        return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())

    @torch.compile
    def _likeliest(self, x: Tensor) -> Tensor:
        return functional.linear(self.norm(x), self.head).argmax(-1)


@torch.no_grad()
def decoding_seconds(
    sizes: Sizes, batch: int, prompt: int, capacity: int, int4: bool, runs: int
) -> list[float]:
    """Times runs that each fill a static cache by replaying one CUDA graph, reading no token."""
    # Inductor then writes its own kernels for a lone row.
    torch._inductor.config.coordinate_descent_tuning = True
    torch.set_default_device("cuda")
    torch.set_default_dtype(torch.bfloat16)
    model = Llama(sizes, capacity, int4)
    shape = batch, sizes.kv_heads, capacity, sizes.head_dim
    caches = [[torch.randn(shape), torch.randn(shape)] for _ in range(sizes.layers)]
    tokens = torch.randint(sizes.vocabulary, (batch, 1))
    position = torch.tensor([prompt])
    torch.set_default_device(None)

    graph = torch.cuda.CUDAGraph()
    with sdpa_kernel(SDPBackend.MATH if batch == 1 else SDPBackend.CUDNN_ATTENTION):
        for _ in range(2):
            model.advance(tokens, position, caches)
        with torch.cuda.graph(graph):
            model.advance(tokens, position, caches)

    def seconds() -> float:
        position.fill_(prompt)
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(capacity - prompt):
            graph.replay()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    return [seconds() for _ in range(runs)]
