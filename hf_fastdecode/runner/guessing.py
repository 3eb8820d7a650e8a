"""Lets a prefill's first chunk, or the checksum of the weights, run on the GPU while the host checks the guards.

If a model was in one state for two calls, the next guesses that it still is, and replays that state's prefill. The
guess is confirmed before anything is drawn. If it was wrong, the call drops the logits and starts again.
"""

import weakref
from typing import Any

import torch

from ..model.guards import Guards
from ..model.survey import process_settings


class WrongGuess(Exception):
    pass


def _surroundings(model: Any, device: torch.device) -> tuple[Any, ...]:
    """Ids are checked against the vocabulary of now, and must not index past an earlier embedding."""
    return id(model), device, process_settings(device), model.config.get_text_config(decoder=True).vocab_size


def _places(storages: list[Any]) -> list[tuple[int, int]]:
    return [(each.data_ptr(), each.nbytes()) for each in storages]


class Guess:
    """It keeps no weight alive."""

    def __init__(self, model: Any, device: torch.device, guards: Guards) -> None:
        self._surroundings, self._places = _surroundings(model, device), _places(guards.storages)
        self._storages = list(map(weakref.ref, guards.storages))

    def hold(self, model: Any, device: torch.device) -> list[Any] | None:
        """All the memory that the state's graphs read, if it is still there. Replaying one then does no harm."""
        storages = [each() for each in self._storages]
        if any(each is None for each in storages) or _places(storages) != self._places:
            return None
        return storages if _surroundings(model, device) == self._surroundings else None
