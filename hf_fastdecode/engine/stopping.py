"""Splits stopping criteria into those that the kernels check and those that must be called."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import torch
from transformers import EosTokenCriteria, MaxLengthCriteria, MaxTimeCriteria, StoppingCriteriaList, StopStringCriteria

from ..hf.as_shipped import is_as_shipped


def whole_length(limit: Any) -> int:
    """The first length that reaches a limit. Stock only compares with it, so it may be any kind of number."""
    return sys.maxsize if limit >= 2**62 else math.ceil(limit)


class Stopping:
    def __init__(self, criteria: Any, *, pads_finished: bool, exposed: Sequence[Any] = ()) -> None:
        """Unless the loop `pads_finished` rows, the kernels know nothing of their ends.

        Callbacks may change the `exposed` criteria at any time, so those are called.
        """
        self.pads_finished = pads_finished
        self.end_ids: list[int] = []
        self.max_length = self.stated_length = sys.maxsize  # The second also counts criteria that are called.
        self._lengths: list[tuple[Any, Any]] = []  # each criterion, with the limit that it began with
        self._is_cut_short = False
        self.others = criteria
        self.calls_back = True  # unless the `others` are stock's stop strings, which stay on the device
        if not is_as_shipped(criteria, StoppingCriteriaList):
            return
        self.others = StoppingCriteriaList()
        for criterion in criteria:
            is_fixed = not any(criterion is each for each in exposed)
            if is_length := is_as_shipped(criterion, MaxLengthCriteria):
                self.stated_length = min(self.stated_length, whole_length(criterion.max_length))
            if is_fixed and is_length:
                self.max_length = min(self.max_length, whole_length(criterion.max_length))
                self._lengths.append((criterion, criterion.max_length))
            elif is_fixed and is_as_shipped(criterion, EosTokenCriteria) and pads_finished:
                self.end_ids += criterion.eos_token_id.flatten().tolist()
            else:
                self.others.append(criterion)
        self.calls_back = not all(is_as_shipped(each, StopStringCriteria) for each in self.others)

    @property
    def runs_other_code(self) -> bool:
        """Whether a criterion that is called may do more than give its answer."""
        if not is_as_shipped(self.others, StoppingCriteriaList):
            return True
        return not all(is_as_shipped(each, StopStringCriteria, MaxTimeCriteria) for each in self.others)

    def is_cut_short(self) -> bool:
        """Whether another thread has lowered a criterion's `max_length`, a common way to cancel. Ours follows it."""
        for criterion, first in self._lengths:
            if criterion.max_length is not first and (length := whole_length(criterion.max_length)) < self.max_length:
                self.max_length, self._is_cut_short = length, True
        return self._is_cut_short

    @property
    def longest_string(self) -> int:
        """In ids at most, unless it `calls_back`."""
        return max(each.maximum_token_len for each in self.others)

    def check_strings(self, ids: torch.Tensor) -> torch.Tensor:
        """Unless it `calls_back`. Stock takes any id past its tables for no text, as a negative one here must be."""
        return self.others(ids.where(ids >= 0, 2**31), None)

    def warn_of_length(self, ids: torch.Tensor) -> None:
        length = ids.shape[1]
        for criterion, _ in self._lengths:
            if length > (criterion.max_position_embeddings or length):
                criterion(ids, None)
