"""Attention on the KV cache: what a step asks of it, the kernel's launcher, and the PyTorch reference."""

from typing import NamedTuple, Protocol

import numpy as np
import torch

from ...cache.kv_cache import KVCache, Layer
from ...ops.norms import Norm


class Vectors(NamedTuple):
    """(token, head, dim), and what is still to be applied to them: an RMS norm, and then the rotary embedding."""

    values: torch.Tensor
    norm: Norm | None = None  # neither centred nor with a bias
    cos: torch.Tensor | None = None  # (token, turned dims)
    sin: torch.Tensor | None = None


class Query(NamedTuple):
    """A step's new tokens, in one layer."""

    queries: Vectors
    keys: Vectors | None  # None for cross-attention
    values: Vectors | None
    scale: float
    window: int | None = None
    chunked: bool = False  # whether the window starts afresh each time that it is full, and does not slide
    softcap: float | None = None
    bias: torch.Tensor | None = None  # (query heads, n): by distance, from `n - 1` and beyond down to 0
    sinks: torch.Tensor | None = None  # (query heads,)
    is_stored: bool = False  # whether an earlier query of this step has brought the same keys and values
    record: int | None = None  # which of the tensors that were given to `record` takes the scores
    latent: int = (
        0  # if not 0, `keys` are latents of this size. `values` then are the keys' other dims, which are last.
    )

    @property
    def dtype(self) -> torch.dtype:
        """Of the products and the result. Under autocast, queries and keys may be wider than values."""
        return (self.queries if self.latent or self.values is None else self.values).values.dtype

    @property
    def shape(self) -> tuple[int, int, int]:
        """Of the result."""
        tokens, heads, dim = self.queries.values.shape
        return tokens, heads, self.latent or dim


class Geometry(NamedTuple):
    """All that a launch fixes. It serves every step that has such layers, and no more segments than these."""

    layers: tuple[Layer, ...]
    segments: int
    share: int  # the most tokens in one
    causal: bool  # whether a segment's tokens follow one another in one row, or are one each of several rows
    imported: bool  # A causal step borrows nothing.
    verifies: bool = False  # whether it decodes `share` tokens of each row, up to 16, and each token has its own clock

    def new_clock(self, device: torch.device) -> torch.Tensor:
        return torch.zeros((self.segments * self.share,) if self.verifies else (), dtype=torch.int64, device=device)


class Attention(Protocol):
    clock: torch.Tensor  # what is added to the positions that `bind` was given. The caller sets it before each step.

    def bind(self, kv: KVCache, segments: np.ndarray) -> None:
        """Takes the steps' `Segment`s. Call it again whenever the cache has changed, and before setting `clock`."""

    def record(self, scores: list[torch.Tensor]) -> None:
        """Takes float32 (row, query head, position + 1) for the next decode step to write the scores that count into.

        A growing layer's newest position is the last but one. The last is for a sink.
        """

    def unbind(self) -> None:
        """Lets go of the cache."""

    def __call__(self, layer: int, query: Query) -> torch.Tensor:
        """Stores the new keys and values, and returns (tokens, query heads, dim), with zeros outside the segments."""


def attention_for(backend: str, geometry: Geometry, device: torch.device) -> Attention:
    from . import reference

    if backend != "triton":
        return reference.Attention(geometry, device)
    from . import launcher  # which imports Triton

    return launcher.Attention(geometry, device)
