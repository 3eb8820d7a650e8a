"""Stock's output types, and their subclasses that also hold log-probs."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import generation
from transformers.utils import ModelOutput

from ..engine.request import Record, Result
from ..hf import cache_api
from ..runner.eager import Forward


@dataclass
class DecoderOnlyOutputWithLogprobs(generation.GenerateDecoderOnlyOutput):
    logprobs: torch.Tensor | None = None
    top_logprob_ids: torch.Tensor | None = None
    top_logprobs: torch.Tensor | None = None


@dataclass
class EncoderDecoderOutputWithLogprobs(generation.GenerateEncoderDecoderOutput):
    logprobs: torch.Tensor | None = None
    top_logprob_ids: torch.Tensor | None = None
    top_logprobs: torch.Tensor | None = None


@dataclass
class BeamDecoderOnlyOutputWithLogprobs(generation.GenerateBeamDecoderOnlyOutput):
    logprobs: torch.Tensor | None = None
    top_logprob_ids: torch.Tensor | None = None
    top_logprobs: torch.Tensor | None = None


@dataclass
class BeamEncoderDecoderOutputWithLogprobs(generation.GenerateBeamEncoderDecoderOutput):
    logprobs: torch.Tensor | None = None
    top_logprob_ids: torch.Tensor | None = None
    top_logprobs: torch.Tensor | None = None


_TYPES: dict[tuple[bool, bool], Any] = {  # by (beams, encoder-decoder)
    (False, False): DecoderOnlyOutputWithLogprobs,
    (False, True): EncoderDecoderOutputWithLogprobs,
    (True, False): BeamDecoderOnlyOutputWithLogprobs,
    (True, True): BeamEncoderDecoderOutputWithLogprobs,
}


def _details(forward: Forward) -> dict[str, Any]:
    fields = {name: tuple(step[name] for step in forward.details) for name in forward.fields}
    for name in ("attentions", "hidden_states"):
        if f"decoder_{name}" in fields:
            fields[f"encoder_{name}"] = forward.inputs["encoder_outputs"].get(name)
    return fields


def build_output(forward: Forward, result: Result, record: Record, cache: Any) -> Any:
    fields = {"sequences": result.sequences, **vars(record), **result.beams, cache_api.cache_field(): cache}
    fields |= _details(forward)
    cls = _TYPES[bool(result.beams), bool(forward.model.config.is_encoder_decoder)]
    if result.top is not None:
        return cls(**fields, logprobs=result.logprobs, top_logprob_ids=result.top.ids, top_logprobs=result.top.logprobs)
    return cls.__base__(**fields) if result.logprobs is None else cls(**fields, logprobs=result.logprobs)


def without_cache(output: Any) -> Any:
    """For what one of stock's loops has returned."""
    if not isinstance(output, ModelOutput) or cache_api.cache_field() not in output:
        return output
    return type(output)(**{name: value for name, value in output.items() if name != cache_api.cache_field()})
