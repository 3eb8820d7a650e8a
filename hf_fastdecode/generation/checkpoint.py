"""Decides what a checkpoint's own `generation_config.json` may ask of a patched call.

Its authors wrote it for stock or for another engine. Their penalties, samplers and `speculate` take effect. Keys that
would change a program in another way are skipped, and so is any value for which the call would raise.
"""

from collections.abc import Callable, Container
from traceback import walk_stack
from typing import Any

from ..grammars.constraints import KEYWORDS
from .keywords import NEW

UNUSABLE = (TypeError, ValueError, OverflowError)  # what a bad value raises
_FOR_CALLS_ONLY = ("seed", "output_logprobs", "top_logprobs", "return_cache", "progress_bar", *KEYWORDS)
_KEYS = (*NEW, "num_beam_groups", "diversity_penalty")  # A sampler's switch comes before its other settings.


def _is_called_by_transformers() -> bool:
    """Pipelines, Whisper and trainers pass on a copy of the model's config, which their own caller never chose."""
    return any(frame.f_globals.get("__name__", "").startswith("transformers.") for frame, _ in walk_stack(None))


class CheckpointKeys:
    """Our keys that one call gets from the model's config, either directly or in a copy that is passed to it."""

    def __init__(self, model: Any, kwargs: dict[str, Any]) -> None:
        own, passed = vars(model.generation_config), kwargs.get("generation_config")
        self.in_use: list[str] = []
        self.skipped: dict[str, str] = {}  # each with the reason
        for name in (name for name in _KEYS if own.get(name) is not None and name not in kwargs):
            value = getattr(passed, name, None)
            if value is not None and repr(value) != repr(own[name]):
                continue
            if name in _FOR_CALLS_ONLY and (
                value is None or passed is model.generation_config or _is_called_by_transformers()
            ):
                self.skipped[name] = "Pass it to `generate()` if you want it."
            else:
                self.in_use.append(name)

    def sift(self, attempt: Callable[[Container[str]], object]) -> None:
        """Adds the keys one at a time, and skips each that makes `attempt(keys_to_leave_out)` raise.

        An error with all of them left out is the call's own, and is raised.
        """
        untried, self.in_use = self.in_use, []
        attempt({*self.skipped, *untried})
        while untried:
            name = untried.pop(0)
            try:
                attempt({*self.skipped, *untried})
                self.in_use.append(name)
            except UNUSABLE as error:
                self.skipped[name] = str(error)
