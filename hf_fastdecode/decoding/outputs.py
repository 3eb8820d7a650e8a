"""Collects what a call asked to have back, in stock's output types."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import generation

from .. import compat
from .forward import Forward


@dataclass
class DecoderOnlyOutputWithLogprobs(generation.GenerateDecoderOnlyOutput):
    logprobs: torch.Tensor | None = None


@dataclass
class EncoderDecoderOutputWithLogprobs(generation.GenerateEncoderDecoderOutput):
    logprobs: torch.Tensor | None = None


@dataclass
class BeamDecoderOnlyOutputWithLogprobs(generation.GenerateBeamDecoderOnlyOutput):
    logprobs: torch.Tensor | None = None


@dataclass
class BeamEncoderDecoderOutputWithLogprobs(generation.GenerateBeamEncoderDecoderOutput):
    logprobs: torch.Tensor | None = None


_TYPES: dict[tuple[bool, bool], Any] = {  # by (beams, encoder-decoder)
    (False, False): DecoderOnlyOutputWithLogprobs,
    (False, True): EncoderDecoderOutputWithLogprobs,
    (True, False): BeamDecoderOnlyOutputWithLogprobs,
    (True, True): BeamEncoderDecoderOutputWithLogprobs,
}


class Outputs:
    """`scores` and `logits` are tuples with an entry per step, or None where they were not asked for."""

    def __init__(self, config: Any) -> None:
        self._as_dict = bool(config.return_dict_in_generate)
        self.scores: tuple[torch.Tensor, ...] | None = () if self._as_dict and config.output_scores else None
        self.logits: tuple[torch.Tensor, ...] | None = () if self._as_dict and config.output_logits else None

    def undo(self, steps: int) -> None:
        if steps:
            self.scores, self.logits = (each and each[:-steps] for each in (self.scores, self.logits))

    def build(
        self, forward: Forward, sequences: torch.Tensor, logprobs: torch.Tensor | None, **beams: torch.Tensor | None
    ) -> Any:
        if not self._as_dict and logprobs is None:
            return sequences
        fields = {"sequences": sequences, "scores": self.scores, "logits": self.logits, **beams}
        fields[compat.cache_field()] = compat.returned_cache(forward.cache, forward.inputs)
        cls = _TYPES[bool(beams), bool(forward.model.config.is_encoder_decoder)]
        return cls.__base__(**fields) if logprobs is None else cls(**fields, logprobs=logprobs)
