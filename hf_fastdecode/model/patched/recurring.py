"""The recurrent layers of a step's cache. They are transformers' own classes, and load a state only when it is read."""

import types
from collections.abc import Callable
from typing import Any

import torch

from ...cache.states import Recurrence
from ...fallbacks import UnsupportedStep
from ...hf import cache_api
from ..reasons import caller
from ..recurrence import States


class _Entries:
    """Stands for a layer's dictionary of one kind of state."""

    def __init__(self, places: dict[int, int], fetch: Callable[[int], torch.Tensor]) -> None:
        self._places, self._fetch = places, fetch

    def __getitem__(self, key: int) -> torch.Tensor | None:
        return self._fetch(self._places[key]) if key in self._places else None

    def __setitem__(self, key: int, value: Any) -> None:
        raise UnsupportedStep(f"{caller()} replaces a state of the cache")


class Recurring:
    """For one step. A layer's states are stored when the next one asks for its own."""

    def __init__(self, layout: Recurrence, states: States) -> None:
        self._layout, self._states = layout, states
        self._held: dict[int, torch.Tensor] = {}
        self._stored: set[int] = set()

    def layers(self) -> list[Any]:
        states = list(enumerate(self._layout.states))

        def layer(index: int, has_begun: tuple[bool, ...]) -> Any:
            own: dict[str, dict[int, int]] = {kind: {} for kind in cache_api.KINDS_OF_STATE}
            for place, state in states:
                if state.layer == index:
                    own[state.kind][state.key] = place
            shapes = {kind: {key: states[place][1].shape for key, place in each.items()} for kind, each in own.items()}
            entries = {kind: _Entries(places, self._fetch) for kind, places in own.items()}
            return cache_api.recurrent_layer(entries, shapes, has_begun)

        flags = enumerate(self._layout.has_begun)
        return [types.SimpleNamespace() if each is None else layer(index, each) for index, each in flags]

    def _put_away(self) -> None:
        for index in list(self._held):
            self._states.store(index, self._held.pop(index))
            self._stored.add(index)

    def _fetch(self, index: int) -> torch.Tensor:
        if index in self._stored:
            raise UnsupportedStep(f"{caller()} goes back to an earlier layer's state")
        if index not in self._held:
            states = self._layout.states
            if any(states[each].layer != states[index].layer for each in self._held):
                self._put_away()
            self._held[index] = self._states.load(index)
        return self._held[index]

    def finish(self) -> None:
        self._put_away()
        if len(self._stored) < len(self._layout.states):
            raise UnsupportedStep("the step does not update each state of the cache")
