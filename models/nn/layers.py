"""Layers whose parameters have the names and layouts of Hugging Face checkpoints."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

import pallas_kernels as pk
from models.nn.split import AxisRun, TensorSplit

MAX_LAYERS = 1024
_FEW_ROWS = 64
TENSOR_AXIS = "tensor"  # The axis of the mesh over which `models.parallel` splits a model.

# The keys are the names that config.json uses.
ACTIVATIONS: dict[str, pk.Activation] = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu_exact",
    "gelu_new": "gelu",
    "gelu_fast": "gelu",
    "gelu_pytorch_tanh": "gelu",
}


def named[T](module: nnx.Module, kind: type[T]) -> dict[str, T]:
    """Returns the module's parts of one kind, by their dotted paths."""
    nodes = nnx.iter_graph(module)
    return {".".join(map(str, path)): node for path, node in nodes if isinstance(node, kind)}


def summed_over_devices(partial: jax.Array, residual: jax.Array | None) -> jax.Array:
    total = jax.lax.psum(partial, TENSOR_AXIS)
    return total if residual is None else total + residual


@dataclasses.dataclass(frozen=True)
class Init:
    """Makes fresh parameters."""

    dtype: DTypeLike
    rngs: nnx.Rngs

    def normal(self, *shape: int) -> nnx.Param:
        return nnx.Param(0.02 * self.rngs.normal(shape, self.dtype))

    def full(self, size: int, value: float) -> nnx.Param:
        return nnx.Param(jnp.full(size, value, self.dtype))

    def vector(self, run: AxisRun, value: float) -> nnx.Param:
        """Returns a parameter that devices share out, such as one with a value for each head."""
        return nnx.Param(jnp.full(run.size, value, self.dtype), runs=(run,))


class Matrix(nnx.Module):
    """A layer whose weight may be quantized. It is then `[inputs, outputs]`."""

    weight: nnx.Param
    inputs: int
    outputs: int
    transposed = True  # Whether a dense weight is `[outputs, inputs]`.
    quantizes_inputs = False
    stays_dense = False  # Whether quantizing leaves it out, as it does small gates.
    split: TensorSplit | None = None  # How devices may share it. With None, each has all of it.
    is_partial = False  # Whether other devices have the rest of its inputs.

    @property
    def ends_a_branch(self) -> bool:
        return self.split is not None and self.split.axis == "inputs"

    @property
    def matrix(self) -> Any:
        return self.weight.get_value()

    @property
    def is_quantized(self) -> bool:
        return isinstance(self.matrix, pk.Quantized)

    @property
    def has_8_bit_codes(self) -> bool:
        w = self.matrix
        return self.is_quantized and w.bits in (8, "fp8") and w.zero_points is None

    def quantizes(self, x: jax.Array) -> bool:
        """Returns whether `x` is rounded. Few rows are not: reading the weights bounds them."""
        return self.quantizes_inputs and x.size > _FEW_ROWS * x.shape[-1]


class Embedding(Matrix):
    """A table that embeds ids or gives logits. It may be quantized if it only gives logits."""

    def __init__(self, count: int, width: int, init: Init, splits: bool = True) -> None:
        self.weight = init.normal(count, width)
        self.inputs = width
        self.outputs = count
        self.splits = splits  # Whether devices share out its rows.
        self.shared_rows = 0  # The rows of the whole table, if this is one device's share of it.

    def __call__(self, ids: jax.Array) -> jax.Array:
        table = self.weight[...]
        if not self.shared_rows:
            return pk.embedding(table, ids)
        own = ids - jax.lax.axis_index(TENSOR_AXIS) * len(table)
        is_here = ((own >= 0) & (own < len(table)))[..., None]
        return jax.lax.psum(jnp.where(is_here, pk.embedding(table, own), 0), TENSOR_AXIS)

    def logits(self, x: jax.Array, norm: "Norm") -> jax.Array:
        options: dict[str, Any] = {"out_dtype": jnp.float32, "norm": norm.fused}
        if self.is_quantized:
            logits = pk.quant_matmul(x, self.matrix, quantize_x=self.quantizes(x), **options)
        else:
            logits = pk.matmul(x, self.matrix, transpose_b=True, **options)
        if not self.shared_rows:
            return logits
        whole = jax.lax.all_gather(logits, TENSOR_AXIS, axis=logits.ndim - 1, tiled=True)
        return whole[..., : self.shared_rows]

    def loss(self, x: jax.Array, labels: jax.Array, **options: Any) -> jax.Array:
        return pk.linear_cross_entropy(x, self.table, labels, transpose_w=True, **options)

    @property
    def table(self) -> jax.Array:
        return pk.dequantize(self.matrix).T if self.is_quantized else self.matrix

    def make_dense(self) -> None:
        self.weight.set_value(self.table)


class RMSNorm(nnx.Module):
    def __init__(self, width: int, eps: float, init: Init) -> None:
        self.weight = init.full(width, 1)
        self.eps = eps

    def __call__(self, x: jax.Array, residual: jax.Array | None = None) -> jax.Array:
        """Returns the normalised `x`, plus any `residual`."""
        return pk.rms_norm(x, *self.fused, skip=residual)

    def keeping(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the normalised `x`, and `x` for a skip connection.

        The norm's backward kernel then adds the skip connection's gradient.
        """
        return pk.rms_norm(x, *self.fused, keep=True)

    @property
    def fused(self) -> tuple[jax.Array, float]:
        """The `norm=` argument of the matmul that follows."""
        return self.weight[...], self.eps


class LayerNorm(nnx.Module):
    def __init__(self, width: int, eps: float, init: Init) -> None:
        self.weight = init.full(width, 1)
        self.bias = init.full(width, 0)
        self.eps = eps

    def __call__(self, x: jax.Array) -> jax.Array:
        return pk.layer_norm(x, *self.fused)

    @property
    def fused(self) -> tuple[jax.Array, jax.Array, float]:
        return self.weight[...], self.bias[...], self.eps


type Norm = RMSNorm | LayerNorm
