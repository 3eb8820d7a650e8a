"""Penalties, filters, sampling and beam selection on plain tensors, for people with their own decoding loop.

Nothing here imports transformers. On CUDA no op waits for the device, and each can be captured in a CUDA graph.
"""

from .beams import BeamStep, beam_step
from .counts import TokenCounts
from .penalties import apply_penalties
from .sampling import Sampled, filter_logits, sample

__all__ = ["BeamStep", "Sampled", "TokenCounts", "apply_penalties", "beam_step", "filter_logits", "sample"]
