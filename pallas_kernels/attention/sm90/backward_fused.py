"""Flash attention's backward pass on Hopper in one launch, with five matmuls instead of seven.

It is the launch for dK and dV, with a fourth warpgroup. The consumers leave the scores' cotangents
in shared memory. That warpgroup multiplies them by the held keys, and has TMA add the result to a
float32 dQ in global memory. Thread blocks add in any order, so dQ's last bits vary from run to run.
"""

import dataclasses
import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention.common.block_mask import Place
from pallas_kernels.attention.sm90 import backward
from pallas_kernels.attention.sm90.backward import CONSUMERS, Work
from pallas_kernels.attention.tiles import BLOCK_Q, BackwardTiles
from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.mosaic import MMA_ROWS, PANEL, Ref, Tile, TileType, indices, mod
from pallas_kernels.gpu.ring import Ring
from pallas_kernels.shapes import round_up
from pallas_kernels.target import Target

# The fewest keys that a query must see. With fewer, clearing and rounding dQ cost too much.
_FEWEST_KEYS = 4096
_TILES = BackwardTiles(MMA_ROWS, stages=4, held_stages=2)
_SLOTS = 3
_HALF = PANEL // 2


def suits(k: jax.Array, v: jax.Array, window: int | None) -> bool:
    """Says whether one launch is the faster.

    On an H100, 1024 keys are 4% slower this way. Heads of 128 leave too few registers for a fourth
    warpgroup, and are 9% slower. With the consumers computing dQ instead, they are 13% slower at
    4096 keys and 1% at 32,768, on an H200.
    """
    keys = min(k.shape[1], window or k.shape[1])
    return max(k.shape[3], v.shape[3]) <= PANEL and keys >= _FEWEST_KEYS


@functools.partial(jax.jit, static_argnames="target")
def gradients(q: jax.Array, *others: Any, target: Target) -> list[jax.Array]:
    """Takes the operands of Hopper's `backward.gradients`, and returns `[d_q, d_k, d_v]`."""
    batch, q_len, heads, head_dim = q.shape
    scale = others[-1].scale
    # XLA would otherwise clear one array for all of a model's layers, and copy it for each.
    zero, others = lax.optimization_barrier((jnp.float32(0), others))
    d_k, d_v, sums = backward.launch(
        _Block,
        "flash_attention_backward",
        (q, *others),
        "kv",
        target,
        _TILES,
        helpers=1,
        in_place=(jnp.full((batch, round_up(q_len, MMA_ROWS), heads, PANEL), zero),),
        passed=TileType((_SLOTS, CONSUMERS, MMA_ROWS, MMA_ROWS), q.dtype),
        passed_ring=Ring.barriers(_SLOTS, CONSUMERS, 1),
        halves=TileType((2, 2, MMA_ROWS, _HALF), jnp.float32),
        ping_pong=plgpu.Barrier(num_barriers=CONSUMERS),
    )
    return [(sums[:, :q_len, :, :head_dim] * scale).astype(q.dtype), d_k, d_v]


@dataclasses.dataclass(frozen=True)
class _Block(backward.Block):
    CONSUMER_REGISTERS: ClassVar[int] = 208

    d_q: Ref
    _: dataclasses.KW_ONLY
    passed: Tile  # The scores' cotangents, of each consumer's keys by the streamed queries.
    passed_ring: Ring
    halves: Tile  # Stages a share of dQ on its way out.
    ping_pong: Ref  # As in the forward pass, the consumers alternate in computing the softmax.

    def run(self) -> None:
        warpgroup = lax.axis_index("warpgroup")
        pl.when(warpgroup == 1)(lambda: plgpu.barrier_arrive(self.ping_pong.at[0]))
        super().run()
        pl.when(warpgroup == CONSUMERS + 1)(self.sum_queries)

    def consume(self, consumer: jax.Array) -> None:
        super().consume(consumer)
        pl.when(consumer == 0)(lambda: plgpu.barrier_wait(self.ping_pong.at[0]))

    def masked(self, scores: jax.Array, consumer: jax.Array, place: Place) -> jax.Array:
        plgpu.barrier_wait(self.ping_pong.at[consumer])
        scores = super().masked(scores, consumer, place)

        # Keys that are padding reach dQ. They are zeros, but their weights could overflow.
        valid = self.mask.q_len - place.row
        if (unpadded := self.mask.valid_rows(place.batch, place.row)) is not None:
            valid = jnp.minimum(valid, unpadded)
        elif self.mask.q_len % BLOCK_Q == 0:
            return scores
        return lax.cond(
            valid < MMA_ROWS,
            lambda: jnp.where(indices(scores.shape, 0) < valid, scores, -jnp.inf),
            lambda: scores,
        )

    def pass_on(self, d_scores: jax.Array, consumer: jax.Array, step: jax.Array) -> None:
        plgpu.barrier_arrive(self.ping_pong.at[1 - consumer])
        slot = self.passed_ring.claim(step)
        self.passed[slot, consumer].mma[...] = d_scores
        plgpu.commit_smem()
        plgpu.barrier_arrive(self.passed_ring.full.at[slot])

    def sum_queries(self) -> None:
        plgpu.set_max_registers(72, action="decrease")

        def sum_turn(turn: jax.Array, step: jax.Array) -> jax.Array:
            work = self.locate(turn)
            held = self.held_smem[self.held_ring.wait(turn)]
            visits = work.visits.total * self.streamed_heads
            pl.loop(0, visits)(lambda i: self.add_share(work, held, i, step + i))
            self.held_ring.release(turn)
            return step + visits

        lax.fori_loop(0, self.schedule.turns(), sum_turn, jnp.int32(0))
        plgpu.wait_smem_to_gmem(0)

    def add_share(self, work: Work, held: Tile, i: jax.Array, step: jax.Array) -> None:
        """Adds what the held keys give to one streamed block's dQ."""
        passed = self.passed[self.passed_ring.wait(step)]

        def multiply(accumulator: Ref) -> jax.Array:
            for consumer in range(CONSUMERS):
                plgpu.wgmma(accumulator, passed[consumer].mma.T, held[consumer, 0].mma)
            return accumulator[...]

        share = pl.run_scoped(multiply, plgpu.ACC((MMA_ROWS, PANEL), jnp.float32))
        self.passed_ring.release(step)

        halves = self.halves[mod(step, 2)]
        # Wait for the copies that last used these panels.
        plgpu.wait_smem_to_gmem(2, wait_read_only=True)
        for j in range(2):
            halves[j].mma[...] = share[:, j * _HALF : (j + 1) * _HALF]
        plgpu.commit_smem()
        batch, head, _, query, *_ = self.place(work, i)
        for j in range(2):
            where = batch, pl.ds(query, MMA_ROWS), head, pl.ds(j * _HALF, _HALF)
            mosaic.add_to_global(halves[j], self.d_q.at[where], self.target)
