"""The thin layer between our kernels and Mosaic GPU.

Whatever must differ between a real GPU and the simulator is here, so that a kernel has one
source for both.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels import lowering_cache
from pallas_kernels.gpu import ptx
from pallas_kernels.sharding import varying_like, vmappable_over_devices
from pallas_kernels.target import Target

type Ref = Any  # Pallas has no public type that covers refs and their views.
type Index = int | jax.Array

WGMMA = plgpu.Layout.WGMMA
PER_ROW = WGMMA.reduce(1)
PER_COLUMN = WGMMA.reduce(0)
THREADS = 128  # Threads in a warpgroup.
MMA_ROWS = 64  # One wgmma instruction always computes this many rows.
FOLDED = 8  # Every thread of a row holds two of each 8 columns.
PANEL = 64  # 16-bit values in one 128-byte swizzled row.
TMA_ALIGNMENT = 8  # TMA needs rows of 16-bit values to start every 16 bytes.
# How inline code takes the `mma` view of a 16-bit `Tile`.
SWIZZLED = plgpu.RefType((plgpu.TilingTransform((8, PANEL)), plgpu.SwizzleTransform(128)))


@dataclasses.dataclass(frozen=True)
class Tile:
    """Swizzled shared memory, as TMA sees it and as wgmma and registers see it.

    wgmma needs the tile described as blocks of 8 rows by 128 bytes, and a copy into such a
    view needs the global array to be whole blocks too. A *panel*, a tile that is exactly
    128 bytes wide, holds the same bytes with or without blocks. So TMA gets a view without
    them, and can then clip or zero-fill at any edge of the global array.
    """

    tma: Ref
    mma: Ref

    def __getitem__(self, index: Any) -> "Tile":
        return Tile(self.tma.at[index], self.mma.at[index])


@dataclasses.dataclass(frozen=True)
class TileType:
    """Asks `launch` for a `Tile`, or for a stack of them if there are leading axes."""

    shape: tuple[int, ...]
    dtype: DTypeLike


def launch(
    body: Callable[..., None],
    target: Target,
    *,
    name: str,
    out_type: Any,
    grid: Mapping[str, int],
    scratch: Mapping[str, Any] | None = None,
    cluster: int = 1,
    warpgroups: int = 1,
    reduction_bytes: int = 512,
    detect_races: bool = True,
    in_place: int = 0,
) -> Callable[..., Any]:
    """Makes a kernel of `body(*inputs, *outputs, **scratch)`.

    The last grid axis varies fastest. A thread block's place in its cluster is the axis "cluster",
    and a warpgroup's place in its thread block is the axis "warpgroup". Sums across warps go
    through `reduction_bytes` of shared memory. The body may write its first `in_place` inputs, and
    the kernel then returns them after its outputs; `vmap` launches such a kernel in a loop.

    There is no programmatic dependent launch, which gains nothing inside XLA's CUDA graphs.
    Prefetching the next kernel's weights into L2 made decoding up to 4% slower on an H200.
    """
    scratch = scratch or {}
    tiles = {key: each for key, each in scratch.items() if isinstance(each, TileType)}

    def body_with_tiles(*refs: Ref, **buffers: Ref) -> None:
        for key in tiles:
            views = buffers[key]
            mma, tma = views if _has_two_views(tiles[key], target) else (views, views)
            buffers[key] = Tile(tma, mma)
        body(*refs, **buffers)

    # A simulated store of `Registers` or `GlobalMatrix` rewrites its whole array, and so races.
    checked = detect_races and bool(scratch) and not target.portable
    kernel = plgpu.kernel(
        body_with_tiles,
        out_type=out_type,
        scratch_types={**scratch, **{key: _allocate(each, target) for key, each in tiles.items()}},
        grid=tuple(grid.values()),
        grid_names=tuple(f"grid {name}" for name in grid),
        cluster=(cluster,) if cluster > 1 else (),
        cluster_names=("cluster",) if cluster > 1 else (),
        num_threads=warpgroups if warpgroups > 1 else None,
        thread_name="warpgroup" if warpgroups > 1 else None,
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(
            approx_math=True, reduction_scratch_bytes=reduction_bytes
        ),
        interpret=plgpu.InterpretGPUParams(detect_races=checked) if target.interpret else None,
    )

    def call(*inputs: Any) -> Any:
        return varying_like(kernel(*jax.tree.map(_aligned, inputs)), inputs)

    @jax.custom_batching.sequential_vmap
    def call_in_place(*inputs: Any) -> Any:
        # Given the chance, XLA would merge slices of a loop's arrays into the call, and then
        # forget that these inputs are its outputs. Each array has a barrier of its own, since
        # XLA logs a warning for a call whose results go into one barrier together.
        inputs = jax.tree.map(lax.optimization_barrier, inputs)
        refs = [jax.new_ref(x) for x in inputs[:in_place]]
        results = *kernel(*refs, *inputs[in_place:]), *map(jax.freeze, refs)
        return varying_like(jax.tree.map(lax.optimization_barrier, results), inputs)

    function = call_in_place if in_place else call  # The simulator calls Python, so it is not kept.
    return vmappable_over_devices(function if target.interpret else lowering_cache.kept(function))


def _aligned(x: jax.Array) -> jax.Array:
    """Makes XLA copy a slice that may not start at a multiple of 256 bytes, as a kernel needs.

    XLA would pass a slice such as `tokens[1:]` in place. The barrier costs nothing otherwise.
    """
    leading = next((size for size in x.shape if size > 1), 1)
    stride = x.size // leading * x.dtype.itemsize
    return lax.optimization_barrier(x) if stride % 256 else x


def grid_index(axis: str) -> jax.Array:
    """Returns this thread block's place in the grid. The prefix avoids a mesh's axis names."""
    return lax.axis_index(f"grid {axis}")


def panel_width(dtype: DTypeLike) -> int:
    return 128 // jnp.dtype(dtype).itemsize


def _has_two_views(tile: TileType, target: Target) -> bool:
    # The simulator would keep two views apart, but copies ragged edges through either.
    return tile.shape[-1] <= panel_width(tile.dtype) and not target.interpret


def _allocate(tile: TileType, target: Target) -> Any:
    width = min(tile.shape[-1], panel_width(tile.dtype))  # A narrow panel is 32 or 64 bytes.
    swizzle = plgpu.SwizzleTransform(width * jnp.dtype(tile.dtype).itemsize)
    blocks = plgpu.TilingTransform((8, width))
    blocked = plgpu.SMEM(tile.shape, tile.dtype, transforms=(blocks, swizzle))
    if not _has_two_views(tile, target):
        return blocked
    return plgpu.RefUnion(blocked, plgpu.SMEM(tile.shape, tile.dtype, transforms=(swizzle,)))


def div(a: Index, b: Index) -> jax.Array:
    """Returns `a // b` for non-negative indices, without the instructions for Python's rounding."""
    return lax.div(jnp.int32(a), jnp.int32(b))


def mod(a: Index, b: Index) -> jax.Array:
    return lax.rem(jnp.int32(a), jnp.int32(b))


def unravel(index: jax.Array, sizes: tuple[int, ...]) -> list[jax.Array]:
    """Returns the place of a flat index among axes of these sizes. The last varies fastest."""
    return [mod(div(index, math.prod(sizes[i + 1 :])), size) for i, size in enumerate(sizes)]


def span(start: Index, size: int) -> Any:
    """Returns a slice for TMA, which may pass the array's end.

    Pallas refuses a static such slice.
    """
    return pl.ds(lax.add(start, 0), size)


def spread(vector: jax.Array, shape: tuple[int, ...], axis: int, layout: Any = WGMMA) -> jax.Array:
    """Broadcasts `vector`, which runs along `axis`, over a tile held in registers."""
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, (axis,)), layout)


def filled(shape: tuple[int, ...], value: Any, layout: Any, dtype: Any = jnp.float32) -> jax.Array:
    return plgpu.layout_cast(jnp.full(shape, value, dtype), layout)


def indices(shape: tuple[int, ...], axis: int) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=WGMMA)


def fold(combine: Callable[[jax.Array, jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """Reduces rows as far as a thread can alone, in chains that hide each other's latency."""
    return functools.reduce(combine, (x[:, i : i + FOLDED] for i in range(0, x.shape[1], FOLDED)))


def load_global(ref: Ref, layout: Any) -> jax.Array:
    """Reads global memory straight into registers. It must be in bounds."""
    return plgpu.load(ref, layout=layout, optimized=False)


def store_global(ref: Ref, value: jax.Array) -> None:
    """Writes registers straight to global memory, even in vectors of more than 16 bytes."""
    if store := getattr(plgpu, "store", None):  # New in JAX 0.12, which refuses the plain form.
        store(ref, value, optimized=False)
    else:
        ref[...] = value


def take(array: jax.Array, indices: tuple[jax.Array, ...], fill: float = 0) -> jax.Array:
    """Returns `array[indices]` in the simulator, with `fill` before the start or past the end."""
    return array.at[indices].get(mode="fill", fill_value=fill, wrap_negative_indices=False)


def finish_reading(target: Target) -> None:
    """Lets TMA refill what registers were loaded from.

    On a GPU the slot's barrier is enough, but only once the values have been used: until then
    the loads may still be under way.
    """
    if target.interpret:
        plgpu.commit_smem()


def keep_order(target: Target) -> None:
    """Stops the compiler from moving instructions past this point. See `ptx.keep_order`."""
    if not target.interpret:
        plgpu.inline_mgpu()(lambda _: ptx.keep_order())()


def block_barrier() -> None:
    """Waits for every thread of the thread block. The simulator has no such barrier."""
    plgpu.inline_mgpu()(lambda _: ptx.block_barrier())()


def warpgroup_barrier(target: Target) -> None:
    if not target.interpret:
        plgpu.inline_mgpu()(lambda _: ptx.warpgroup_barrier())()


def commit_global(target: Target) -> None:
    """Lets this warpgroup's copies read what its threads have stored in global memory."""

    @plgpu.inline_mgpu()
    def fence(_: Any) -> None:
        if not target.portable:
            ptx.asm("fence.proxy.async.global;", has_side_effects=True)
        ptx.warpgroup_barrier()

    if not target.interpret:
        fence()


def store_panel(value: jax.Array, staging: Tile, destination: Ref) -> None:
    """Starts writing registers to global memory by TMA, which drops what is out of bounds."""
    staging.mma[...] = value.astype(destination.dtype)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(staging.tma, destination)


def add_to_global(panel: Tile, destination: Ref, target: Target) -> None:
    """Starts adding a committed panel to global memory, atomically. It must be in bounds."""
    if target.interpret:  # The simulator has no such copy, but runs one thread block at a time.
        destination[...] += panel.mma[...]
    else:
        plgpu.copy_smem_to_gmem(panel.tma, destination, reduction_op="add")


@dataclasses.dataclass(frozen=True)
class Mailbox:
    """Carries a float32 tile from each thread block of a cluster to the first one's shared memory.

    Each of a thread block's `writers` warpgroups brings its own rows of the tile. The simulator has
    no stores between thread blocks, so there the tiles go through a spare output.
    """

    shape: tuple[int, int]
    senders: int
    clusters: int
    target: Target
    writers: int = 1

    @property
    def spare_outputs(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        shape = (self.clusters, self.senders, *self.shape)
        return (jax.ShapeDtypeStruct(shape, jnp.float32),) if self.target.interpret else ()

    @property
    def scratch(self) -> tuple[Any, Any]:
        blocks = plgpu.TilingTransform((8, 8)), plgpu.SwizzleTransform(32)
        slots = plgpu.SMEM((self.senders, *self.shape), jnp.float32, transforms=blocks)
        if self.target.interpret and self.senders > 1:
            arrivals = self.writers  # From each thread block.
            return slots, plgpu.ClusterBarrier(collective_axes=("cluster",), num_arrivals=arrivals)
        return slots, plgpu.Barrier(num_arrivals=self.senders * self.writers)

    def deliver(
        self,
        tile: jax.Array,
        receive: Callable[[Ref], None],
        cluster: jax.Array,
        scratch: tuple[Ref, Ref],
        spare_outputs: tuple[Ref, ...],
        writer: Index = 0,
    ) -> None:
        """Sends `tile`. One warpgroup of the cluster calls `receive(ref[senders, *shape])`."""
        slots, delivered = scratch
        if self.senders * self.writers == 1:
            slots[0] = tile
            return receive(slots)
        sender = lax.axis_index("cluster") if self.senders > 1 else 0
        rows = pl.ds(writer * len(tile), len(tile))
        if self.target.interpret:
            slots = spare_outputs[0].at[cluster]
        if self.target.interpret or self.senders == 1:
            slots[sender, rows] = tile
            plgpu.barrier_arrive(delivered)
        else:
            first = jnp.int32(0)
            plgpu.async_store_smem(
                tile,
                slots.at[sender, rows],
                delivered,
                cluster_idx=first,
                cluster_dim="cluster",
                optimized=False,
            )

        @pl.when(sender + writer == 0)
        def _() -> None:
            plgpu.barrier_wait(delivered)
            receive(slots)
