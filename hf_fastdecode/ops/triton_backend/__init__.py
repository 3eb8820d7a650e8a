"""Launches the kernels. Importing this imports Triton."""

from ...kernels.launch import INTERPRETED, current_stream, load_probe
from .attention import Attention
from .beams import Selector, Updater, trace_back
from .history import History
from .layers import gate, project, project_gated, project_in_parts, rms_norm
from .sampling import Sampler
from .scoring import Scoring

__all__ = [
    "INTERPRETED",
    "Attention",
    "History",
    "Sampler",
    "Scoring",
    "Selector",
    "Updater",
    "current_stream",
    "gate",
    "load_probe",
    "project",
    "project_gated",
    "project_in_parts",
    "rms_norm",
    "trace_back",
]
