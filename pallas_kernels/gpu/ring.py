"""A ring of shared-memory slots that one warpgroup fills by TMA while others read."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu.mosaic import Index, Ref, mod


@dataclasses.dataclass(frozen=True)
class Ring:
    """The barriers of a ring of slots.

    Both sides count steps from 0 over the whole kernel. Step `s` uses slot `s % slots`.
    """

    full: Ref  # Completes when a slot's copies have landed.
    empty: Ref  # Completes when every reader has finished with a slot.

    @staticmethod
    def barriers(slots: int, copies: int, readers: int, cluster: int = 1) -> tuple[Ref, Ref]:
        """Returns the scratch for a ring with this many copies and readers for each slot.

        A multicast overwrites the slot in every thread block of a `cluster`, so it waits for all.
        """
        empty: Callable[..., Ref] = plgpu.Barrier
        if cluster > 1:
            empty = functools.partial(plgpu.ClusterBarrier, collective_axes=("cluster",))
        full = plgpu.Barrier(num_arrivals=copies, num_barriers=slots)
        return full, empty(num_arrivals=readers, num_barriers=slots)

    @property
    def slots(self) -> int:
        return self.full.shape[0]

    def claim(self, step: Index) -> jax.Array:
        """Waits, in the producer, until the step's slot may be overwritten, and returns it."""
        slot = mod(step, self.slots)
        pl.when(step >= self.slots)(lambda: plgpu.barrier_wait(self.empty.at[slot]))
        return slot

    def drain(self, steps: Index) -> None:
        """Keeps the producer until the last release, which may come from another thread block."""
        pl.loop(0, jnp.minimum(steps, self.slots))(
            lambda slot: plgpu.barrier_wait(self.empty.at[slot])
        )

    def wait(self, step: Index) -> jax.Array:
        """Waits, in a consumer, for the step's data, and returns its slot."""
        slot = mod(step, self.slots)
        plgpu.barrier_wait(self.full.at[slot])
        return slot

    def release(self, step: Index) -> None:
        """Gives the step's slot back to the producer."""
        plgpu.barrier_arrive(self.empty.at[mod(step, self.slots)])
