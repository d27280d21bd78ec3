"""Which keys each query may see."""

import dataclasses
from typing import Any

import jax


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mask:
    """The keys that each query may see.

    Query `i` stands at key position `i + kv_len - q_len`. In a kernel the arrays are refs.
    """

    q_lengths: Any = None  # [batch]
    kv_lengths: Any = None  # [batch]
    segment_ids: tuple[Any, Any] | None = None  # [batch, q_len] and [batch, kv_len]
    visible: Any = None  # Booleans [batch, heads, q_len, kv_len], where any of them may be 1.
    traced_window: Any = None  # [1], in place of `window`.
    causal: bool = jax.tree.static(default=False)
    window: int | None = jax.tree.static(default=None)
    mirrored: bool = jax.tree.static(default=False)

    def mirror(self) -> "Mask":
        """Returns the same mask transposed, with the keys in the queries' role."""
        return dataclasses.replace(
            self,
            q_lengths=self.kv_lengths,
            kv_lengths=self.q_lengths,
            segment_ids=self.segment_ids and self.segment_ids[::-1],
            visible=None if self.visible is None else self.visible.swapaxes(2, 3),
            mirrored=not self.mirrored,
        )

    @property
    def hides_nothing(self) -> bool:
        return not jax.tree.leaves(self) and self.reach_ahead is None and self.reach_back is None

    @property
    def reach_back(self) -> Any:
        """How many keys before its own position a query sees; None for all."""
        return 0 if self.causal and self.mirrored else self._reach

    @property
    def reach_ahead(self) -> Any:
        """How many keys after its own position a query sees; None for all."""
        return 0 if self.causal and not self.mirrored else self._reach

    @property
    def _reach(self) -> Any:
        window = self.window if self.traced_window is None else self.traced_window[0]
        return None if window is None else window - 1
