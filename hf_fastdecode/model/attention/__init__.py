"""Paged attention: its arguments and interface. `launcher.py` runs the kernel, and `reference.py` PyTorch ops."""

from typing import NamedTuple, Protocol

import numpy as np
import torch

from ...cache.kv_cache import KVCache
from ...cache.pages import Layer
from ...ops.norms import Norm


class Vectors(NamedTuple):
    """Queries, keys or values as (token, head, dim), with any RMS norm and RoPE that the kernel is to apply."""

    values: torch.Tensor
    norm: Norm | None = None  # neither centred nor with a bias
    cos: torch.Tensor | None = None  # (token, turned dims)
    sin: torch.Tensor | None = None


class Query(NamedTuple):
    """A step's new tokens, in one layer."""

    queries: Vectors
    keys: Vectors | None  # None for cross-attention, and for a draft head that reads the model's earlier positions
    values: Vectors | None
    scale: float
    window: int | None = None
    chunked: bool = False  # whether the window starts afresh each time that it is full, and does not slide
    softcap: float | None = None
    bias: torch.Tensor | None = None  # (query heads, n): by distance, from `n - 1` and beyond down to 0
    sinks: torch.Tensor | None = None  # (query heads,)
    is_stored: bool = False  # whether an earlier query of this step has brought the same keys and values
    record: int | None = None  # which of the tensors that were given to `record` takes the scores
    latent: int = 0  # in MLA, the size of a latent. `keys` then are the latents, and `values` the RoPE keys.
    first: int = 0  # the first position of a paged prompt that a verify step attends to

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
    """What a captured launch fixes. It serves every step with these layers and at most so many segments."""

    layers: tuple[Layer, ...]
    segments: int
    share: int  # the most tokens in one
    causal: bool  # whether a segment's tokens follow one another in one row, or are one each of several rows
    imported: bool  # whether the prompts' keys and values are in imported tensors. Never in a causal step.
    verifies: bool = False  # a verify step: up to 16 tokens of each row, each with its own entry in the clock
    cascades: bool = False  # a decode step with the segments of `cache/cascade.py`

    def new_clock(self, device: torch.device) -> torch.Tensor:
        return torch.zeros((self.segments * self.share,) if self.verifies else (), dtype=torch.int64, device=device)


class Attention(Protocol):
    clock: torch.Tensor  # what is added to the positions that `bind` was given. The caller sets it before each step.

    def bind(self, kv: KVCache, segments: np.ndarray) -> None:
        """Takes the steps' `Segment`s. Call it again whenever the cache has changed, and before setting `clock`."""

    def record(self, scores: list[torch.Tensor]) -> None:
        """Makes the next decode step write its scores, for `output_attentions`.

        Each tensor is float32 (row, query head, position + 1). The last column is for an attention sink. In
        self-attention the one before it is the newest position.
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
