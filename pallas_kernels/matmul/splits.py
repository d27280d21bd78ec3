"""Finds how a matmul's operands are split over an explicit mesh, and runs it on each device.

The rows keep their split. A weight keeps that of its N or its K, unless the same mesh axis splits
the rows: then it is gathered, as in FSDP. With a split N the epilogue stays in the kernel. With a
split K each device has only a part of the sum, so the epilogue follows an all-reduce.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from pallas_kernels.fallback import warn_once
from pallas_kernels.quant.quantized import Quantized
from pallas_kernels.sharding import Split, axes_of, devices, mesh_of, on_each_device, under

type Spec = tuple[Split, ...]  # One entry for each axis of an array, or of what codes stand for.
type Matrix = jax.Array | Quantized

_PACKED_TOGETHER = 32  # The most codes that `pack` reorders among themselves.


def spec_of(x: Matrix) -> Spec:
    words = jax.tree.leaves(x)[0]
    spec = tuple(jax.typeof(words).sharding.spec)
    return _as_packed(x, spec + (None,) * (words.ndim - len(spec)))


def _as_packed(x: Matrix, spec: Spec) -> Spec:
    """Reorders a spec for a quantized weight's codes, whose K is last, or back."""
    return swapped(spec, isinstance(x, Quantized) and x.axis == -2)


def swapped(spec: Spec, transposed: bool) -> Spec:
    return (*spec[:-2], spec[-1], spec[-2]) if transposed else spec


@dataclasses.dataclass(frozen=True)
class Splits:
    op: str
    mesh: Any  # None if no operand is sharded.
    rows: Spec  # Every axis of `x` but K.
    k: Split
    ns: Spec  # One for each weight.

    @classmethod
    def find(
        cls,
        op: str,
        x: Matrix,
        weights: Sequence[Matrix],
        others: Any,
        transposed: tuple[bool, bool] = (False, False),
        whole: int = 1,
        residual: jax.Array | None = None,
    ) -> "Splits":
        """Chooses the splits. A device's share of N must be a multiple of `whole`."""
        if (mesh := mesh_of((x, weights, others, residual))) is None:
            return cls(op, None, (None,) * (x.ndim - 1), None, (None,) * len(weights))
        specs = [swapped(spec_of(w), transposed[1]) for w in weights]
        of_rows = [swapped(spec_of(x), transposed[0])[:-1], specs[0][:-2]]
        of_rows += [] if residual is None else [spec_of(residual)[:-1]]
        rows: list[Split] = []
        for axis in range(x.ndim - 1):
            offered = (spec[axis] for spec in of_rows if axis < len(spec) and spec[axis])
            rows.append(next((each for each in offered if _is_free(each, rows)), None))

        def kept(split: Split, taken: Sequence[Split], size: int, multiple: int) -> Split:
            fits = size % (devices(mesh, split) * multiple) == 0
            return split if fits and _is_free(split, taken) else None

        widths = (w.shape[-2 if transposed[1] else -1] for w in weights)
        ns = [kept(spec[-1], rows, n, whole) for spec, n in zip(specs, widths, strict=True)]
        packed = [each for each in (x, *weights) if isinstance(each, Quantized)]
        together = math.lcm(*(each.group_size or _PACKED_TOGETHER for each in packed))
        k = kept(specs[0][-2], rows + ns, x.shape[-2 if transposed[0] else -1], together)
        return cls(op, mesh, tuple(rows), k if devices(mesh, k) > 1 else None, tuple(ns))

    def run(
        self, function: Callable[..., Any], operands: Mapping[str, tuple[Any, Any]], results: Any
    ) -> Any:
        """Calls `function` with each device's share of the operands.

        Each operand comes with its `Spec`, or a list of operands with a list of those. `results`
        has a `jax.P` for each result. The operand named first is the one with the rows.
        """
        values = tuple(value for value, _ in operands.values())
        if self.mesh is None:
            return function(*values)
        specs = tuple(_leaf_specs(*operand) for operand in operands.values())
        for index, (name, value, wanted) in enumerate(zip(operands, values, specs, strict=True)):
            if self._gathers(value, wanted, beside=self.rows if index else ()):
                warn_once(
                    f"{self.op} gathers {name} from all devices. It splits the rows as they come, "
                    "and K and N as the weights are, in whole heads and groups"
                )

        def with_local_sizes(*shares: Any) -> Any:
            return function(*jax.tree.map(self._local, shares, is_leaf=_is_quantized))

        return on_each_device(with_local_sizes, self.mesh, values, specs, results)

    def summed(
        self,
        multiply: Callable[[Any, Any], jax.Array],
        x: Matrix,
        weights: Mapping[str, Matrix],
        finish: Callable[..., Any],
        epilogue: Any,
        transposed: tuple[bool, bool] = (False, False),
    ) -> Any:
        """Returns `finish(epilogue, *products)` for a split K, with a product for each weight."""
        operands = {"x": (x, swapped((*self.rows, self.k), transposed[0]))}
        for (name, w), n in zip(weights.items(), self.ns, strict=True):
            operands[name] = w, self.of_weight(w, n, transposed[1])
        # The parts are stacked, and not added by `psum`, whose gradient would be another one.
        parts = self.run(
            lambda x, *weights: [multiply(x, w)[None] for w in weights],
            operands,
            [jax.P(self.k, *self.rows, n) for n in self.ns],
        )

        def add(epilogue: Any, parts: list[jax.Array]) -> Any:
            return finish(epilogue, *(jax.lax.reduce_sum(each, (0,)) for each in parts))

        return under(self.mesh, add, epilogue, parts)

    def of_weight(self, w: Matrix, n: Split, transposed: bool) -> Spec:
        return swapped((*self.rows[: w.ndim - 2], self.k, n), transposed)

    def _gathers(self, value: Any, specs: Any, beside: Spec) -> bool:
        """Says whether some split is lost, apart from those over the mesh axes `beside`."""
        expected = axes_of(beside)
        for x, wanted in zip(jax.tree.leaves(value), jax.tree.leaves(specs), strict=True):
            for axis, split in enumerate(jax.typeof(x).sharding.spec):
                stays = axes_of(wanted[axis] if axis < len(wanted) else None)
                if devices(self.mesh, tuple(axes_of(split) - stays - expected)) > 1:
                    return True
        return False

    def _local(self, x: Any) -> Any:
        return x.with_part_of_k(devices(self.mesh, self.k)) if _is_quantized(x) else x


def _leaf_specs(value: Any, spec: Any) -> Any:
    """Returns a `jax.P` for each array in `value`. An axis of size 1 is not split."""
    if isinstance(spec, list):
        return list(map(_leaf_specs, value, spec))

    def fitted(x: jax.Array, spec: Spec) -> jax.P:
        return jax.P(*(split if n > 1 else None for split, n in zip(spec, x.shape, strict=False)))

    if not isinstance(value, Quantized):
        return jax.tree.map(lambda x: fitted(x, spec), value)
    (words, *tables), structure = jax.tree.flatten(value)
    specs = [fitted(words, _as_packed(value, spec)), *(fitted(each, spec) for each in tables)]
    return jax.tree.unflatten(structure, specs)


def _is_free(split: Split, taken: Sequence[Split]) -> bool:
    return not axes_of(split) & axes_of(taken)


def _is_quantized(x: Any) -> bool:
    return isinstance(x, Quantized)
