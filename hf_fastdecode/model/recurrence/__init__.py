"""The interface to recurrent state in a step. `launcher.py` runs the kernels, and `reference.py` PyTorch ops."""

from typing import Protocol

import torch

from ...cache.states import State, StateSlots


class States(Protocol):
    """`index` is a state's place in `Recurrence.states`. Its tensor has a row for each token, and 0 in padding rows."""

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
