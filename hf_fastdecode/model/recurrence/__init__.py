"""Recurrent state in a step: what the step asks of it, the kernels' launcher, and the PyTorch references."""

from typing import Protocol

import torch

from ...cache.states import State, StateSlots


class States(Protocol):
    """A state is named by its place among them. Its tensor has a row for each token, with zeros for filler."""

    def load(self, index: int, is_new: bool = False) -> torch.Tensor:
        """A copy of what the last step left, or of what this one has stored."""

    def store(self, index: int, rows: torch.Tensor) -> None: ...


class BoundStates(States, Protocol):
    def bind(self, slots: StateSlots) -> None:
        """Before each step."""

    def unbind(self) -> None:
        """Lets go of the slots."""


def states_for(backend: str, states: tuple[State, ...], rows: int, device: torch.device) -> BoundStates:
    from . import reference

    if backend != "triton":
        return reference.States(rows)
    from . import launcher  # which imports Triton

    return launcher.States(states, rows, device)
