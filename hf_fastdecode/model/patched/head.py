"""A draft head's step, on the same copies and kernels as a model's."""

from typing import Any

import torch

from ..step import Step
from . import PatchedCopy
from .masks import Rule
from .stand_ins import Opaque, StepCache


class HeadCopy(PatchedCopy):
    """Its steps have the head's inputs as their `tensors`, and give its next hidden state as their features."""

    def _inputs(self, step: Step, cache: StepCache) -> dict[str, Any]:
        shape = (len(step.tokens), 1, step.tokens.shape[1], step.stated_length)
        mask = Opaque("the attention mask", Rule(step.form.mask, causal=True), shape, self._like)
        return {
            "input_ids": step.tokens,
            "position_ids": step.positions,
            "attention_mask": mask,
            "cache": cache,
            **step.tensors,
        }

    def _features(self, outputs: Any) -> list[torch.Tensor]:
        return [outputs.hidden]
