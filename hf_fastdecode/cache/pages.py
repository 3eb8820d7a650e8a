"""Reference-counted pages of keys and values. They are allocated on demand, and never move."""

import bisect
import copy
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from ..ops.devices import upload

PAGE = 32  # positions
NO_PAGE = 0  # the id that fills a page table up. It reads as zeros.
_LARGEST_SLAB = 2**28  # bytes


class Layer(NamedTuple):
    """The shape of one attention layer's keys and values."""

    heads: int
    dim: int
    dtype: torch.dtype  # as stored, the same for all layers
    window: int | None = None  # how many positions it needs, the newest included
    grows: bool = True  # False for cross-attention
    latent: int = 0  # if not 0, it stores keys alone, and so many of their first dims are the values too

    @property
    def planes(self) -> int:
        return 1 if self.latent else 2


class PagePool:
    """The pages of all layers that have one shape. Several pages are allocated at a time, as one tensor: a *slab*.

    A page is (layer, plane, head, position, dim). Its two planes are keys and values. MLA has one plane, of latents.
    """

    def __init__(self, layer: Layer, count: int, device: torch.device) -> None:
        self._like = torch.empty(0, count, layer.planes, layer.heads, PAGE, layer.dim, dtype=layer.dtype, device=device)
        self.layer_bytes = layer.planes * layer.heads * PAGE * layer.dim * layer.dtype.itemsize
        self.page_bytes, self.window = count * self.layer_bytes, layer.window
        self._firsts: list[int] = []  # the id of each slab's first page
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
            self._firsts.append(self.size + 1)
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

    def page(self, page: int) -> torch.Tensor:
        index = bisect.bisect(self._firsts, page) - 1
        return self.slabs[index][page - self._firsts[index]]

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
