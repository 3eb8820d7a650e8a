"""Draft heads: small modules that predict the next tokens from a model's hidden states, which are called *features*.

A `Head` joins such weights to one model, for one call. It is run like a model's step, on shallow copies with the same
fusions. It needs no proof, since a wrong draft costs time and never a token.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from ...cache.pages import Layer
from .shortlist import Shortlist

LAST = -1  # among the hidden states: the decoder's output, after its norm
FEATURES, HIDDEN = "features", "hidden"  # a step's input: the model's states, or those of the head's last step
_PADDING = 512  # ids. Vocabularies are padded to a multiple of less.


def is_same_vocabulary(ours: int | None, theirs: int | None) -> bool:
    """Whether the sizes are equal but for padding."""
    return ours == theirs or (ours is not None and theirs is not None and abs(ours - theirs) < _PADDING)


def layers_of(model: Any) -> Sequence[nn.Module]:
    """Those of its decoder, whose inputs are its hidden states."""
    lists = (each for name, each in model.get_decoder().named_modules() if name.rpartition(".")[2] == "layers")
    return next((list(each) for each in lists if type(each) is nn.ModuleList), [])


class Drafted(NamedTuple):
    logits: torch.Tensor
    hidden: torch.Tensor  # which the next draft starts from


class Head(nn.Module):
    """Its `forward` takes each token's embedding, and the features of the token before it.

    With a layer of its own in the KV cache, it is given every token that stays, and `picks` says whose logits count.
    Otherwise it reads layers of the model's, and is given one token of each row.
    """

    name: str  # for `last_run`
    taps: tuple[int, ...]  # the hidden states that it reads, numbered as `output_hidden_states` does
    sizes: tuple[int, int]  # of a token's features, and of its own hidden state
    lm_head: Any
    shortlist: Shortlist | None
    scores_all_ids = True  # with its `lm_head`. False for a head that chooses some by itself.

    def __init__(self, model: Any, config: Any, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        self.config, self.dtype, self.device, self.training = config, dtype, device, False
        self.embed_tokens = model.get_input_embeddings()
        self.register_module("shortlist", None)

    def get_decoder(self) -> nn.Module:
        return self

    def get_output_embeddings(self) -> None:
        return None

    def own_layer(self, layers: tuple[Layer, ...]) -> Layer | None:
        """Takes those of the model."""
        return None

    def layers_read(self, layers: tuple[Layer, ...]) -> dict[int, Layer]:
        """Where it has none of its own: some of the model's, by their places, with the windows that it sees."""
        return {}

    @property
    def nbytes(self) -> int:
        """That one draft reads."""
        own = (each for name, each in self.named_parameters() if "embed_tokens" not in name and "lm_head" not in name)
        output = self.lm_head.parameters() if self.shortlist is None else self.shortlist.buffers()
        return sum(each.nbytes for each in (*own, *output))

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.lm_head(hidden) if self.shortlist is None else self.shortlist(hidden, self.lm_head.weight)

    def embedded(self, input_ids: torch.Tensor, inputs_embeds: torch.Tensor | None) -> torch.Tensor:
        return (self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds).to(self.dtype)


def picked(hidden: torch.Tensor, picks: torch.Tensor | None) -> torch.Tensor:
    return hidden if picks is None else hidden.index_select(0, picks)
