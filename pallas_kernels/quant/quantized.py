"""A quantized array, and how its codes are packed in memory."""

import dataclasses
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.promotion import standard_promotion
from pallas_kernels.shapes import cdiv, check_shape, pad_to_multiple

Bits = Literal[4, 8, "fp8", "fp4"]

GROUP_SIZES = (32, 64, 128, None)
PLANE = 8  # See `pack`.
MANTISSA_BITS = {"fp8": 3, "fp4": 1}  # Of the codes that are floats.
_FP4_SIZES = 0, 0.5, 1, 1.5, 2, 3, 4, 6  # By a code's low three bits. The fourth is its sign.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quantized:
    """A pytree that stands for `(codes - zero_points) * scales`.

    Make one with `quantize` or `Quantized.from_codes`. Along `axis`, which is a matmul's K,
    each `group_size` values share a scale, and the last group may be short. The packing of the
    codes may change between releases: store `codes`, `scales` and `zero_points`, not the leaves.
    """

    _words: Any  # K is last.
    scales: Any  # The array's shape with one entry for each group, in the dtype it stands for.
    zero_points: Any  # Like `scales`, or None.
    bits: Bits = jax.tree.static()
    group_size: int | None = jax.tree.static()  # None: all of K.
    axis: int = jax.tree.static()  # -2 for weights [K, N], -1 for activations [..., K].
    _k: int = jax.tree.static()

    @classmethod
    @standard_promotion()
    def from_codes(
        cls,
        codes: jax.Array,
        scales: jax.Array,
        zero_points: jax.Array | None = None,
        *,
        bits: Bits,
        group_size: int | None,
        axis: int = -2,
    ) -> "Quantized":
        """Packs codes that were chosen elsewhere: int8 within `bits` bits, or small floats.

        "fp8" takes float8_e4m3fn, and "fp4" float4_e2m1fn. Zero points are
        whole numbers in the range of the codes.
        """
        op = "Quantized.from_codes"
        axis = checked_scheme(op, bits, group_size, axis, codes.ndim, zero_points is None)
        if codes.dtype != (expected := code_dtype(bits)):
            raise TypeError(f"{op}: codes must be {expected}, not {codes.dtype}")
        if not jnp.issubdtype(scales.dtype, jnp.floating):
            raise TypeError(f"{op}: scales must be floating-point, not {scales.dtype}")
        k = codes.shape[axis]
        groups = list(codes.shape)
        groups[axis] = cdiv(k, group_size) if group_size else 1
        check_shape(op, "scales", scales, tuple(groups))
        check_shape(op, "zero_points", zero_points, tuple(groups))
        scales = jnp.asarray(scales)
        zero_points = None if zero_points is None else jnp.asarray(zero_points, scales.dtype)
        words = pack(jnp.moveaxis(codes, axis, -1), bits)
        return cls(words, scales, zero_points, bits, group_size, axis, k)

    @property
    @standard_promotion()
    def codes(self) -> jax.Array:
        """The unpacked codes, as `from_codes` takes them."""
        return self._unpacked().astype(code_dtype(self.bits))

    def _unpacked(self) -> jax.Array:
        return jnp.moveaxis(unpack(self._words, self.bits)[..., : self._k], -1, self.axis)

    @property
    def shape(self) -> tuple[int, ...]:
        others = self._words.shape[:-1]
        return (*others, self._k) if self.axis == -1 else (*others[:-1], self._k, others[-1])

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> jnp.dtype:
        return self.scales.dtype

    @property
    def nbytes(self) -> int:
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(self))

    def with_part_of_k(self, parts: int) -> "Quantized":
        """Returns what these leaves stand for, if they are one of so many equal parts along K."""
        return dataclasses.replace(self, _k=self._k // parts)

    def astype(self, dtype: DTypeLike) -> "Quantized":
        """Returns the same codes for activations of another dtype, to which the scales round."""
        tables = jax.tree.map(lambda x: x.astype(dtype), (self.scales, self.zero_points))
        return dataclasses.replace(self, scales=tables[0], zero_points=tables[1])


def code_dtype(bits: Bits) -> jnp.dtype:
    return jnp.dtype({"fp8": jnp.float8_e4m3fn, "fp4": jnp.float4_e2m1fn}.get(str(bits), jnp.int8))


def checked_scheme(
    op: str, bits: Bits, group_size: int | None, axis: int, ndim: int, symmetric: bool
) -> int:
    """Checks a quantization scheme, and returns `axis` counted from the end."""
    if bits not in (4, 8, *MANTISSA_BITS):
        raise ValueError(f"{op}: bits must be 4, 8, 'fp8' or 'fp4', not {bits!r}")
    if group_size not in GROUP_SIZES:
        raise ValueError(f"{op}: group_size must be one of {GROUP_SIZES}, not {group_size!r}")
    if bits in MANTISSA_BITS and not symmetric:
        raise ValueError(f"{op}: {bits} has no zero points")
    from_end = axis - ndim if axis >= 0 else axis
    if from_end not in (-1, -2) or ndim < -from_end:
        raise ValueError(
            f"{op}: K must be one of the last two axes, as in [K, N] with axis=-2 or [..., K] "
            f"with axis=-1, not axis {axis} of {ndim}"
        )
    return from_end


def pack(codes: jax.Array, bits: Bits) -> jax.Array:
    """Orders each row so that what a thread loads is what wgmma wants from that thread.

    wgmma gives a thread the same two of every 8 columns. Of every 32 4-bit codes (integers plus 8),
    the 16-bit word `j` holds those at `j`, `8 + j`, `16 + j` and `24 + j`, from its low bits up. Of
    every 16 8-bit codes, those at `j` and `8 + j` are neighbours, which changes no dot product of
    two packed rows. Either way rows are padded to the 16 bytes that TMA needs.

    Weights are stored row by row. Contiguous tiles are about 3% faster for few rows, but would need
    K padded to 256.
    """
    codes = codes.astype(jnp.float32) if bits == "fp4" else codes
    planes = _split_last(pad_to_multiple(codes, PLANE * planes_of(bits)), planes_of(bits), PLANE)
    if width_of(bits) == 8:
        return _join_last(planes.mT, 3)
    if bits == "fp4":
        sizes = sum((jnp.abs(planes) > each).astype(jnp.uint16) for each in _FP4_SIZES)
        nibbles = jnp.signbit(planes).astype(jnp.uint16) << 3 | sizes
    else:
        nibbles = (planes + 8).astype(jnp.uint16) & 15
    return _join_last((nibbles << _shifts(planes.ndim)).sum(-2, jnp.uint16), 2)


def unpack(words: jax.Array, bits: Bits) -> jax.Array:
    """Returns the codes that `pack` was given. Those of fp4 come as float32."""
    if width_of(bits) == 8:
        return _join_last(_split_last(words, PLANE, 2).mT, 3)
    planes = _split_last(words, 1, PLANE)
    nibbles = _join_last(planes >> _shifts(planes.ndim) & 15, 3)
    if bits == 4:
        return nibbles.astype(jnp.int8) - 8
    index = (nibbles & 7).astype(jnp.float32)
    sizes = jnp.maximum(jnp.maximum(index / 2, index - 2), 2 * index - 8)  # As in `_FP4_SIZES`.
    return jnp.where(nibbles > 7, -sizes, sizes)


def width_of(bits: Bits) -> int:
    return 4 if bits in (4, "fp4") else 8


def planes_of(bits: Bits) -> int:
    """Returns how many codes share 16 bits."""
    return 16 // width_of(bits)


def _split_last(x: jax.Array, *sizes: int) -> jax.Array:
    return x.reshape(*x.shape[:-1], x.shape[-1] // math.prod(sizes), *sizes)


def _join_last(x: jax.Array, count: int) -> jax.Array:
    return x.reshape(*x.shape[:-count], math.prod(x.shape[-count:]))


def _shifts(ndim: int) -> jax.Array:
    return 4 * jax.lax.broadcasted_iota(jnp.uint16, (*[1] * (ndim - 2), 4, 1), ndim - 2)
