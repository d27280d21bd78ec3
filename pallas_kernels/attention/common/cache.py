"""How a kernel finds a row's keys and values in a cache, whether that is paged or contiguous."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.attention.tiles import PAGE_MULTIPLE
from pallas_kernels.gpu.mosaic import Index, Ref, div, mod

# A function from a key's position to its indices along the cache's first two axes.
type Locate = Callable[[Index], tuple[Index, Index]]


def through_pages(page_table: Ref, row: Index, length: Index, pages: Ref) -> Locate:
    """Returns a function that finds a row's keys through its page table.

    A position past `length` leads into the row's last page, so no unused entry is read.
    """
    count, page_size = pages.shape[:2]
    last = div(jnp.maximum(length, 1) - 1, page_size)

    def locate(position: Index) -> tuple[Index, Index]:
        page = page_table[row, jnp.minimum(div(position, page_size), last)]
        return jnp.clip(page, 0, count - 1), mod(position, page_size)

    return locate


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DecodingRows:
    """The rows of a decode kernel, each with one query. Inside the kernel the arrays are refs."""

    lengths: Any  # [rows]
    page_table: Any = None  # Without one, row i has all of `cache[i]`.
    # For a call that has prompts too:
    tokens: Any = None  # [rows]: where each one's query is among all, or -1 if it is not decoding.
    prompt_places: tuple[Any, Any] | None = None  # `PagedRows.places` of the prompts' tokens.

    @property
    def count(self) -> int:
        return self.lengths.shape[0]

    @property
    def alignment(self) -> int:
        """A block of keys must start at a multiple of this."""
        return 1 if self.page_table is None else PAGE_MULTIPLE

    def capacity(self, cache: Any) -> int:
        return cache.shape[1] * (1 if self.page_table is None else self.page_table.shape[1])

    def token(self, row: Index) -> Index:
        return row if self.tokens is None else self.tokens[row]

    def locator(self, row: Index, length: Index, cache: Ref) -> Locate:
        if self.page_table is None:
            return lambda position: (row, position)
        return through_pages(self.page_table, row, jnp.minimum(length, self.capacity(cache)), cache)
