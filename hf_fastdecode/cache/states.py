"""The state of recurrent layers and short convolutions, whose size does not depend on a row's length.

It is double-buffered: a step reads the slots of one set of tensors and writes those of another. Each row has a
*source*, the slot that it reads. At first that is its prompt's, which all the prompt's beams or samples share. Later it
is the row's own, or its parent beam's. So reordering or dropping rows copies nothing, and the last step can be undone.
"""

from typing import NamedTuple

import torch


class State(NamedTuple):
    layer: int  # of transformers' cache
    kind: str  # the layer's attribute
    key: int  # in that
    shape: tuple[int, ...]  # of a row's
    dtype: torch.dtype


class Recurrence(NamedTuple):
    """The layout of a cache that has recurrent layers."""

    states: tuple[State, ...]
    keyed: tuple[int, ...]  # the layers that hold keys and values
    has_begun: tuple[tuple[bool, ...] | None, ...]  # each layer's `has_previous_state`, if it is recurrent


class StateSlots:
    def __init__(self, prompts: list[torch.Tensor], rows_per_prompt: int) -> None:
        """It takes over a contiguous tensor for each state, with a slot for each prompt."""
        self.old, self.new = prompts, [each[:0] for each in prompts]
        self._own = torch.arange(len(prompts[0]) * rows_per_prompt, device=prompts[0].device)
        self.sources = self._last_sources = self._own // rows_per_prompt

    def make_room(self) -> None:
        """Allocates the slots that the next step writes. Those of rows that have left are freed here."""
        if len(self.new[0]) != len(self.sources):
            self.new.clear()
            self.new = [each.new_empty(len(self.sources), *each.shape[1:]) for each in self.old]

    def advance(self) -> None:
        self.old, self.new = self.new, self.old
        self.sources, self._last_sources = self._own[: len(self.sources)], self.sources

    def retreat(self) -> None:
        """Takes the last step back."""
        self.old, self.new, self.sources = self.new, self.old, self._last_sources

    def select(self, rows: torch.Tensor) -> None:
        """Row `r` now continues row `rows[r]`."""
        self.sources = self.sources[rows]

    def take_out(self) -> list[torch.Tensor]:
        """Returns each state with one entry for each row. The slots cannot be used afterwards."""
        self.new.clear()
        return [self.old.pop(0)[self.sources] for _ in range(len(self.old))]
