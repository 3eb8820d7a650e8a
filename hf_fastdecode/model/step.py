"""The inputs and outputs of one step of a model."""

import enum
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ..cache.kv_cache import KVCache
from ..cache.pages import Layer
from ..cache.states import Recurrence
from ..ops.experts import Experts
from . import quirks
from .attention import Query
from .hooks import Cut, Hooked
from .recurrence import States

EMBEDS = "inputs_embeds"
PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device)  # values that a graph can fix
Given = dict[str, torch.Tensor]  # what a decoder gets in place of ids, by keyword, with an entry for each token
Kinds = tuple[tuple[str, torch.Size, torch.dtype], ...]  # of those entries


def blank(kinds: Kinds, tokens: int, device: torch.device) -> Given | None:
    return {name: torch.zeros(tokens, *shape, dtype=dtype, device=device) for name, shape, dtype in kinds} or None


def keywords_of(given: Given, shape: torch.Size) -> dict[str, Any]:
    """For a step whose tokens have this shape."""
    shaped = {name: each.unflatten(0, shape) for name, each in given.items()}
    return {name: list(each.unbind(2)) if name == quirks.DEEPSTACK else each for name, each in shaped.items()}


def call_with(decoder: Callable[..., Any], keywords: dict[str, Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls the decoder with these `keywords` in place of the ids or embeddings that the model has for it."""
    return decoder(None, *args[1:], **kwargs | keywords) if args else decoder(**kwargs | keywords | {"input_ids": None})


class Encoded(NamedTuple):
    """Describes an encoder's output. A step is given a dummy one, and must read the real values from the cache."""

    cls: type
    width: int
    dtype: torch.dtype


class Role(enum.Enum):
    """Of a keyword that `generate()` has prepared for a step."""

    TENSOR = enum.auto()  # which is copied into the graph
    CONSTANT = enum.auto()
    CACHE = enum.auto()
    PADDING = enum.auto()
    ENCODED = enum.auto()
    UNREAD = enum.auto()  # anything else. Only Python between the pieces may use it.


class Keyword(NamedTuple):
    name: str
    role: Role
    value: Any = None  # a constant, a tensor's shape and dtype, or the fields of the encoder's output


class Cuts(NamedTuple):
    """Where a step runs Python, by the names of modules."""

    hooked: tuple[tuple[str, Hooked], ...] = ()
    python: tuple[str, ...] = ()  # whose whole forward does


class Form(NamedTuple):
    """How `generate()` calls the model for a decode step."""

    axes: tuple[int, ...] | None = ()  # of the positions, before their rows. None if it passes no positions.
    encoded: Encoded | None = None
    asks: tuple[tuple[str, Any], ...] = ()  # the keywords for hidden states and attentions, where those are returned
    recurrence: Recurrence | None = None
    own_lengths: bool = False  # whether each row is told another length of stock's cache
    taps: tuple[int, ...] = ()  # the hidden states that it keeps for a draft head
    reads_model: bool = False  # for such a head: whether it attends to the model's layers, and stores nothing
    # These are for the stepwise route.
    keywords: tuple[Keyword, ...] = ()
    cuts: Cuts = Cuts()
    has_own_cache: bool = False  # whether the model's cache stays in use, and the step has no pages

    @property
    def mask(self) -> str:
        """The name of the decoder's."""
        return "decoder_" * (self.encoded is not None) + "attention_mask"

    @property
    def has_keys(self) -> bool:
        return self.recurrence is None or bool(self.recurrence.keyed)

    @property
    def has_token_rows(self) -> bool:
        """Whether a prefill passes its tokens to the model as a batch of one-token rows.

        The model then runs its decode code, while the attention and recurrence kernels treat the tokens as sequences.
        """
        return self.recurrence is not None or self.own_lengths

    def new_cache(
        self, layers: tuple[Layer, ...], device: torch.device, beams: int = 1, head: Layer | None = None
    ) -> KVCache:
        states = self.recurrence.states if self.recurrence else ()
        return KVCache(layers, device, beams=beams, states=states, axes=math.prod(self.axes or ()), head=head)


class Step(NamedTuple):
    """A decode step has (rows, 1) tokens, and a causal one (1, tokens), unless its form `has_token_rows`."""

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
    given: Given | None = None
    tensors: Given = {}  # noqa: RUF012 (of a form's `keywords`)
    cut: Cut | None = None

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
    features: Sequence[torch.Tensor] = ()  # (token, size), for each of the form's taps

    @property
    def hidden_states(self) -> list[torch.Tensor]:
        return [each for field in self.details.values() for each in field or () if isinstance(each, torch.Tensor)]
