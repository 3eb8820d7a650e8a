"""`LogitsProcessor` classes that run on the kernels, in a patched model or in any `logits_processor=` list."""

from .fast import (
    FastMinPLogitsWarper,
    FastNoRepeatNGramLogitsProcessor,
    FastRepetitionPenaltyLogitsProcessor,
    FastTemperatureLogitsWarper,
    FastTopKLogitsWarper,
    FastTopPLogitsWarper,
)
from .fused import FusedPenaltyLogitsProcessor, FusedSamplingLogitsWarper
from .twins import generate_kwargs

__all__ = [
    "FastMinPLogitsWarper",
    "FastNoRepeatNGramLogitsProcessor",
    "FastRepetitionPenaltyLogitsProcessor",
    "FastTemperatureLogitsWarper",
    "FastTopKLogitsWarper",
    "FastTopPLogitsWarper",
    "FusedPenaltyLogitsProcessor",
    "FusedSamplingLogitsWarper",
    "generate_kwargs",
]
