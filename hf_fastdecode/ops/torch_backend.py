"""Each kernel's plain PyTorch reference. These serve the CPU, MPS, and GPUs on which Triton does not run."""

from .beams.reference import Selector, Updater, trace_back
from .counts.reference import History
from .drafts import reference as drafts
from .guidance.reference import guide
from .sampling.reference import Sampler
from .scoring.reference import Scoring

__all__ = ["History", "Sampler", "Scoring", "Selector", "Updater", "drafts", "guide", "trace_back"]
