"""What transformers' processors keep private, and how they differ between its releases."""

import functools
from typing import Any

import torch
import transformers


def processor_classes(*names: str) -> tuple[type, ...]:
    """Those that this release has."""
    return tuple(getattr(transformers, name) for name in names if hasattr(transformers, name))


def weighs_times_against_text(processor: Any) -> bool:
    return bool(processor._detect_timestamp_from_logprob)


def constraint_of(processor: Any) -> tuple[Any, int]:
    """A prefix constraint's function, and the rows of each prompt."""
    return processor._prefix_allowed_tokens_fn, int(processor._num_beams)


def _last_score(processor: Any, scores: list[list[float]]) -> float:
    with torch.device("cpu"):
        return float(processor(torch.zeros(len(scores), 2, dtype=torch.int64), torch.tensor(scores))[-1, 0])


@functools.cache
def rescues_constrained_rows() -> bool:
    """Whether a prompt whose rows have no token left gets the constraint's tokens back."""
    return _last_score(transformers.PrefixConstrainedLogitsProcessor(lambda *_: [0], 1), [[-torch.inf]]) == 0


@functools.cache
def shares_out_encoder_ids() -> bool:
    """Older releases apply prompt `i`'s encoder repetition penalty to row `i`, however many rows a prompt has."""
    processor = transformers.EncoderRepetitionPenaltyLogitsProcessor(2.0, torch.tensor([[0]], device="cpu"))
    return _last_score(processor, [[1.0], [1.0]]) != 1


@functools.cache
def decay_spares_infinity() -> bool:
    """In older releases the exponential length decay turns a banned end id into NaN."""
    processor = transformers.ExponentialDecayLengthPenalty((0, 2.0), torch.tensor([0], device="cpu"), 0)
    return _last_score(processor, [[-torch.inf]]) == -torch.inf


def phrase_min_length(processor: Any, ids: tuple[int, ...]) -> int:
    """How long a row must be for a sequence bias to apply. Older releases want one id more than the prefix."""
    return len(ids) - hasattr(processor, "multi_token_biases")


def negative_prompts(guidance: Any, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """With their mask. By default each is its prompt's last token."""
    context = guidance.unconditional_context
    negative = ids[:, -1:] if context["input_ids"] is None else context["input_ids"]
    return negative, torch.ones_like(negative) if context["attention_mask"] is None else context["attention_mask"]


def resume_guidance(guidance: Any, cache: Any, mask: torch.Tensor) -> None:
    """Makes the processor go on as if it had filled this cache itself."""
    context = guidance.unconditional_context
    context.update({"cache" if "cache" in context else "past_key_values": cache}, attention_mask=mask, first_pass=False)
