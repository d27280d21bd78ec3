"""What the tuner can be asked for: single matmuls, and those of a model's layers."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

import pallas_kernels as pk
from pallas_kernels.matmul import tuned
from pallas_kernels.presets import MODELS, SCHEMES, Sizes

type _Call = tuple[Any, ...]  # A function and its operands.


@dataclasses.dataclass(frozen=True)
class Workload:
    shapes: tuple[tuple[int, int, int], ...] = ()
    presets: tuple[str, ...] = ()
    tokens: tuple[int, ...] = ()
    quantize: str | None = None
    transpose_b: bool = False
    gradients: bool = False

    def requests(self) -> dict[str, tuned.Request]:
        """Traces the ops, to learn which matmuls they come to."""
        jax.clear_caches()  # A kernel that is already traced would not ask again.
        with tuned.recording() as requests:
            for function, *operands in self._calls():
                jax.eval_shape(functools.partial(self._run, function), *operands)
        return requests

    def _run(self, function: Callable[..., Any], *operands: Any) -> Any:
        if not self.gradients:
            return function(*operands)
        result, pull_back = jax.vjp(function, *operands)
        return pull_back(result)

    def _calls(self) -> Iterator[_Call]:
        for m, k, n in self.shapes:
            yield self._linear(self.transpose_b), _array(m, k), self._weight(k, n, self.transpose_b)
        for preset in map(MODELS.__getitem__, self.presets):
            for tokens in self.tokens:
                x = _array(1, tokens, preset.width)
                yield from (self._gpt2 if preset.family == "gpt2" else self._llama)(preset, x)

    def _llama(self, preset: Sizes, x: Any) -> Iterator[_Call]:
        width = preset.width
        dense = not self.quantize
        is_gemma = "gemma" in preset.family
        q_width = preset.heads * preset.head_dim
        residual = None if is_gemma else x
        weight = functools.partial(self._weight, transposed=True)

        def project(x: Any, scale: Any, *weights: Any) -> Any:
            rope = pk.rope_tables(jnp.arange(x.shape[1]), preset.head_dim)
            options: Any = {"transpose_w": dense, "norm": (scale, 1e-5)}
            options["rope"] = rope if preset.family == "llama" else None  # The others have QK-norm.
            return pk.qkv_projection(x, weights, preset.head_dim, **options)

        def gate(x: Any, scale: Any, *weights: Any) -> Any:
            options: Any = {"transpose_w": dense, "norm": (scale, 1e-5)}
            options["activation"] = "gelu" if is_gemma else "silu"
            return pk.gated_matmul(x, *weights, **options)

        def head(x: Any, scale: Any, w: Any) -> Any:
            return pk.matmul(x, w, transpose_b=True, out_dtype=jnp.float32, norm=(scale, 1e-5))

        scale = _array(width)
        kv = weight(width, preset.kv_heads * preset.head_dim)
        yield project, x, scale, weight(width, q_width), kv, kv
        yield gate, x, scale, *[weight(width, preset.mlp_width)] * 2
        for k in q_width, preset.mlp_width:
            yield self._linear(True), _array(*x.shape[:2], k), weight(k, width), None, residual
        if x.shape[1] <= 64:  # A prompt needs the logits of one token only.
            yield head, x, scale, _array(preset.vocabulary, width)

    def _gpt2(self, preset: Sizes, x: Any) -> Iterator[_Call]:
        width = preset.width
        mlp_width = preset.mlp_width
        transposed = not self.gradients  # Only training keeps the checkpoint's layout.
        vector = _array(width)
        weight = functools.partial(self._weight, transposed=transposed)
        affine = [vector, vector] * (x.shape[1] == 1)

        def project(x: Any, w: Any, bias: Any) -> Any:
            return pk.qkv_projection(
                x, [w] * 3, preset.head_dim, [bias] * 3, transpose_w=transposed
            )

        if x.shape[1] > width and not self.quantize:  # As the model chooses.
            yield project, x, _array(width, width), vector
        else:
            yield (
                self._linear(transposed),
                x,
                weight(width, 3 * width),
                _array(3 * width),
                None,
                *affine,
            )
        gelu = self._linear(transposed, "gelu")
        yield gelu, x, weight(width, mlp_width), _array(mlp_width), None, *affine
        for k in width, mlp_width:
            yield self._linear(transposed), _array(*x.shape[:2], k), weight(k, width), vector, x

    def _linear(self, transposed: bool, activation: Any = None) -> Callable[..., Any]:
        def multiply(x: Any, w: Any, bias: Any = None, residual: Any = None, *affine: Any) -> Any:
            norm: Any = (*affine, 1e-5) if affine else None
            if self.quantize:
                return pk.quant_matmul(x, w, bias, activation, residual, norm=norm)
            return pk.matmul(x, w, bias, activation, residual, transpose_b=transposed, norm=norm)

        return multiply

    def _weight(self, k: int, n: int, transposed: bool) -> Any:
        if self.quantize:
            scheme = SCHEMES[self.quantize]
            return jax.eval_shape(lambda w: pk.quantize(w, *scheme), _array(k, n))
        return _array(n, k) if transposed else _array(k, n)


def _array(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16)
