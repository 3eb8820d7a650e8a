"""The interface to recurrent state in a step. `launcher.py` runs the kernels, and `reference.py` PyTorch ops."""

from typing import Protocol

import torch

from ...cache.states import Block, Replay, State
from ...fallbacks import Unsupported, UnsupportedStep


class States(Protocol):
    """`index` is a state's place in `Recurrence.states`. Its tensor has a row for each token, and 0 in padding rows."""

    def load(self, index: int, is_new: bool = False) -> torch.Tensor:
        """A copy of what the last step left, or of what this one has stored. Only a decode step can do either."""

    def store(self, index: int, rows: torch.Tensor) -> None: ...


class BoundStates(States, Protocol):
    def bind(self, blocks: list[Block] | list[Replay], order: torch.Tensor | None) -> None:
        """Before each step. With an `order`, block `b` starts from the source of block `order[b]`."""

    def unbind(self) -> None:
        """Lets go of the slots."""


def no_kernel() -> Unsupported:
    return UnsupportedStep("no kernel takes several tokens through its kind of recurrent layer")


def states_for(
    backend: str,
    states: tuple[State, ...],
    tokens: int,
    blocks: int | None,
    device: torch.device,
    clock: torch.Tensor | None = None,
) -> BoundStates:
    """A prefill has at most so many `blocks`. With None it is a decode step, in which each token is a row's.

    With the attention's `clock` it is a verify step, of at most so many `Replay`s.
    """
    from . import reference

    if backend != "triton":
        return reference.States(states, tokens, has_runs=blocks is not None, clock=clock)
    from . import launcher  # which imports Triton

    return launcher.States(states, tokens, blocks, device, clock)
