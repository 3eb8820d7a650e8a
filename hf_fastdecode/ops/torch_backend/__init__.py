"""Each kernel's plain PyTorch twin. These serve the CPU, MPS, and GPUs on which Triton does not run."""

from .attention import Attention
from .beams import Selector, Updater, trace_back
from .history import History
from .sampling import Sampler
from .scoring import Scoring

__all__ = ["Attention", "History", "Sampler", "Scoring", "Selector", "Updater", "trace_back"]
