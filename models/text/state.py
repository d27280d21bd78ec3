"""What a layer keeps between the steps of generation."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

PAGE_SIZE = 64

# One layer's arrays. Where whole sequences run without a cache, a layer starts with none.
type State = tuple[jax.Array, ...]
# The layers' states are separate arrays, not one stack: XLA updates a donated pytree in place, but
# copies a stack that is scanned over.
type States = list[State]


@dataclasses.dataclass(frozen=True)
class Paged:
    """A state with an entry for each token, stored in pages of `PAGE_SIZE` tokens.

    Layers that declare equal states share one pool of pages, and one page table.
    """

    shapes: tuple[tuple[int, ...], ...]  # The shape of one token's entry in each array.
    window: int | None = None  # A token reads this many entries, its own and those before it.
    value_dim: int | None = None  # With latents, the one array has keys that start with the values.

    @property
    def takes_fp8(self) -> bool:
        """Whether the attention kernels can read such pages in fp8."""
        return self.value_dim is None and all(shape[-1] <= 256 for shape in self.shapes)

    def empty(self, pages: int, dtype: DTypeLike) -> State:
        """Returns zeros. The last axis is padded to the multiple that the kernels need."""
        multiple = max(16 // jnp.dtype(dtype).itemsize, 8)
        return tuple(
            jnp.zeros((pages, PAGE_SIZE, *outer, last + -last % multiple), dtype)
            for *outer, last in self.shapes
        )


@dataclasses.dataclass(frozen=True)
class PerSlot:
    """A state of one size for a whole sequence, as a recurrent layer has. It cannot be rewound.

    All layers that declare one keep a sequence's state in the same slot of their arrays.
    """

    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[str | None, ...]  # None is the dtype of the activations.

    def empty(self, slots: int, dtype: DTypeLike) -> State:
        pairs = zip(self.shapes, self.dtypes, strict=True)
        return tuple(jnp.zeros((slots, *shape), own or dtype) for shape, own in pairs)


@dataclasses.dataclass(frozen=True)
class SharedWith:
    """The layer stores nothing. It reads an earlier layer's state, as that has just left it."""

    layer: int  # It counts from 0.


type StateSpec = Paged | PerSlot | SharedWith


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)
