"""Processors that do several steps in one pass, with a value per row for any setting."""

import math
from collections.abc import Callable
from typing import Any

import torch
from transformers import LogitsProcessor

from ..ops import checks
from ..ops.checks import LogitBias, PerRow, TokenIds
from ..ops.settings import filter_stage, penalty_stage
from ..ops.stage import Stage
from .bindings import run_for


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
            checks.check_length("input_ids", ids, len(scores), "row of the scores")
        return run_for(self, self._stage, scores, ids, saturate=True)


class FusedProcessor(StageProcessor):
    """Keeps its arguments as attributes. Assigning to one checks the new value and takes effect."""

    def __init__(self, build: Callable[..., Stage], **settings: Any) -> None:
        super().__init__(build(**settings), type(self).__name__)
        self.__dict__.update(settings, _build=build, _names=tuple(settings))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_names", ()):
            self._stage = self._build(**{each: getattr(self, each) for each in self._names} | {name: value})
        super().__setattr__(name, value)


class PartOfFused(StageProcessor):
    """Some of a fused processor's steps, which follow later assignments to its attributes."""

    def __init__(self, whole: "FusedProcessor | PartOfFused", steps: list[str]) -> None:
        self._whole, self._steps, self._label = whole, steps, whole._label

    @property
    def _stage(self) -> Stage:  # type: ignore[override]
        return self._whole._stage.only(self._steps)


class FusedPenaltyLogitsProcessor(FusedProcessor):
    """Bias, repetition, presence and frequency penalties, minimum length and temperature: in that order, in one pass.

    Args:
        logit_bias: a mapping from id to value, a dense tensor, or one of those per row.
        prompt_ignore_length: the first position of the ids that the repetition penalty sees.
        count_from: the first position that the presence and frequency penalties see; usually the prompt's length.
        min_length: `eos_token_id` is masked while the whole row is shorter than this.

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
        )


class FusedSamplingLogitsWarper(FusedProcessor):
    """Temperature, top-k, top-p and min-p as in transformers, in that order, with no sort.

    The first four arguments may each be one value per row of the scores. `top_k=0` keeps all tokens.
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
    ) -> None:
        super().__init__(
            filter_stage,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            min_tokens_to_keep=min_tokens_to_keep,
            filter_value=filter_value,
        )

    def __call__(self, input_ids: torch.Tensor | None, scores: torch.Tensor) -> torch.Tensor:
        if isinstance(scores, torch.Tensor) and scores.ndim == 3:  # no history is involved, so all positions are alike
            return torch.stack([self(None, position) for position in scores.unbind(1)], 1)
        return super().__call__(None, scores)
