"""Builds stages from the keywords that the ops and the fused processors share."""

import functools
import math
from dataclasses import replace
from typing import Any

import torch

from . import checks
from .checks import LogitBias, PerRow, TokenIds
from .devices import per_row, to_device
from .stage import RANKS, SAMPLING, Stage, Value, larger, unless

# The samplers that stock does not have. Their keywords are a stage's fields, and a step among them is off at 0.
EXTRAS = {
    "dry_multiplier": checks.POSITIVE_OR_ZERO,
    "dry_base": checks.AT_LEAST_ONE,
    "dry_allowed_length": checks.POSITIVE_COUNT,
    "dry_sequence_breakers": None,
    "top_n_sigma": checks.POSITIVE_OR_ZERO,
    "xtc_probability": checks.FRACTION,
    "xtc_threshold": checks.FRACTION,
}


def read_extra(name: str, value: Any) -> Any:
    if (allowed := EXTRAS[name]) is None:
        return checks.token_ids(name, value)
    checked = checks.setting(name, value, allowed)
    return unless(0, checked) if name in RANKS else checked


def penalty_stage(
    logit_bias: LogitBias | None,
    repetition_penalty: PerRow,
    prompt_ignore_length: PerRow,
    presence_penalty: PerRow,
    frequency_penalty: PerRow,
    count_from: PerRow,
    min_length: PerRow,
    eos_token_id: TokenIds | None,
    temperature: PerRow,
    *,
    penalty_exempt_ids: TokenIds | None = None,
    trust_device: bool = False,
    **dry: Any,
) -> Stage:
    read = functools.partial(checks.setting, trust_device=trust_device)
    stage = Stage(
        **{name: read_extra(name, value) for name, value in dry.items()},
        penalty_exempt_ids=checks.token_ids("penalty_exempt_ids", penalty_exempt_ids),
        logit_bias=checks.logit_bias(logit_bias, trust_device=trust_device),
        repetition_penalty=unless(1, read("repetition_penalty", repetition_penalty, checks.POSITIVE)),
        prompt_ignore_length=read("prompt_ignore_length", prompt_ignore_length, checks.COUNT),
        presence_penalty=unless(0, read("presence_penalty", presence_penalty, checks.FINITE)),
        frequency_penalty=unless(0, read("frequency_penalty", frequency_penalty, checks.FINITE)),
        count_from=read("count_from", count_from, checks.COUNT),
        min_length=unless(0, read("min_length", min_length, checks.COUNT)),
        eos_token_id=checks.token_ids("eos_token_id", eos_token_id),
        temperature=unless(1, read("temperature", temperature, checks.POSITIVE)),
    )
    if stage.min_length is not None and not stage.eos_token_id:
        raise ValueError("`min_length` works by masking the end of a sequence, so it needs `eos_token_id`.")
    return stage


def filter_stage(
    *,
    temperature: PerRow,
    top_k: PerRow,
    top_p: PerRow,
    min_p: PerRow,
    min_tokens_to_keep: int = 1,
    filter_value: float = -math.inf,
    temperatures: checks.Range = checks.POSITIVE,
    trust_device: bool = False,
    **extras: PerRow,
) -> Stage:
    read = functools.partial(checks.setting, trust_device=trust_device)
    keep = int(checks.number("min_tokens_to_keep", min_tokens_to_keep, checks.POSITIVE_COUNT))
    k = unless(0, read("top_k", top_k, checks.COUNT))
    return Stage(
        **{name: read_extra(name, value) for name, value in extras.items()},
        temperature=unless(1, read("temperature", temperature, temperatures)),
        top_k=k if k is None or keep == 1 else at_least(k, keep),
        top_p=unless(1, read("top_p", top_p, checks.FRACTION)),
        min_p=unless(0, read("min_p", min_p, checks.FRACTION)),
        min_tokens_to_keep=keep,
        filter_value=checks.filter_value(filter_value),
    )


def at_least(top_k: Value, keep: int) -> Value:
    """Raises k to `min_tokens_to_keep`, except where 0 switches top-k off."""
    return larger(top_k, keep) * (top_k > 0)


def spare_rows(stage: Stage, greedy: torch.Tensor) -> Stage:
    """Switches temperature and the filters off for the greedy rows."""
    changes = {}
    for name, neutral in SAMPLING.items():
        value = getattr(stage, name)
        if value is not None:
            on_device = isinstance(value, torch.Tensor) and value.device.type != "cpu"
            device = value.device if on_device else greedy.device
            values = per_row(value, len(greedy), device, torch.float32 if device.type == "mps" else torch.float64)
            changes[name] = values.masked_fill(to_device(greedy, device, torch.bool), neutral)
    return replace(stage, **changes)  # type: ignore[arg-type]
