"""`rowwise`, which marks a logits processor as safe to run on any subset of a batch's rows."""

import reprlib
from typing import Any

import torch
from transformers import LogitsProcessor

from .grammar import GrammarLogitsProcessor


class Rowwise(LogitsProcessor):
    def __init__(self, processor: Any) -> None:
        self.processor, self._label = processor, getattr(processor, "__name__", type(processor).__name__)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        result = self.processor(input_ids, scores)
        if getattr(result, "dtype", None) != scores.dtype or result.shape != scores.shape:
            raise TypeError(
                f"Under `rowwise`, {self._label} must return scores of the shape and dtype that it is given."
            )
        return result


def rowwise(processor: Any) -> Any:
    """Wraps a logits processor, and promises that it is a pure function of each row's own ids and scores.

    Rows that have ended may then leave the batch. So it may be given any of the call's rows, and cannot tell which
    from their places. It may write into the scores, but must change nothing else.
    """
    if not callable(processor) or isinstance(processor, type):
        raise TypeError(f"`rowwise` takes a logits processor or a function, but got {reprlib.repr(processor)}.")
    return processor if isinstance(processor, Rowwise | GrammarLogitsProcessor) else Rowwise(processor)
