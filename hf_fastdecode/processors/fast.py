"""Subclasses of stock processors with the same arguments, attributes, errors and results, on the kernels."""

from typing import ClassVar

import torch
import transformers as hf

from ..ops.checks import KERNEL_DTYPES, past_limits
from .running import run_for
from .stock import read_as


class FastProcessor:
    """Runs the stage that its stock `twin` would. Inputs that the kernels do not take go to the twin's own code."""

    twin: ClassVar[type]

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        stage = read_as(self.twin, self)
        plain = scores.ndim == 2 and scores.numel() and scores.dtype in KERNEL_DTYPES
        length = input_ids.shape[-1] if input_ids is not None and input_ids.ndim else 0
        plain = plain and not past_limits(scores.shape[0], scores.shape[1], length)
        if stage is not None and plain and not (scores.requires_grad and torch.is_grad_enabled()):
            if stage.filters:
                return run_for(self, stage, scores, None, is_own=False)
            if input_ids is not None and input_ids.ndim == 2 and len(input_ids) == len(scores):
                return run_for(self, stage, scores, input_ids.to(scores.device), is_own=False)
        return self.twin.__call__(self, input_ids, scores)


class FastRepetitionPenaltyLogitsProcessor(FastProcessor, hf.RepetitionPenaltyLogitsProcessor):
    """`RepetitionPenaltyLogitsProcessor` in one pass. Ids outside the vocabulary are skipped."""

    twin = hf.RepetitionPenaltyLogitsProcessor


class FastNoRepeatNGramLogitsProcessor(FastProcessor, hf.NoRepeatNGramLogitsProcessor):
    """`NoRepeatNGramLogitsProcessor`, matching n-grams on the device."""

    twin = hf.NoRepeatNGramLogitsProcessor


class FastTemperatureLogitsWarper(FastProcessor, hf.TemperatureLogitsWarper):
    """`TemperatureLogitsWarper`. A patched model folds it into its neighbours; alone, one division is the fastest."""

    twin = hf.TemperatureLogitsWarper
    __call__ = hf.TemperatureLogitsWarper.__call__


class FastTopKLogitsWarper(FastProcessor, hf.TopKLogitsWarper):
    """`TopKLogitsWarper`, with each row spread over the GPU."""

    twin = hf.TopKLogitsWarper


class FastTopPLogitsWarper(FastProcessor, hf.TopPLogitsWarper):
    """`TopPLogitsWarper`, with no sort. Half-precision scores are weighed in float32."""

    twin = hf.TopPLogitsWarper


class FastMinPLogitsWarper(FastProcessor, hf.MinPLogitsWarper):
    """`MinPLogitsWarper`, with no softmax written out. Half-precision scores are weighed in float32."""

    twin = hf.MinPLogitsWarper


class FastTypicalLogitsWarper(FastProcessor, hf.TypicalLogitsWarper):
    """`TypicalLogitsWarper`, with no sort. Half-precision scores are weighed in float32."""

    twin = hf.TypicalLogitsWarper


class FastEpsilonLogitsWarper(FastProcessor, hf.EpsilonLogitsWarper):
    """`EpsilonLogitsWarper`, with no softmax written out. Half-precision scores are weighed in float32."""

    twin = hf.EpsilonLogitsWarper


class FastEtaLogitsWarper(FastProcessor, hf.EtaLogitsWarper):
    """`EtaLogitsWarper`, with no wait for the device. Half-precision scores are weighed in float32."""

    twin = hf.EtaLogitsWarper
