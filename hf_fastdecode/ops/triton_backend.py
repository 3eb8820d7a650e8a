"""Launches the kernels. Importing this imports Triton."""

from .beams.launcher import Selector, Updater, trace_back
from .counts.launcher import History
from .drafts import launcher as drafts
from .guidance.launcher import guide
from .sampling.launcher import Sampler
from .scoring.launcher import Scoring

__all__ = ["History", "Sampler", "Scoring", "Selector", "Updater", "drafts", "guide", "trace_back"]
