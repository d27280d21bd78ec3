"""Lets ops run on each device's own share of a batch."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax


def over_batch[T](function: Callable[..., T], *operands: Any, batched: Sequence[bool]) -> T:
    """Calls `function(*operands)`, under an explicit mesh once on each device.

    The batch is the leading axis of every result, and of every array in the operands marked in
    `batched`. It is split as the first of those that is sharded. Other axes are gathered.
    """

    def shardings(tree: Any) -> list[jax.NamedSharding]:
        return [s for x in jax.tree.leaves(tree) if any((s := jax.typeof(x).sharding).spec)]

    if not (sharded := shardings(operands)):
        return function(*operands)
    mesh, leading = sharded[0].mesh, shardings(list(itertools.compress(operands, batched)))
    split = jax.P(next((each.spec[0] for each in leading if each.spec[0]), None))
    specs = tuple(split if each else jax.P() for each in batched)
    if split[0]:
        axes = set(jax.tree.leaves(split[0]))
        function = jax.shard_map(
            function, in_specs=specs, out_specs=split, axis_names=axes, check_vma=False
        )
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        # Under jit, since outside it only the arrays know their devices.
        return jax.jit(lambda *operands: function(*jax.reshard(operands, specs)))(*operands)


def vmappable_over_devices[T](kernel: Callable[..., T]) -> Callable[..., T]:
    """Lets `vmap` map a kernel over a sharded axis, which the op inside it cannot see."""
    function = jax.custom_batching.custom_vmap(kernel)

    @function.def_vmap
    def _(size: int, in_batched: list[Any], *inputs: Any) -> tuple[T, Any]:
        (arrays, tree), batched = jax.tree.flatten(inputs), jax.tree.leaves(in_batched)
        mapped = jax.vmap(
            lambda *arrays: kernel(*jax.tree.unflatten(tree, arrays)),
            [0 if each else None for each in batched],
        )
        results = over_batch(vmappable_over_devices(mapped), *arrays, batched=batched)
        return results, jax.tree.map(lambda _: True, results)

    return function


def varying_like[T](values: T, operands: Any) -> T:
    """Inside a `shard_map`, marks `values` as differing between devices as any operand does."""

    def axes(x: jax.Array) -> frozenset[Any]:
        return jax.typeof(x).manual_axis_type.varying

    union = frozenset().union(*map(axes, jax.tree.leaves(operands)))

    def mark(x: jax.Array) -> jax.Array:
        missing = tuple(union - axes(x))
        return jax.lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(mark, values)
