"""Takes this package's keywords out of one call, and takes them again if the checkpoint's own prove unusable."""

from collections.abc import Callable, Container
from dataclasses import replace
from typing import Any, TypeVar

from ..hf import loops
from .checkpoint import UNUSABLE, CheckpointKeys
from .keywords import Keywords, take_keywords

Result = TypeVar("Result")


class Intake:
    def __init__(self, model: Any, warn: Callable[[Any, str, str, str], None]) -> None:
        self._model, self._warn = model, warn
        self.keywords = Keywords()
        self.wrapper = loops.generate_wrapper(model)
        self.is_moved = False  # from stock's assisted decoding, so that `speculate` is not among the arguments

    def take(self, kwargs: dict[str, Any], defaults: Any) -> dict[str, Any]:
        """Keeps this package's keywords, and returns those for stock."""
        self._arguments, self._checkpoint = (kwargs, defaults), CheckpointKeys(self._model, kwargs)
        return self.skipping_unusable_keys(lambda: self._take(self._checkpoint.skipped), takes_them=True)

    def skipping_unusable_keys(self, work: Callable[[], Result], *, takes_them: bool = False) -> Result:
        """Does `work`, without any key of the checkpoint's config for which it would raise."""
        checkpoint = self._checkpoint
        try:
            result = work()
        except UNUSABLE:
            if not checkpoint.in_use:
                raise
            checkpoint.sift(self._take if takes_them else lambda skipped: (self._take(skipped), work()))
            self._take(checkpoint.skipped)
            result = work()
        for name, why in checkpoint.skipped.items():
            self._warn(self._model, name, why, f"ignores `{name}` in the model's generation config")
        return result

    def _take(self, skipped: Container[str]) -> dict[str, Any]:
        keywords, kwargs = take_keywords(*self._arguments, skipped)
        self.keywords = replace(keywords, speculate=self.keywords.speculate) if self.is_moved else keywords
        for name in ("output_logprobs", "top_logprobs"):
            if self.wrapper and getattr(self.keywords, name):
                raise ValueError(f"`{name}` cannot be honoured, because {self.wrapper}.generate would drop it.")
        if self.wrapper and (names := list(self.keywords.per_prompt())):
            raise ValueError(f"`{names[0]}` must be one value, because {self.wrapper}.generate may regroup the batch.")
        return kwargs
