"""Grouped matmuls and a layer of experts, beside `torch._grouped_mm` or a batched matmul."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import pallas_kernels as pk
from benchmarks.harness.isolation import in_fresh_process
from benchmarks.harness.result import Result
from benchmarks.ops.dense import timed, total_bytes
from pallas_kernels.testing import check_parity, with_gradients
from pallas_kernels.timing import kernel_microseconds

_PEER = "torch._grouped_mm"


def popularity(experts: int) -> np.ndarray:
    """Returns uneven shares, whose standard deviation is about 0.7 times their mean."""
    return np.random.default_rng(0).dirichlet([2] * experts)


def normals(*shapes: tuple[int, ...]) -> list[jax.Array]:
    keys = jax.random.split(jax.random.key(0, impl="rbg"), len(shapes))
    return [jax.random.normal(k, s, jnp.bfloat16) for k, s in zip(keys, shapes, strict=True)]


@dataclasses.dataclass(frozen=True)
class Matmul:
    m: int
    k: int
    n: int
    experts: int
    gradient: str = ""  # "x" or "w", to time that gradient.

    @property
    def name(self) -> str:
        which = f", gradient of {self.gradient}" if self.gradient else ""
        return f"grouped {self.m}×{self.k}×{self.n}, {self.experts} experts{which}"

    @property
    def sizes(self) -> np.ndarray:
        return np.random.default_rng(0).multinomial(self.m, popularity(self.experts))

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [(self.m, self.k), (self.experts, self.k, self.n), (self.m, self.n)]

    def operands(self) -> list[jax.Array]:
        return [*normals(*self.shapes), jnp.asarray(self.sizes, jnp.int32)]

    def ours(self, x: jax.Array, w: jax.Array, cotangent: jax.Array, sizes: jax.Array) -> Any:
        result, pull_back = jax.vjp(lambda x, w: pk.grouped_matmul(x, w, sizes), x, w)
        return pull_back(cotangent)["xw".index(self.gradient)] if self.gradient else result

    def peer(self) -> float:
        from benchmarks.peers import torch_experts  # It needs an extra.

        return torch_experts.matmul(self.shapes, self.sizes.tolist(), self.gradient)

    def run(self) -> Result:
        peer = in_fresh_process(self.peer)
        operands = self.operands()
        check_parity(self.ours, *operands)
        with pk.use_implementation("pallas"):
            [ours] = kernel_microseconds([self.ours], operands)
        flops = 2 * self.m * self.k * self.n
        return timed(self.name, ours, {_PEER: peer}, flops, total_bytes(operands), False)


@dataclasses.dataclass(frozen=True)
class Even:
    """Groups of one size, which XLA can multiply as a batch. Our kernel is not told so."""

    rows: int  # In each group.
    k: int
    n: int
    experts: int = 64

    @property
    def name(self) -> str:
        return f"grouped {self.experts} even groups of {self.rows}×{self.k}×{self.n}"

    def run(self) -> Result:
        x, w = normals((self.experts, self.rows, self.k), (self.experts, self.k, self.n))
        operands = x.reshape(-1, self.k), w, jnp.full(self.experts, self.rows, jnp.int32)
        check_parity(pk.grouped_matmul, *operands)
        with pk.use_implementation("pallas"):
            ours, xla = kernel_microseconds([pk.grouped_matmul, jnp.matmul], operands, (x, w))
        flops = 2 * x.size * self.n
        return timed(self.name, ours, {"XLA": xla}, flops, total_bytes(operands), False)


@dataclasses.dataclass(frozen=True)
class Layer:
    """The router, its choice and the experts, with all gradients. A bias makes the loads uneven."""

    tokens: int = 16_384
    width: int = 2048
    hidden: int = 768
    experts: int = 128
    chosen: int = 8

    @property
    def name(self) -> str:
        return f"grouped layer of Qwen3-30B-A3B, {self.tokens} tokens, with backward"

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """The shapes of the cotangent, x and the three weights."""
        tokens, width, hidden, experts, _ = dataclasses.astuple(self)
        weights = (experts, width), (experts, 2 * hidden, width), (experts, width, hidden)
        return [(tokens, width), (tokens, width), *weights]

    @property
    def bias(self) -> np.ndarray:
        return np.log(popularity(self.experts), dtype=np.float32) / 2

    def operands(self) -> list[jax.Array]:
        cotangent, x, *weights = normals(*self.shapes)
        return [cotangent, x, *(w * w.shape[-1] ** -0.5 for w in weights)]

    def choose(self, x: jax.Array, router: jax.Array) -> tuple[jax.Array, jax.Array]:
        logits = pk.matmul(
            x, router, jnp.asarray(self.bias), transpose_b=True, out_dtype=jnp.float32
        )
        return pk.choose_experts(logits, self.chosen)

    def ours(self, x: jax.Array, router: jax.Array, *weights: Any) -> jax.Array:
        return pk.expert_mlp(x, *self.choose(x, router), *weights)

    def check(self, cotangent: jax.Array, x: jax.Array, router: jax.Array, *weights: Any) -> None:
        """Checks the parity on one choice of experts, since rounding decides a near tie."""
        chosen, shares = self.choose(x, router)
        mix = with_gradients(lambda x, *others: pk.expert_mlp(x, chosen, *others))
        check_parity(mix, cotangent, x, shares, *weights)

    def peer(self) -> tuple[float, int]:
        from benchmarks.peers import torch_experts

        return torch_experts.layer(self.shapes, self.bias.tolist(), self.chosen)

    def run(self) -> Result:
        peer, peer_bytes = in_fresh_process(self.peer)
        operands = self.operands()
        self.check(*operands)
        with pk.use_implementation("pallas"):
            program = jax.jit(with_gradients(self.ours)).lower(*operands).compile()
        [ours] = kernel_microseconds([program], operands)
        memory = program.memory_analysis()
        assert memory
        own_bytes = memory.temp_size_in_bytes + memory.output_size_in_bytes
        flops = 18 * self.tokens * self.chosen * self.width * self.hidden
        result = timed(self.name, ours, {"compiled": peer}, flops, 2 * total_bytes(operands), False)
        sizes = f"{own_bytes / 2**30:.2f} GiB, against {peer_bytes / 2**30:.2f}"
        return dataclasses.replace(result, rate=f"{result.rate}; {sizes}")


CASES: tuple[Matmul | Even | Layer, ...] = (
    Matmul(8192, 4096, 14336, 8),
    *(Matmul(65536, 2048, 768, 128, gradient) for gradient in ("", "x", "w")),
    Even(192, 2048, 1536),
    Even(320, 2816, 1408),
    Even(512, 2048, 768),
    Even(1024, 2048, 1408),
    Layer(),
)


def cases() -> dict[str, Callable[[], Result]]:
    return {case.name: case.run for case in CASES}
