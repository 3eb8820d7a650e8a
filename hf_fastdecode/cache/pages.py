"""Reference-counted pages of keys and values. They are allocated on demand, and never move."""

import copy
from collections.abc import Iterator

import numpy as np
import torch

from ..ops.devices import upload

PAGE = 32  # positions
NO_PAGE = 0  # the id that fills a page table up. It reads as zeros.
_LARGEST_SLAB = 2**28  # bytes


class PagePool:
    """The pages of all layers that have one shape. Several pages are allocated at a time, as one tensor: a *slab*.

    A page is (layer, plane, head, position, dim). Its two planes are keys and values. MLA has one plane, of latents.
    """

    def __init__(
        self, layers: int, planes: int, heads: int, dim: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._like = torch.empty(0, layers, planes, heads, PAGE, dim, dtype=dtype, device=device)
        self.layer_bytes = planes * heads * PAGE * dim * dtype.itemsize
        self.page_bytes = layers * self.layer_bytes
        self.slabs: list[torch.Tensor] = []
        # These three are indexed by a page's id. A page's generation rises each time that it is freed.
        self.addresses, self.references, self.generations = np.zeros((3, 1), np.int64)
        self._free: list[int] = []

    @property
    def size(self) -> int:
        return len(self.addresses) - 1

    @property
    def free(self) -> int:
        return len(self._free)

    def grow(self, count: int) -> None:
        most = max(_LARGEST_SLAB // self.page_bytes, 1)
        for done in range(0, count, most):
            slab = self._like.new_empty(min(count - done, most), *self._like.shape[1:])
            self.slabs.append(slab)
            self._free += range(self.size + len(slab), self.size, -1)
            self.addresses = np.append(self.addresses, slab.data_ptr() + np.arange(len(slab)) * self.page_bytes)
            self.references = np.append(self.references, np.zeros(len(slab), np.int64))
            self.generations = np.append(self.generations, np.zeros(len(slab), np.int64))

    def take(self, count: int) -> np.ndarray:
        """The ids of so many free pages, for the caller to `retain`."""
        return np.array([self._free.pop() for _ in range(count)], np.int64)

    def retain(self, pages: np.ndarray) -> None:
        """Adds a reference to each of some distinct pages."""
        self.references[pages] += 1

    def release(self, pages: np.ndarray) -> None:
        """Drops a reference for each time that a page is named."""
        distinct, counts = np.unique(pages[pages != NO_PAGE], return_counts=True)
        self.references[distinct] -= counts
        unused = distinct[self.references[distinct] == 0]
        self.generations[unused] += 1
        self._free += unused.tolist()

    def _by_slab(self, pages: np.ndarray) -> Iterator[tuple[torch.Tensor, slice, torch.Tensor]]:
        """Each slab that holds some of the sorted `pages`, with their range in `pages` and their indices in it."""
        first = 1
        for slab in self.slabs:
            low, high = np.searchsorted(pages, (first, first + len(slab)))
            if low < high:
                yield slab, slice(low, high), upload(pages[low:high] - first, slab.device)
            first += len(slab)

    def copy_of(self, pages: np.ndarray) -> "PagePool":
        """With some sorted pages as its first ones. It can only be read."""
        other = copy.copy(self)
        other.slabs = [slab[indices] for slab, _, indices in self._by_slab(pages)]
        return other

    def gather(self, layer: int, pages: np.ndarray) -> torch.Tensor:
        """A copy of one layer's part of some sorted pages, as (page, plane, head, position, dim)."""
        out = self._like.new_zeros(len(pages), *self._like.shape[2:])
        for slab, part, indices in self._by_slab(pages):
            out[part] = slab[indices, layer]
        return out

    def write(self, layer: int, pages: np.ndarray, offsets: np.ndarray, vectors: torch.Tensor) -> None:
        """Puts (token, plane, head, dim) at each token's offset in its page."""
        order, device = pages.argsort(), vectors.device
        for slab, part, indices in self._by_slab(pages[order]):
            chosen = vectors[upload(order[part], device)].to(slab.dtype)
            slab[:, layer][indices, :, :, upload(offsets[order[part]], device)] = chosen
