"""Reads transformers' own processors as stages.

Settings come from the processor objects, never from the config, so they follow whatever the installed release does.
"""

from collections.abc import Callable
from typing import Any

import torch
import transformers as hf

from .. import compat
from ..ops import checks
from ..ops.stage import AtLength, Phrase, Stage, unless


def _ids(ids: Any) -> tuple[int, ...]:
    return tuple(int(token) for token in torch.as_tensor(ids).flatten().tolist())


def _phrases(processor: Any) -> tuple[Phrase, ...]:
    return tuple(
        Phrase(tuple(map(int, ids)), float(value), compat.phrase_min_length(processor, ids))
        for ids, value in processor.sequence_bias.items()
    )


def _repetition(processor: Any) -> Stage:
    ignored = processor.prompt_ignore_length
    return Stage(
        repetition_penalty=checks.number("penalty", processor.penalty, checks.POSITIVE),
        prompt_ignore_length=ignored if isinstance(ignored, torch.Tensor) else float(ignored or 0),
    )


def _filter(name: str, neutral: float, allowed: checks.Range) -> Callable[[Any], Stage]:
    def read(processor: Any) -> Stage:
        value: Any = unless(neutral, checks.number(name, getattr(processor, name), allowed))
        fill = checks.filter_value(processor.filter_value)
        keep = 1 if name == "top_k" else processor.min_tokens_to_keep  # top-k has raised its k to that already
        return Stage(**{name: value}, min_tokens_to_keep=keep, filter_value=fill)

    return read


def _min_length(length: int, processor: Any) -> Stage:
    return Stage(min_length=float(length), eos_token_id=_ids(processor.eos_token_id))


READERS: dict[type, Callable[[Any], Stage]] = {
    hf.SequenceBiasLogitsProcessor: lambda p: Stage(sequence_bias=_phrases(p)),
    hf.RepetitionPenaltyLogitsProcessor: _repetition,
    hf.NoRepeatNGramLogitsProcessor: lambda p: Stage(no_repeat_ngram_size=p.ngram_size),
    hf.NoBadWordsLogitsProcessor: lambda p: Stage(bad_words=_phrases(p)),
    hf.MinLengthLogitsProcessor: lambda p: _min_length(p.min_length, p),
    hf.MinNewTokensLengthLogitsProcessor: lambda p: _min_length(p.prompt_length_to_skip + p.min_new_tokens, p),
    hf.ForcedBOSTokenLogitsProcessor: lambda p: Stage(forced_bos=AtLength(1, _ids(p.bos_token_id))),
    hf.ForcedEOSTokenLogitsProcessor: lambda p: Stage(forced_eos=AtLength(p.max_length - 1, _ids(p.eos_token_id))),
    hf.SuppressTokensLogitsProcessor: lambda p: Stage(suppress=_ids(p.suppress_tokens)),
    hf.SuppressTokensAtBeginLogitsProcessor: lambda p: Stage(
        begin_suppress=AtLength(int(p.begin_index), _ids(p.begin_suppress_tokens))
    ),
    hf.TemperatureLogitsWarper: lambda p: Stage(
        temperature=checks.number("temperature", p.temperature, checks.POSITIVE)
    ),
    hf.TopKLogitsWarper: _filter("top_k", 0, checks.POSITIVE_COUNT),
    hf.TopPLogitsWarper: _filter("top_p", 1, checks.FRACTION),
    hf.MinPLogitsWarper: _filter("min_p", 0, checks.FRACTION),
}


def read_as(cls: type, processor: Any) -> Stage | None:
    """What `processor` would do if it were a `cls`. None for settings that only its own code can be trusted with."""
    try:
        return READERS[cls](processor)
    except (AttributeError, TypeError, ValueError):
        return None
