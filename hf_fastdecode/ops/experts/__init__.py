"""The interface to the grouped GEMMs of an MoE layer. `launcher.py` runs the kernels, and `reference.py` PyTorch ops.

A *pair* is a token and one of its chosen experts. Tensors with a row for each are (choice * tokens + token, size).
"""

from typing import Any, NamedTuple, Protocol

import torch

from ..linear import Layer


class Gate(NamedTuple):
    """A gated activation. One that has a `limit` is gpt-oss's, or like it."""

    interleaved: bool = False  # whether gates and ups alternate, or are the two halves of its inputs
    gelu: bool = False  # in its tanh form, or else `x * sigmoid(slope * x)`
    slope: float = 1.0
    limit: float | None = None
    shift: float = 0.0

    def __call__(self, both: torch.Tensor) -> torch.Tensor:
        gates, ups = both.unflatten(-1, (-1, 2)).unbind(-1) if self.interleaved else both.chunk(2, -1)
        if self.limit is not None:
            gates, ups = gates.clamp(max=self.limit), ups.clamp(-self.limit, self.limit)
        if self.gelu:
            return torch.nn.functional.gelu(gates, approximate="tanh") * ups
        return gates * (self.slope * gates).sigmoid() * (ups + self.shift)


class Experts(Protocol):
    def route(self, chosen: torch.Tensor, live: torch.Tensor, experts: int) -> Any:
        """Takes (token, choice) experts, and which tokens count. The others read no expert, and get zeros."""

    def project(
        self, inputs: torch.Tensor, routes: Any, layer: Layer, gate: Gate | None, shares: torch.Tensor | None
    ) -> torch.Tensor:
        """A row for each pair, from one for each token or each pair. `shares` are (token, choice) factors."""


def experts_for(backend: str) -> Experts:
    from . import reference

    if backend != "triton":
        return reference
    from . import launcher  # which imports Triton

    return launcher
