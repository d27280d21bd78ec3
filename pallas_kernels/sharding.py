"""Lets ops run on each device's own share of a batch, or of attention's heads."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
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
    mesh = sharded[0].mesh
    leading = shardings(list(itertools.compress(operands, batched)))
    split = jax.P(next((each.spec[0] for each in leading if each.spec[0]), None))
    specs = tuple(split if each else jax.P() for each in batched)
    return _on_each_device(function, mesh, operands, specs, split)


def over_named_axes(
    function: Callable[..., Any],
    operands: Mapping[str, Any],
    layouts: Mapping[str, str],
    results: Any,
    on_gather: Callable[[str], None],
) -> Any:
    """Calls `function(**operands)`, under an explicit mesh once on each device.

    A layout has a letter for each axis that may be split, and a dot for each other. Axes of one
    letter are split alike, as the first that is sharded, unless their size is 1. `results` has the
    layouts of the results. `on_gather` is told of each operand that is sharded in any other way.
    """
    arrays = [
        (key, x, jax.typeof(x).sharding) for key in operands for x in jax.tree.leaves(operands[key])
    ]
    if not (meshes := [sharding.mesh for *_, sharding in arrays if any(sharding.spec)]):
        return function(**operands)
    splits: dict[str, Any] = {".": None}
    for key, _, sharding in arrays:
        for letter, split in zip(layouts[key], sharding.spec, strict=False):
            if split and not set(jax.tree.leaves(split)) & set(jax.tree.leaves(splits)):
                splits.setdefault(letter, split)

    def spec(layout: str, x: Any = None) -> jax.P:
        return jax.P(
            *(splits.get(c) if x is None or x.shape[i] > 1 else None for i, c in enumerate(layout))
        )

    for key, x, sharding in arrays:
        pairs = itertools.zip_longest(sharding.spec, spec(layouts[key], x))
        if any(devices(meshes[0], given) > 1 and given != kept for given, kept in pairs):
            on_gather(key)
    specs = {
        key: jax.tree.map(functools.partial(spec, layouts[key]), operands[key]) for key in operands
    }
    results = jax.tree.map(spec, results)
    return _on_each_device(
        lambda given: function(**given), meshes[0], (operands,), (specs,), results
    )


def devices(mesh: Any, split: Any) -> int:
    """Returns how many devices share an axis with this entry in its partition spec."""
    return math.prod(mesh.shape[axis] for axis in jax.tree.leaves(split))


def _on_each_device(
    function: Callable[..., Any], mesh: Any, operands: Any, specs: Any, out_specs: Any
) -> Any:
    if axes := set(jax.tree.leaves([list(spec) for spec in jax.tree.leaves(specs)])):
        function = jax.shard_map(
            function, in_specs=specs, out_specs=out_specs, axis_names=axes, check_vma=False
        )
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        # Under jit, since outside it only the arrays know their devices.
        return jax.jit(lambda *operands: function(*jax.reshard(operands, specs)))(*operands)


def vmappable_over_devices[T](kernel: Callable[..., T]) -> Callable[..., T]:
    """Lets `vmap` map a kernel over a sharded axis, which the op inside it cannot see."""
    function = jax.custom_batching.custom_vmap(kernel)

    @function.def_vmap
    def _(size: int, in_batched: list[Any], *inputs: Any) -> tuple[T, Any]:
        arrays, tree = jax.tree.flatten(inputs)
        batched = jax.tree.leaves(in_batched)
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
