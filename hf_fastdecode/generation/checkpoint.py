"""Decides what a checkpoint's own `generation_config.json` may ask of a patched call.

Its authors wrote it for stock or for another engine. Their penalties, samplers and `speculate` take effect. Keys that
would change a program in another way are skipped, and so is any value for which the call would raise.
"""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from .keywords import NEW

Result = TypeVar("Result")

_FOR_CALLS_ONLY = ("seed", "output_logprobs", "top_logprobs", "return_cache", "progress_bar")
_KEYS = (*NEW, "num_beam_groups", "diversity_penalty")  # A sampler's switch comes before its other settings.
_WRAPPERS = ("hf_fastdecode", "torch", "peft")


def _is_called_by_transformers() -> bool:
    """Pipelines, Whisper and trainers pass on a copy of the model's config, which their own caller never chose."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in _WRAPPERS:
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__", "").startswith("transformers.")


class CheckpointKeys:
    """Our keys that one call gets from the model's config, either directly or in a copy that is passed to it."""

    def __init__(self, model: Any, kwargs: dict[str, Any], log: Callable[[str, str], None]) -> None:
        """`log` is told the name of each key that is skipped, and why."""
        own, passed, self._log = vars(model.generation_config), kwargs.get("generation_config"), log
        self.in_use: list[str] = []
        self.skipped: frozenset[str] = frozenset()
        for name in (name for name in _KEYS if own.get(name) is not None and name not in kwargs):
            value = getattr(passed, name, None)
            if value is not None and repr(value) != repr(own[name]):
                continue
            if name in _FOR_CALLS_ONLY and (value is None or _is_called_by_transformers()):
                self.skipped |= {name}
                log(name, "Pass it to `generate()` if you want it.")
            else:
                self.in_use.append(name)

    def sift(self, attempt: Callable[[frozenset[str]], Result]) -> Result:
        """Calls `attempt` with the keys to skip: those for which it raises, unless it raises without them too."""
        skipped, names = self.skipped | set(self.in_use), list(self.in_use)
        attempt(skipped)
        for name in names:
            try:
                attempt(skipped - {name})
                skipped -= {name}
            except (TypeError, ValueError) as error:
                self.in_use.remove(name)
                self._log(name, str(error))
        self.skipped = skipped
        return attempt(skipped)
