"""Lets ops run on each device's own share of a batch."""

from collections.abc import Callable, Sequence
from typing import Any

import jax


def over_batch[T](function: Callable[..., T], *operands: Any, batched: Sequence[bool]) -> T:
    """Calls `function(*operands)`, under an explicit mesh once on each device.

    The batch is split as the first operand's leading axis is. That axis leads every result,
    and every array of the operands marked in `batched`. Any other sharded axis is gathered.
    """
    types = [jax.typeof(x) for x in jax.tree.leaves(operands)]
    meshes = (jax.sharding.get_abstract_mesh(), *(each.sharding.mesh for each in types))
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return function(*operands)
    split = jax.P(types[0].sharding.spec[0]) if batched[0] else jax.P()
    specs = tuple(split if each else jax.P() for each in batched)

    axes = set(mesh.explicit_axes)
    mapped = jax.shard_map(
        function, in_specs=specs, out_specs=split, axis_names=axes, check_vma=False
    )
    with jax.sharding.use_abstract_mesh(mesh):  # Under jit, since only arrays know their devices.
        return jax.jit(lambda *operands: mapped(*jax.reshard(operands, specs)))(*operands)


def varying_like[T](values: T, operands: Any) -> T:
    """Inside a `shard_map`, marks `values` as differing between devices as any operand does."""

    def axes(x: jax.Array) -> frozenset[Any]:
        return jax.typeof(x).manual_axis_type.varying

    union = frozenset().union(*map(axes, jax.tree.leaves(operands)))

    def mark(x: jax.Array) -> jax.Array:
        missing = tuple(union - axes(x))
        return jax.lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(mark, values)
