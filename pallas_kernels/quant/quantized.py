"""A quantized array, and how its codes are packed in memory."""

import dataclasses
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp

from pallas_kernels.shapes import cdiv, check_shape, pad_to_multiple

Bits = Literal[4, 8, "fp8"]

GROUP_SIZES = (32, 64, 128, None)
NIBBLES, PLANE = 4, 8  # See `pack`.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quantized:
    """A pytree that stands for `(codes - zero_points) * scales`.

    Make one with `quantize` or `Quantized.from_codes`. Along `axis`, which is a product's K,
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
        """Packs codes that were chosen elsewhere: float8_e4m3fn, or int8 within `bits` bits.

        Zero points are whole numbers in the range of the codes.
        """
        op = "Quantized.from_codes"
        axis = checked_scheme(op, bits, group_size, axis, codes.ndim, zero_points is None)
        if codes.dtype != (expected := code_dtype(bits)):
            raise TypeError(f"{op}: codes must be {expected}, not {codes.dtype}")
        if not jnp.issubdtype(scales.dtype, jnp.floating):
            raise TypeError(f"{op}: scales must be floating-point, not {scales.dtype}")
        k, groups = codes.shape[axis], list(codes.shape)
        groups[axis] = cdiv(k, group_size) if group_size else 1
        check_shape(op, "scales", scales, tuple(groups))
        check_shape(op, "zero_points", zero_points, tuple(groups))
        scales = jnp.asarray(scales)
        zero_points = None if zero_points is None else jnp.asarray(zero_points, scales.dtype)
        words = pack(jnp.moveaxis(codes, axis, -1), bits)
        return cls(words, scales, zero_points, bits, group_size, axis, k)

    @property
    def codes(self) -> jax.Array:
        """Unpacked, as `from_codes` takes them."""
        codes = unpack_nibbles(self._words).astype(jnp.int8) - 8 if self.bits == 4 else self._words
        return jnp.moveaxis(codes[..., : self._k], -1, self.axis)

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


def code_dtype(bits: Bits) -> jnp.dtype:
    return jnp.dtype(jnp.float8_e4m3fn if bits == "fp8" else jnp.int8)


def checked_scheme(
    op: str, bits: Bits, group_size: int | None, axis: int, ndim: int, symmetric: bool
) -> int:
    """Returns `axis`, counted from the end."""
    if bits not in (4, 8, "fp8"):
        raise ValueError(f"{op}: bits must be 4, 8 or 'fp8', not {bits!r}")
    if group_size not in GROUP_SIZES:
        raise ValueError(f"{op}: group_size must be one of {GROUP_SIZES}, not {group_size!r}")
    if bits == "fp8" and not symmetric:
        raise ValueError(f"{op}: fp8 has no zero points")
    from_end = axis - ndim if axis >= 0 else axis
    if from_end not in (-1, -2) or ndim < -from_end:
        raise ValueError(
            f"{op}: K must be one of the last two axes, as in [K, N] with axis=-2 or [..., K] "
            f"with axis=-1, not axis {axis} of {ndim}"
        )
    return from_end


def pack(codes: jax.Array, bits: Bits) -> jax.Array:
    """Pads rows to the 16 bytes that TMA needs, and puts 4-bit codes into 16-bit words.

    Of every 32 codes, plus 8, word `j` holds those at `j`, `8 + j`, `16 + j` and `24 + j`, from
    its low bits up. wgmma gives each thread the same two of every 8 columns, so a thread that
    loads two words finds eight of its own operands in them, paired as it needs them.
    """
    if bits != 4:
        return pad_to_multiple(codes, 16)
    nibbles = (pad_to_multiple(codes, NIBBLES * PLANE) + 8).astype(jnp.uint16) & 15
    *rows, k = nibbles.shape
    planes = nibbles.reshape(*rows, k // (NIBBLES * PLANE), NIBBLES, PLANE)
    return (planes << _shifts(planes.ndim)).sum(-2, jnp.uint16).reshape(*rows, k // NIBBLES)


def unpack_nibbles(words: jax.Array) -> jax.Array:
    *rows, count = words.shape
    planes = words.reshape(*rows, count // PLANE, 1, PLANE)
    return (planes >> _shifts(planes.ndim) & 15).reshape(*rows, count * NIBBLES)


def _shifts(ndim: int) -> jax.Array:
    return 4 * jax.lax.broadcasted_iota(jnp.uint16, (*[1] * (ndim - 2), NIBBLES, 1), ndim - 2)
