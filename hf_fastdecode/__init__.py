"""Fused Triton kernels for penalties, sampling and beam search in transformers' `generate()`.

import hf_fastdecode as fd

fd.patch(model)
model.generate(...)
print(fd.last_run(model))
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import ops
    from .beams import BeamSearch, FusedBeamScorer, Hypothesis
    from .explaining import explain
    from .model.heads.eagle import Eagle3Head
    from .ops.trie import TokenTrie
    from .patching import last_run, patch, patched, unpatch
    from .processors import (
        FastEpsilonLogitsWarper,
        FastEtaLogitsWarper,
        FastMinPLogitsWarper,
        FastNoRepeatNGramLogitsProcessor,
        FastRepetitionPenaltyLogitsProcessor,
        FastTemperatureLogitsWarper,
        FastTopKLogitsWarper,
        FastTopPLogitsWarper,
        FastTypicalLogitsWarper,
        FusedPenaltyLogitsProcessor,
        FusedSamplingLogitsWarper,
        GrammarLogitsProcessor,
        generate_kwargs,
        rowwise,
    )
    from .warming import warm_up

__version__ = "0.1.0"

__all__ = [
    "BeamSearch",
    "Eagle3Head",
    "FastEpsilonLogitsWarper",
    "FastEtaLogitsWarper",
    "FastMinPLogitsWarper",
    "FastNoRepeatNGramLogitsProcessor",
    "FastRepetitionPenaltyLogitsProcessor",
    "FastTemperatureLogitsWarper",
    "FastTopKLogitsWarper",
    "FastTopPLogitsWarper",
    "FastTypicalLogitsWarper",
    "FusedBeamScorer",
    "FusedPenaltyLogitsProcessor",
    "FusedSamplingLogitsWarper",
    "GrammarLogitsProcessor",
    "Hypothesis",
    "TokenTrie",
    "explain",
    "generate_kwargs",
    "last_run",
    "ops",
    "patch",
    "patched",
    "rowwise",
    "unpatch",
    "warm_up",
]

_HOMES = {
    **dict.fromkeys(("BeamSearch", "FusedBeamScorer", "Hypothesis"), "beams"),
    **dict.fromkeys(("last_run", "patch", "patched", "unpatch"), "patching"),
    "Eagle3Head": "model.heads.eagle",
    "explain": "explaining",
    "warm_up": "warming",
    "TokenTrie": "ops.trie",
}


def __getattr__(name: str) -> Any:
    """Imports each name on first use, so that `hf_fastdecode.ops` does not bring transformers in."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name == "ops":
        return importlib.import_module(".ops", __name__)
    return getattr(importlib.import_module(f".{_HOMES.get(name, 'processors')}", __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
