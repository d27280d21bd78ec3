"""The layers of image classifiers, and what all of those have in common."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.typing import ArrayLike, DTypeLike

import pallas_kernels as pk
from models.nn.dropout import Dropout
from models.nn.layers import Init
from models.nn.linear import Linear

# BatchNorm has PyTorch's defaults.
_EPS = 1e-5
_MOMENTUM = 0.1


@dataclasses.dataclass(frozen=True)
class HeInit(Init):
    """Keeps the variance of activations through layers with a ReLU."""

    def normal(self, *shape: int) -> nnx.Param:
        inputs = shape[1] if len(shape) == 2 else math.prod(shape[:-1])
        return nnx.Param(math.sqrt(2 / inputs) * self.rngs.normal(shape, self.dtype))


class BatchNorm(nnx.Module):
    """BatchNorm in plain XLA.

    Only training needs it, since loading folds it into its convolution.
    """

    def __init__(self, width: int, init: Init) -> None:
        self.weight = init.full(width, 1)
        self.bias = init.full(width, 0)
        self.running_mean = nnx.BatchStat(jnp.zeros(width, init.dtype))
        self.running_var = nnx.BatchStat(jnp.ones(width, init.dtype))

    def __call__(self, x: jax.Array, training: bool) -> jax.Array:
        """Normalises in float32.

        Training moves the running statistics, which the caller collects.
        """
        x = x.astype(jnp.float32)
        mean = self.running_mean[...]
        variance = self.running_var[...]
        if training:
            before = mean, variance
            count = x.size // x.shape[-1]
            mean = x.mean((0, 1, 2))
            variance = x.var((0, 1, 2))
            unbiased = variance * (count / max(count - 1, 1))
            self.running_mean.set_value(before[0] + _MOMENTUM * (mean - before[0]))
            self.running_var.set_value(before[1] + _MOMENTUM * (unbiased - before[1]))
        mean, variance, weight, bias = (
            each.astype(jnp.float32).reshape(1, 1, 1, -1)
            for each in (mean, variance, self.weight[...], self.bias[...])
        )
        return (x - mean) * (lax.rsqrt(variance + _EPS) * weight) + bias


class Conv(nnx.Module):
    """A convolution with a weight `[height, width, in, out]`, and a bias or else a BatchNorm."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        window: int,
        init: Init,
        stride: int = 1,
        padding: Any = None,
        normalized: bool = False,
    ) -> None:
        self.stride = stride
        self.padding = window // 2 if padding is None else padding
        self.weight = init.normal(window, window, inputs, outputs)
        self.bias: Any = nnx.data(None if normalized else init.full(outputs, 0))
        self.norm: Any = nnx.data(BatchNorm(outputs, init) if normalized else None)

    def __call__(
        self,
        x: jax.Array,
        relu: bool = True,
        residual: jax.Array | None = None,
        training: bool = False,
    ) -> jax.Array:
        operands = x, self.weight[...], self.stride, self.padding
        if self.norm is None:
            return pk.conv2d(*operands, 1, self.bias[...], "relu" if relu else None, residual)
        y = self.norm(pk.conv2d(*operands), training)
        y = y if residual is None else y + residual.astype(y.dtype)
        return (jax.nn.relu(y) if relu else y).astype(x.dtype)

    def fold_norm(self) -> None:
        """Moves the BatchNorm, at its running statistics, into the weight and a bias."""
        if self.norm is not None:
            parts = self.norm.weight, self.norm.bias, self.norm.running_mean, self.norm.running_var
            gain, shift, mean, variance = (np.asarray(part.get_value()) for part in parts)
            scale = gain / np.sqrt(variance + _EPS)
            self.weight.set_value(np.asarray(self.weight.get_value()) * scale)
            self.bias = nnx.Param(shift - mean * scale)
            self.norm = None


class Classifier(nnx.Module):
    """An image classifier. A subclass has `_features`, which the layer `fc` turns into logits."""

    channels: int
    fc: Linear

    def __call__(self, images: ArrayLike) -> jax.Array:
        """Gives float32 logits for normalised `images[batch, height, width, channels]`."""
        return self.logits(jnp.asarray(images), None)

    @property
    def dtype(self) -> DTypeLike:
        """The dtype that the model computes in."""
        return self.fc.matrix.dtype

    def logits(self, images: jax.Array, dropout: Dropout | None) -> jax.Array:
        """Returns the logits. Any dropout, even at a rate of 0, means training."""
        if images.ndim != 4 or images.shape[-1] != self.channels:
            raise ValueError(
                f"images must be [batch, height, width, {self.channels}], with the channels last, "
                f"not {images.shape}"
            )
        if not jnp.issubdtype(images.dtype, jnp.floating):
            raise TypeError(f"images must be normalised floats, not {images.dtype}")
        features = self._features(images.astype(self.dtype), dropout)
        weight = self.fc.matrix
        bias = self.fc.bias_or_none
        return pk.matmul(features, weight, bias, transpose_b=True, out_dtype=jnp.float32)

    def _features(self, x: jax.Array, dropout: Dropout | None) -> jax.Array:
        raise NotImplementedError
