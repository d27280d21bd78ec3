"""Lets ops run on each device's own share of a batch, or of attention's heads."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from pallas_kernels.fallback import warn_once

type Split = str | tuple[str, ...] | None  # An entry of a partition spec.


def over_batch[T](
    op: str, function: Callable[..., T], *operands: Any, batched: Sequence[bool]
) -> T:
    """Calls `function(*operands)`, under an explicit mesh once on each device.

    The batch is the leading axis of every result, and of every array in the operands marked in
    `batched`. It is split as the first of those that is sharded. Other axes are gathered, with a
    warning unless they are a weight's and split as the batch is, as in FSDP.
    """
    if (mesh := mesh_of(operands)) is not None:
        batch = axes_of(_batch_split(operands, batched))
        for operand, has_batch in zip(operands, batched, strict=True):
            for x in jax.tree.leaves(operand):
                spec = tuple(jax.typeof(x).sharding.spec)
                lost = axes_of(spec) - batch | axes_of(spec[1:] if has_batch else ())
                if devices(mesh, tuple(lost)) > 1:
                    what = jax.typeof(x).str_short(short_dtypes=True)
                    warn_once(f"{op} gathers {what} from all devices. It splits only a batch")
    return _over_leading_axis(function, *operands, batched=batched)


def _batch_split(operands: Sequence[Any], batched: Sequence[bool]) -> Split:
    arrays = jax.tree.leaves(list(itertools.compress(operands, batched)))
    specs = (jax.typeof(x).sharding.spec for x in arrays)
    return next((spec[0] for spec in specs if len(spec) and spec[0]), None)


def _over_leading_axis[T](function: Callable[..., T], *operands: Any, batched: Sequence[bool]) -> T:
    if (mesh := mesh_of(operands)) is None:
        return function(*operands)
    split = jax.P(_batch_split(operands, batched))
    specs = tuple(split if each else jax.P() for each in batched)
    return on_each_device(function, mesh, operands, specs, split)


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
    if (mesh := mesh_of(list(operands.values()))) is None:
        return function(**operands)
    arrays = [
        (key, x, jax.typeof(x).sharding) for key in operands for x in jax.tree.leaves(operands[key])
    ]
    splits: dict[str, Any] = {".": None}
    for key, _, sharding in arrays:
        for letter, split in zip(layouts[key], sharding.spec, strict=False):
            if split and not axes_of(split) & axes_of(splits):
                splits.setdefault(letter, split)

    def spec(layout: str, x: Any = None) -> jax.P:
        return jax.P(
            *(splits.get(c) if x is None or x.shape[i] > 1 else None for i, c in enumerate(layout))
        )

    for key, x, sharding in arrays:
        pairs = itertools.zip_longest(sharding.spec, spec(layouts[key], x))
        if any(devices(mesh, given) > 1 and given != kept for given, kept in pairs):
            on_gather(key)
    specs = {
        key: jax.tree.map(functools.partial(spec, layouts[key]), operands[key]) for key in operands
    }
    results = jax.tree.map(spec, results)
    return on_each_device(lambda given: function(**given), mesh, (operands,), (specs,), results)


def mesh_of(operands: Any) -> Any:
    """Returns the explicit mesh over which some array is split, or None."""
    shardings = (jax.typeof(x).sharding for x in jax.tree.leaves(operands))
    return next((each.mesh for each in shardings if any(each.spec)), None)


def axes_of(splits: Any) -> set[str]:
    return set(jax.tree.leaves(splits))


def devices(mesh: Any, split: Any) -> int:
    """Returns how many devices share an axis with this entry in its partition spec."""
    return math.prod(mesh.shape[axis] for axis in jax.tree.leaves(split))


def on_each_device(
    function: Callable[..., Any], mesh: Any, operands: Any, specs: Any, out_specs: Any
) -> Any:
    if axes := axes_of([list(spec) for spec in jax.tree.leaves((specs, out_specs))]):
        function = jax.shard_map(
            function, in_specs=specs, out_specs=out_specs, axis_names=axes, check_vma=False
        )
    return under(mesh, lambda *operands: function(*jax.reshard(operands, specs)), *operands)


def under(mesh: Any, function: Callable[..., Any], *operands: Any) -> Any:
    """Calls the function on this mesh. It is jitted, since outside jit only arrays know theirs."""
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jax.jit(function)(*operands)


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
        results = _over_leading_axis(vmappable_over_devices(mapped), *arrays, batched=batched)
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
