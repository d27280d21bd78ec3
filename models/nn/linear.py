"""The linear layer: dense or quantized, with or without a low-rank adapter."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import pallas_kernels as pk
from models.nn.dropout import NO_DROPOUT
from models.nn.layers import Init, Matrix, Norm, named, summed_over_devices
from models.nn.split import TensorSplit

type Weight = jax.Array | pk.Quantized

ACTIVATE: dict[pk.Activation, Callable[[jax.Array], jax.Array]] = {
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "gelu": jax.nn.gelu,
    "gelu_exact": lambda x: jax.nn.gelu(x, approximate=False),
}


class Linear(Matrix):
    """A matmul with an optional bias.

    A dense weight is `[outputs, inputs]` if `transposed`, as in PyTorch, and as the kernel for one
    row needs. GPT-2's are stored the other way round.
    """

    is_fusable = True  # Whether it computes nothing but its matmul, bias and adapter.

    def __init__(
        self,
        inputs: int,
        outputs: int,
        init: Init,
        bias: bool = False,
        transposed: bool = True,
        split: TensorSplit | None = None,
        stays_dense: bool = False,
    ) -> None:
        self.stays_dense = stays_dense
        self.inputs = inputs
        self.outputs = outputs
        self.transposed = transposed
        self.split = split
        self.weight = init.normal(outputs, inputs) if transposed else init.normal(inputs, outputs)
        self.bias = init.full(outputs, 0) if bias else None
        self.order: Any = nnx.data(None)  # The input that each quantized row takes, if shuffled.
        self.lora_A: Any = nnx.data(None)  # [rank, inputs]
        self.lora_B: Any = nnx.data(None)  # [outputs, rank]
        self.lora_scale = 1.0
        # The trainer sets it in each step, for the adapter's input.
        self.lora_dropout = nnx.data(NO_DROPOUT)
        self.fp8 = False  # Whether it multiplies in fp8. The trainer sets this too.
        self.observer: Callable[[Any], None] | None = None  # It gets each (input, residual).

    @property
    def bias_or_none(self) -> jax.Array | None:
        return None if self.bias is None else self.bias[...]

    def reorder(self, order: jax.Array) -> None:
        self.order = nnx.Param(order)

    def transpose(self) -> None:
        """Changes between the two layouts of a dense weight."""
        self.transposed = not self.transposed
        if not self.is_quantized:
            self.weight.set_value(self.matrix.T)

    def fusion(self, x: jax.Array) -> dict[str, Any]:
        """Returns the options of an op that multiplies `x` by this `matrix` and others like it."""
        transposed = self.transposed and not self.is_quantized
        return {"transpose_w": transposed, "fp8": self.fp8, "quantize_x": self.quantizes(x)}

    def separates_cheaply(self, x: jax.Array) -> bool:
        """Returns whether a joined projection should cut up its weight, rather than its result.

        With many tokens, cutting up the result and joining its gradients takes 4% of GPT-2's
        training step.
        """
        return fusable(self) and not self.is_quantized and x.size > self.inputs**2

    @property
    def run_ends(self) -> list[int]:
        """The outputs at which a joined projection's parts meet."""
        assert self.split
        return list(itertools.accumulate(run.size for run in self.split.runs[:-1]))

    def separated(self) -> tuple[list[jax.Array], list[jax.Array | None]]:
        """Returns the weights and the biases of a joined projection's parts."""
        ends = self.run_ends
        biases = [None] * (len(ends) + 1) if self.bias is None else jnp.split(self.bias[...], ends)
        return jnp.split(self.matrix, ends, axis=int(not self.transposed)), list(biases)

    def adapt(self, a: Any, b: Any, scale: float) -> None:
        self.lora_A = nnx.Param(a)
        self.lora_B = nnx.Param(b)
        self.lora_scale = scale

    def merged_weight(self) -> jax.Array:
        """Returns a dense weight, with any adapter added to it."""
        if self.lora_A is None:
            return self.matrix
        factors = self.lora_A[...], self.lora_B[...]
        return with_adapter(self.matrix, *factors, self.lora_scale, self.transposed)

    def make_dense(self) -> None:
        """Turns a quantized weight, with any adapter beside it, into a plain one."""
        if not self.is_quantized:
            return
        dtype = self.matrix.dtype
        weight = pk.dequantize(self.matrix).T.astype(jnp.float32)
        if self.order is not None:
            weight = weight[:, jnp.argsort(self.order[...])]
        if self.lora_A is not None:
            weight = with_adapter(weight, self.lora_A[...], self.lora_B[...], self.lora_scale, True)
        self.weight.set_value((weight if self.transposed else weight.T).astype(dtype))
        self.order = self.lora_A = self.lora_B = None

    def __call__(
        self,
        x: jax.Array,
        activation: pk.Activation | None = None,
        residual: jax.Array | None = None,
        norm: Norm | None = None,
    ) -> jax.Array:
        """Returns `residual + activation(norm(x) @ weight + bias)`, from one kernel if it can."""
        if self.is_partial:
            return summed_over_devices(self._own(x, None, None, norm), residual)
        return self._own(x, activation, residual, norm)

    def gated(self, x: jax.Array, gate: jax.Array, residual: jax.Array) -> jax.Array:
        """Returns `residual + gate * self(x)`. The layer must have no adapter."""
        return self._base(x, None, residual, gate=gate)

    def _own(
        self, x: jax.Array, activation: pk.Activation | None, residual: Any, norm: Norm | None
    ) -> jax.Array:
        if norm and not fusable(self):
            x = norm(x)
            norm = None
        if self.observer:
            self.observer((x, residual))
        if self.lora_A is None:
            return self._base(x, activation, residual, norm=norm and norm.fused)
        low = pk.matmul(self.lora_dropout(x), self.lora_A[...], transpose_b=True) * self.lora_scale
        base = self._base(x, None, None if activation else residual)
        y = pk.matmul(low, self.lora_B[...], residual=base, transpose_b=True)
        return self.finished(y, activation, residual) if activation else y

    def _base(
        self,
        x: jax.Array,
        activation: pk.Activation | None,
        residual: jax.Array | None,
        **options: Any,
    ) -> jax.Array:
        operands = self.matrix, self.bias_or_none, activation, residual
        if not self.is_quantized:
            return pk.matmul(x, *operands, transpose_b=self.transposed, fp8=self.fp8, **options)
        x = x if self.order is None else x[..., self.order[...]]
        return pk.quant_matmul(x, *operands, quantize_x=self.quantizes(x), **options)

    @staticmethod
    def finished(y: jax.Array, activation: pk.Activation | None, residual: Any) -> jax.Array:
        y = ACTIVATE[activation](y) if activation else y
        return y if residual is None else y + residual


@functools.partial(jax.jit, static_argnums=4)
def with_adapter(w: jax.Array, a: Any, b: Any, scale: float, transposed: bool) -> jax.Array:
    change = scale * jnp.matmul(b, a, precision="highest", preferred_element_type=jnp.float32)
    return (w.astype(jnp.float32) + (change if transposed else change.T)).astype(w.dtype)


def linears(module: nnx.Module) -> dict[str, Linear]:
    return named(module, Linear)


def fusable(*layers: Linear) -> bool:
    """Returns whether one kernel can multiply an input by the `matrix` of each layer."""

    def scheme(w: Any) -> Any:
        return isinstance(w, pk.Quantized) and (w.bits, w.group_size, w.zero_points is None)

    extras = [extra for y in layers for extra in (y.order, y.lora_A, y.observer)]
    are_plain = all(y.is_fusable for y in layers) and all(extra is None for extra in extras)
    return are_plain and len({scheme(x.matrix) for x in layers}) == 1
