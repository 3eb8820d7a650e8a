"""`LogitsProcessor` classes that run on the kernels, in a patched model or in any `logits_processor=` list."""

from .fast import (
    FastEpsilonLogitsWarper,
    FastEtaLogitsWarper,
    FastMinPLogitsWarper,
    FastNoRepeatNGramLogitsProcessor,
    FastRepetitionPenaltyLogitsProcessor,
    FastTemperatureLogitsWarper,
    FastTopKLogitsWarper,
    FastTopPLogitsWarper,
    FastTypicalLogitsWarper,
)
from .fused import FusedPenaltyLogitsProcessor, FusedSamplingLogitsWarper
from .grammar import GrammarLogitsProcessor
from .pure import rowwise
from .twins import generate_kwargs

__all__ = [
    "FastEpsilonLogitsWarper",
    "FastEtaLogitsWarper",
    "FastMinPLogitsWarper",
    "FastNoRepeatNGramLogitsProcessor",
    "FastRepetitionPenaltyLogitsProcessor",
    "FastTemperatureLogitsWarper",
    "FastTopKLogitsWarper",
    "FastTopPLogitsWarper",
    "FastTypicalLogitsWarper",
    "FusedPenaltyLogitsProcessor",
    "FusedSamplingLogitsWarper",
    "GrammarLogitsProcessor",
    "generate_kwargs",
    "rowwise",
]
