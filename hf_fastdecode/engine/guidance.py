"""Stock's two processors for classifier-free guidance, as the first pass over a step's logits."""

from typing import Any

import torch
from transformers import (
    ClassifierFreeGuidanceLogitsProcessor,
    LogitsProcessorList,
    UnbatchedClassifierFreeGuidanceLogitsProcessor,
)

from ..hf.as_shipped import is_as_shipped
from ..ops.backend import Backend
from ..ops.guidance import Mix

KINDS = (UnbatchedClassifierFreeGuidanceLogitsProcessor, ClassifierFreeGuidanceLogitsProcessor)


class Guidance:
    """For text, the processor runs the unconditional forward itself. MusicGen's batch has those rows already."""

    def __init__(self, processor: Any) -> None:
        self.processor, self.needs_rows = processor, type(processor) is KINDS[0]

    @classmethod
    def of(cls, processors: Any, passed: list[Any]) -> "Guidance | None":
        """Unless the caller holds the text processor, and could look at its cache."""
        if (
            not is_as_shipped(processors, LogitsProcessorList)
            or not processors
            or not is_as_shipped(first := processors[0], *KINDS)
            or type(first.guidance_scale) not in (int, float)
        ):
            return None
        return None if type(first) is KINDS[0] and any(first is each for each in passed) else cls(first)

    def __call__(self, ids: torch.Tensor, logits: torch.Tensor, backend: Backend) -> torch.Tensor:
        if len(logits) != 2 * len(ids):
            return self.processor(ids, logits.to(torch.float32, copy=True))
        is_wide = (
            not self.needs_rows
            or torch.is_autocast_enabled(logits.device.type)
            or "forward" in vars(self.processor.model)
        )
        return backend.ops.guide(logits, Mix(self.processor.guidance_scale, self.needs_rows, rounds=not is_wide))

    def own_logits(self, ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        """Those that stock's model would have returned."""
        return logits[: len(ids)] if self.needs_rows else logits
