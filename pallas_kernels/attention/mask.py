"""Which keys each query may see."""

import dataclasses
from typing import Any

import jax


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mask:
    """Query `i` stands at key position `i + kv_len - q_len`. In a kernel the arrays are refs."""

    q_lengths: Any = None  # [batch]
    kv_lengths: Any = None  # [batch]
    segment_ids: tuple[Any, Any] | None = None  # [batch, q_len] and [batch, kv_len]
    causal: bool = jax.tree.static(default=False)
    window: int | None = jax.tree.static(default=None)
    mirrored: bool = jax.tree.static(default=False)

    def mirror(self) -> "Mask":
        """The same mask transposed, with the keys in the queries' role."""
        ids = self.segment_ids and self.segment_ids[::-1]
        return Mask(
            self.kv_lengths, self.q_lengths, ids, self.causal, self.window, not self.mirrored
        )

    @property
    def reach_back(self) -> int | None:
        """How many keys before its own position a query sees; None for all."""
        return 0 if self.causal and self.mirrored else self._reach

    @property
    def reach_ahead(self) -> int | None:
        """How many keys after its own position a query sees; None for all."""
        return 0 if self.causal and not self.mirrored else self._reach

    @property
    def _reach(self) -> int | None:
        return None if self.window is None else self.window - 1
