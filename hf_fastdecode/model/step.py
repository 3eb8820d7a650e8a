"""The inputs and outputs of one step of a model."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..cache.kv_cache import Layer
from ..cache.states import Recurrence
from ..ops.experts import Experts
from .attention import Query
from .recurrence import States


class Encoded(NamedTuple):
    """Describes an encoder's output. A step is given a dummy one, and must read the real values from the cache."""

    cls: type
    width: int
    dtype: torch.dtype


class Form(NamedTuple):
    """How `generate()` calls the model for a decode step."""

    axes: tuple[int, ...] | None = ()  # of the positions, before their rows. None if it passes no positions.
    encoded: Encoded | None = None
    asks: tuple[tuple[str, Any], ...] = ()  # the keywords for hidden states and attentions, where those are returned
    recurrence: Recurrence | None = None


class Step(NamedTuple):
    """A decode step has (rows, 1) tokens, and a causal one (1, tokens)."""

    form: Form
    attend: Callable[[int, Query], torch.Tensor]
    experts: Experts
    states: States | None
    layers: tuple[Layer, ...] | None  # of the KV cache. A trace has none.
    tokens: torch.Tensor
    live: torch.Tensor  # for each token, False if it is padding or its row has finished
    positions: torch.Tensor | None
    length: torch.Tensor  # of stock's cache, padding included
    picks: torch.Tensor | None  # the tokens whose logits a causal step returns
    encoded: torch.Tensor | None
    stated_length: int = 1  # what the shapes of masks and cached keys say. No result may depend on it.
    is_constant: Callable[[torch.Tensor], bool] | None = None  # which only a trace can tell

    @property
    def causal(self) -> bool:
        return self.picks is not None


class Weights(NamedTuple):
    """Stands for the weights of one attention in a step's outputs."""

    record: int  # its place among the step's attentions
    layer: int  # among those of its part of the cache
    is_cross: bool
    heads: int
    dtype: torch.dtype


class Outputs(NamedTuple):
    logits: torch.Tensor  # (tokens or picks, vocabulary)
    details: dict[str, tuple[torch.Tensor | Weights | None, ...] | None]  # by the field of the model's output
    encoder_mask: str | None  # the input that hides positions from the cross-attention
    is_latent: bool  # whether the attention is MLA

    @property
    def hidden_states(self) -> list[torch.Tensor]:
        return [each for field in self.details.values() for each in field or () if isinstance(each, torch.Tensor)]
