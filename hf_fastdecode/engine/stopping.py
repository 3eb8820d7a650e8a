"""Splits stopping criteria into those that the kernels check and those that must be called."""

import math
import sys
from typing import Any, NoReturn

import torch
from transformers import EosTokenCriteria, MaxLengthCriteria, StoppingCriteriaList, StopStringCriteria


def whole_length(limit: Any) -> int:
    """The first length that reaches a limit. Stock only compares with it, so it may be any kind of number."""
    return sys.maxsize if limit >= 2**62 else math.ceil(limit)


def cannot_sample(row: int, step: int, unit: str = "row") -> NoReturn:
    raise RuntimeError(f"Cannot sample {unit} {row} at step {step}: its scores hold NaN or +inf, or are all -inf.")


class Stopping:
    def __init__(self, criteria: Any, *, pads_finished: bool) -> None:
        """Unless the loop `pads_finished` rows, the kernels know nothing of their ends."""
        self.pads_finished = pads_finished
        self.end_ids: list[int] = []
        self.max_length = sys.maxsize
        self._lengths: list[Any] = []
        self.others = criteria
        if type(criteria) is not StoppingCriteriaList:
            return
        self.others = StoppingCriteriaList()
        for criterion in criteria:
            if type(criterion) is MaxLengthCriteria:
                self.max_length = min(self.max_length, whole_length(criterion.max_length))
                self._lengths.append(criterion)
            elif type(criterion) is EosTokenCriteria and pads_finished:
                self.end_ids += criterion.eos_token_id.flatten().tolist()
            else:
                self.others.append(criterion)

    @property
    def calls_back(self) -> bool:
        """Whether any of the `others` is more than stock's stop strings, which stay on the device and keep no state."""
        is_list = type(self.others) is StoppingCriteriaList
        return not is_list or any(type(each) is not StopStringCriteria for each in self.others)

    @property
    def longest_string(self) -> int:
        """In ids at most, unless it `calls_back`."""
        return max(each.maximum_token_len for each in self.others)

    def check_strings(self, ids: torch.Tensor) -> torch.Tensor:
        """Unless it `calls_back`. Stock takes any id past its tables for no text, as a negative one here must be."""
        return self.others(ids.where(ids >= 0, 2**31), None)

    def warn_of_length(self, ids: torch.Tensor) -> None:
        length = ids.shape[1]
        for criterion in self._lengths:
            if length > (criterion.max_position_embeddings or length):
                criterion(ids, None)
