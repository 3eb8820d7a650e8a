"""Stand-ins for the kernels in a trace. Each call becomes one node, and returns zeros."""

import torch

from ...cache.states import Recurrence
from ...fallbacks import UnsupportedStep
from ...ops.experts import Gate, reference
from ...ops.linear import Layer
from ..attention import Query
from .tracing import Node, Trace


class Kernels:
    route = staticmethod(reference.route)

    def __init__(self, trace: Trace, recurrence: Recurrence | None, rows: int, device: torch.device) -> None:
        self.trace, self._rows, self._device = trace, rows, device
        self._states = recurrence.states if recurrence else ()
        self._stored: list[tuple[torch.Tensor, Node]] = []
        self.expert_bytes = 0

    def _as(self, node: Node, zeros: torch.Tensor) -> torch.Tensor:
        self.trace.note([zeros], node)
        return zeros

    def attend(self, layer: int, query: Query) -> torch.Tensor:
        out = torch.zeros(query.shape, dtype=query.dtype, device=self._device)
        return self._as(self.trace.node_of(layer, query), out)

    def project(
        self, inputs: torch.Tensor, routes: torch.Tensor, layer: Layer, gate: Gate | None, shares: torch.Tensor | None
    ) -> torch.Tensor:
        if shares is None:
            choices = len(routes) // len(inputs)
            self.expert_bytes = max(self.expert_bytes, 2 * choices * (layer.size + layer.depth) * inputs.itemsize)
        return self._as(
            self.trace.node_of(inputs, routes, layer, gate, shares), reference.zeros_for(inputs, routes, layer, gate)
        )

    def load(self, index: int, is_new: bool = False) -> torch.Tensor:
        state = self._states[index]
        zeros = torch.zeros(self._rows, *state.shape, dtype=state.dtype, device=self._device)
        return self._as(Node(hash(state), frozenset({"states"})), zeros)

    def store(self, index: int, rows: torch.Tensor) -> None:
        self._stored.append((rows, self.trace.node_of(rows)))
        self.trace.escaped.append(self.trace.node_of(index, rows))

    def check_stored(self) -> None:
        if any(self.trace.node_of(rows) != node for rows, node in self._stored):
            raise UnsupportedStep("the step changes a layer's state after a later layer has begun")
