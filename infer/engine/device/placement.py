"""Where the engine's arrays lie and its programs run: on one device, or on each of a mesh."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from models.nn.layers import TENSOR_AXIS


@dataclasses.dataclass(frozen=True)
class Placement:
    """Each device has its share of the weights and the cache, and all of every other array."""

    shares: jax.sharding.Sharding
    mesh: jax.sharding.Mesh | None

    @property
    def whole(self) -> jax.sharding.Sharding:
        return jax.NamedSharding(self.mesh, jax.P()) if self.mesh else self.shares

    @property
    def first_device(self) -> Any:
        devices: set[Any] = self.shares.device_set
        return min(devices, key=lambda device: device.id)

    def end_to_end(self, share: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        rows = share.shape[0] * (self.mesh.size if self.mesh else 1)
        return jax.ShapeDtypeStruct((rows, *share.shape[1:]), share.dtype, sharding=self.shares)

    def step(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps `programs.step`, of whose arrays only the weights and the cache are split."""
        share = jax.P(TENSOR_AXIS)
        whole = jax.P()
        return self._on_each(function, (share, share, whole, whole), (share, whole, whole))

    def scoring(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps `programs.score`, of whose arrays only the weights are split."""
        return self._on_each(function, (jax.P(TENSOR_AXIS), jax.P(), jax.P()), jax.P())

    def repeated(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a program of whole arrays, which every device then runs alike."""
        return self._on_each(function, jax.P(), jax.P())

    def _on_each(self, function: Callable[..., Any], inputs: Any, outputs: Any) -> Any:
        if self.mesh is None:
            return function
        specs = {"in_specs": inputs, "out_specs": outputs}
        return jax.shard_map(function, mesh=self.mesh, check_vma=False, **specs)
