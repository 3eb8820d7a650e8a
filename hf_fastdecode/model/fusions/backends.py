"""What a fusion runs on: the Triton kernels, or their PyTorch references."""

from types import ModuleType
from typing import NamedTuple

from ...ops import fused_reference


class FusedOps(NamedTuple):
    layers: ModuleType  # with `normalise` and `gate`
    projections: ModuleType  # with `project`, `project_in_parts` and `project_gated`


def fused_ops_for(backend: str) -> FusedOps:
    if backend != "triton":
        return FusedOps(fused_reference, fused_reference)
    from ...ops import layers, projections  # which import Triton

    return FusedOps(layers, projections)
