"""Processors that do several steps in one pass, with a value per row for any setting."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from transformers import LogitsProcessor

from ..ops import checks
from ..ops.checks import LogitBias, PerRow, TokenIds
from ..ops.settings import filter_stage, penalty_stage
from ..ops.stage import Stage
from .running import run_for


class StageProcessor(LogitsProcessor):
    """Any stage as a processor. It keeps no history, and `last_run` lists it under `label`."""

    def __init__(self, stage: Stage, label: str) -> None:
        self._stage, self._label = stage, label

    def __call__(self, input_ids: torch.Tensor | None, scores: torch.Tensor) -> torch.Tensor:
        checks.check_logits("scores", scores, (2, 3))
        if scores.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{self._label} has no gradient. Call it under torch.no_grad(), or detach `scores`.")
        if scores.ndim == 3:  # as in transformers' repetition penalty, the ids lead up to the last position
            return torch.cat([scores[:, :-1], self(input_ids, scores[:, -1])[:, None]], 1)
        ids = None
        if input_ids is not None:
            ids = checks.history("input_ids", input_ids).to(scores.device)
            if ids.shape[0] != scores.shape[0]:
                checks.check_length("input_ids", ids, len(scores), "row of the scores")
        return run_for(self, self._stage, scores, ids, is_own=True)


class FusedProcessor(StageProcessor):
    """Keeps its arguments as attributes. Assigning to one checks the new value and takes effect."""

    def __init__(self, build: Callable[..., Stage], **settings: Any) -> None:
        super().__init__(build(**settings), type(self).__name__)
        self.__dict__.update(settings, _build=build, _names=tuple(settings))

    def __setattr__(self, name: str, value: Any) -> None:
        is_same = type(value) in (int, float) and value is getattr(self, name, None)  # The stage keeps its launches.
        if name in vars(self).get("_names", ()) and not is_same:
            self._stage = self._build(**{each: getattr(self, each) for each in self._names} | {name: value})
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """One from an earlier release gains the settings that have been added since, at their defaults."""
        own = next(each for each in type(self).__mro__ if FusedProcessor in each.__bases__)
        parameters = inspect.signature(own).parameters
        added = {name: each.default for name, each in parameters.items() if name not in state["_names"]}
        self.__dict__.update(added | state, _names=(*state["_names"], *added))


class PartOfFused(StageProcessor):
    """Some of a fused processor's steps, which follow later assignments to its attributes."""

    def __init__(self, whole: "FusedProcessor | PartOfFused", steps: list[str]) -> None:
        self._whole, self._steps, self._label = whole, steps, whole._label

    @property
    def _stage(self) -> Stage:  # type: ignore[override]
        return self._whole._stage.only(self._steps)


class FusedPenaltyLogitsProcessor(FusedProcessor):
    """Bias, repetition, presence, frequency and DRY penalties, minimum length and temperature, in that order.

    Args:
        logit_bias: a mapping from id to value, a dense tensor, or one of those per row.
        prompt_ignore_length: the first position of the ids that the repetition penalty sees.
        count_from: the first position that the presence and frequency penalties see; usually the prompt's length.
        min_length: `eos_token_id` is masked while the whole row is shorter than this.
        penalty_exempt_ids: ids that none of the four penalties touches.
        dry_multiplier: a token that would extend a repeat of `n >= dry_allowed_length` ids loses
            `dry_multiplier * dry_base ** (n - dry_allowed_length)`. A repeat stops at `dry_sequence_breakers`.

    Each number may be one value per row of the scores. A finite half-precision score stays finite unless masked.
    """

    def __init__(
        self,
        repetition_penalty: PerRow = 1.0,
        presence_penalty: PerRow = 0.0,
        frequency_penalty: PerRow = 0.0,
        *,
        logit_bias: LogitBias | None = None,
        temperature: PerRow = 1.0,
        prompt_ignore_length: PerRow = 0,
        count_from: PerRow = 0,
        min_length: PerRow = 0,
        eos_token_id: TokenIds | None = None,
        penalty_exempt_ids: TokenIds | None = None,
        dry_multiplier: PerRow = 0.0,
        dry_base: PerRow = 1.75,
        dry_allowed_length: PerRow = 2,
        dry_sequence_breakers: TokenIds | None = None,
    ) -> None:
        super().__init__(
            penalty_stage,
            repetition_penalty=repetition_penalty,
            presence_penalty=presence_penalty,
            frequency_penalty=frequency_penalty,
            logit_bias=logit_bias,
            temperature=temperature,
            prompt_ignore_length=prompt_ignore_length,
            count_from=count_from,
            min_length=min_length,
            eos_token_id=eos_token_id,
            penalty_exempt_ids=penalty_exempt_ids,
            dry_multiplier=dry_multiplier,
            dry_base=dry_base,
            dry_allowed_length=dry_allowed_length,
            dry_sequence_breakers=dry_sequence_breakers,
        )


class FusedSamplingLogitsWarper(FusedProcessor):
    """Top-n-sigma, then temperature, top-k, top-p and min-p as in transformers, then XTC, with no sort.

    Args:
        top_n_sigma: keeps the scores within so many standard deviations of the best. 0 keeps all, as `top_k=0` does.
        xtc_probability: the chance of dropping all but the least likely of the tokens at or above `xtc_threshold`.
            The coin follows from the state of the device's generator, the row, and the length of the ids.

    All but `min_tokens_to_keep` and `filter_value` may be one value per row of the scores.
    """

    def __init__(
        self,
        temperature: PerRow = 1.0,
        top_k: PerRow = 0,
        top_p: PerRow = 1.0,
        min_p: PerRow = 0.0,
        *,
        min_tokens_to_keep: int = 1,
        filter_value: float = -math.inf,
        top_n_sigma: PerRow = 0.0,
        xtc_probability: PerRow = 0.0,
        xtc_threshold: PerRow = 0.1,
    ) -> None:
        super().__init__(
            filter_stage,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            min_tokens_to_keep=min_tokens_to_keep,
            filter_value=filter_value,
            top_n_sigma=top_n_sigma,
            xtc_probability=xtc_probability,
            xtc_threshold=xtc_threshold,
        )

    def __call__(self, input_ids: torch.Tensor | None, scores: torch.Tensor) -> torch.Tensor:
        ids = None if self._stage.xtc_probability is None else input_ids
        if isinstance(scores, torch.Tensor) and scores.ndim == 3:  # no history is involved, so all positions are alike
            return torch.stack([self(ids, position) for position in scores.unbind(1)], 1)
        return super().__call__(ids, scores)
