"""A convolution and its custom VJP, as calls of the kernels."""

import functools
from typing import Any

import jax

from pallas_kernels.activation.reference import Activation
from pallas_kernels.conv import sm90, sm90_weight_gradient
from pallas_kernels.conv.rewrite import Rewrite, transposed
from pallas_kernels.conv.window import Window
from pallas_kernels.matmul.common.epilogue_gradient import pull_back
from pallas_kernels.matmul.problem import Output
from pallas_kernels.target import Target


def convolve(x: jax.Array, w: jax.Array, *epilogue: Any, **options: Any) -> jax.Array:
    return _convolve(x, w[None], *epilogue, **options)[0]


def convolve_and_save(
    x: jax.Array, w: jax.Array, bias: Any, residual: Any, **options: Any
) -> tuple[jax.Array, Any]:
    """Convolves, and saves the activation's input. ReLU's derivative needs only the result."""
    activation = options["activation"]
    results = _convolve(
        x, w[None], bias, residual, keeps=activation not in (None, "relu"), **options
    )
    return results[0], (x, w, bias, residual, results[-1:] if activation else ())


@functools.partial(jax.jit, static_argnames=("window", "activation", "target"))
def gradients(
    saved: Any, d_y: jax.Array, *, window: Window, activation: Activation | None, target: Target
) -> tuple[Any, ...]:
    x, w, bias, residual, kept = saved
    d_bias = None
    if activation or bias is not None:
        flat, kept = jax.tree.map(lambda y: y.reshape(1, -1, y.shape[-1]), (d_y, kept))
        [flat], d_bias = pull_back(flat, kept, activation, bias is not None, target)
        d_y = flat.reshape(d_y.shape)

    back_w, back_window = transposed(w, window)
    [d_x] = _convolve(d_y, back_w, None, None, window=back_window, activation=None, target=target)
    d_x = d_x.reshape(*d_x.shape[:2], -1, x.shape[3])[:, : x.shape[1], : x.shape[2]]

    rewrite = Rewrite.choose(window, *w.shape[2:])
    d_w = sm90_weight_gradient.correlate(
        rewrite.input(x), rewrite.result(d_y), rewrite.window, target
    )
    [d_w] = jax.linear_transpose(lambda w: rewrite.weights(w[None])[0], w.astype(d_w.dtype))(d_w)
    d_bias = None if d_bias is None else d_bias.astype(bias.dtype)
    return d_x, d_w.astype(w.dtype), d_bias, None if residual is None else d_y


@functools.partial(jax.jit, static_argnames=("window", "activation", "target", "keeps"))
def _convolve(
    x: jax.Array,
    w: jax.Array,
    bias: jax.Array | None,
    residual: jax.Array | None,
    *,
    window: Window,
    activation: Activation | None,
    target: Target,
    keeps: bool = False,
) -> tuple[jax.Array, ...]:
    """Convolves with each set of weights. The sets' rows alternate in the result."""
    rewrite = Rewrite.choose(window, *w.shape[3:])
    bias = None if bias is None else rewrite.bias(bias)
    output = Output((rewrite.weights(w),), bias, residual, None, activation, residual_first=True)
    results = sm90.convolve(rewrite.input(x), output, rewrite.window, keeps, target)
    return tuple(y.reshape(len(x), -1, window[1].outputs, w.shape[-1]) for y in results)
