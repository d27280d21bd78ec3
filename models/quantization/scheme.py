"""How a model's linear layers, experts and head are quantized. Its other weights never are."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

import pallas_kernels as pk
from models.nn.layers import Matrix
from pallas_kernels.presets import SCHEMES

GROUP_SIZES = 128, 64, 32


@dataclasses.dataclass(frozen=True)
class Scheme:
    name: str
    group_size: int | None = None  # None leaves it to `settled`, and after that means all inputs.
    symmetric: bool = True

    def __post_init__(self) -> None:
        if self.name not in SCHEMES:
            raise ValueError(f"quantize must be one of {', '.join(SCHEMES)}, not {self.name!r}")
        if self.group_size not in (None, *GROUP_SIZES):
            raise ValueError(f"group_size must be 32, 64 or 128, not {self.group_size}")
        if self.name == "fp8" and not self.symmetric:
            raise ValueError("fp8 has no zero points")

    @classmethod
    def named(cls, name: str | None) -> "Scheme | None":
        name = str(name).lower()
        return None if name in ("", "none") else cls(name)

    @property
    def bits(self) -> Any:
        return SCHEMES[self.name].bits

    def settled(self, layers: Iterable[Matrix]) -> "Scheme":
        """Gives int4 the largest groups that divide every layer's inputs, as other tools need."""
        if self.group_size or not (largest := SCHEMES[self.name].group_size):
            return self
        widths = {layer.inputs for layer in layers}
        fitting = (n for n in GROUP_SIZES if n <= largest and all(w % n == 0 for w in widths))
        return dataclasses.replace(self, group_size=next(fitting, min(GROUP_SIZES)))

    def apply(
        self,
        name: str,
        layer: Matrix,
        w: Any,
        dtype: DTypeLike,
        moments: jax.Array | None = None,
    ) -> None:
        """Gives `layer` the quantized form of `w`, which is laid out as its dense weight."""
        layer.weight.set_value(self.quantized(name, layer, w, dtype, moments))

    def quantized(
        self, name: str, layer: Matrix, w: Any, dtype: DTypeLike, moments: jax.Array | None = None
    ) -> pk.Quantized:
        quantized = _quantize(w, moments, self, layer.transposed, jnp.dtype(dtype))
        if not jnp.isfinite(quantized.scales).all():
            raise ValueError(f"{name} cannot be quantized: it holds values that are not finite")
        return quantized


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _quantize(
    w: jax.Array, moments: jax.Array | None, scheme: Scheme, transposed: bool, dtype: jnp.dtype
) -> pk.Quantized:
    if w.ndim == 3:  # One expert at a time bounds the memory.
        return jax.lax.map(lambda each: _quantize(each, None, scheme, transposed, dtype), w)
    # The scales are bfloat16 numbers in any dtype, so that a CPU's model is a GPU's too.
    quantized = pk.quantize(
        w.T if transposed else w,
        scheme.bits,
        scheme.group_size,
        symmetric=scheme.symmetric,
        dtype=jnp.bfloat16,
        input_moments=moments,
    )
    return quantized.astype(dtype)
