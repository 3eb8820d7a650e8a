"""Beam search on the device, free of transformers."""

from .scorer import FusedBeamScorer
from .search import BeamSearch, Hypothesis

__all__ = ["BeamSearch", "FusedBeamScorer", "Hypothesis"]
