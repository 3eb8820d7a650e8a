"""Tells in tens of microseconds whether any of a model's containers or tensors has been touched."""

import itertools
from typing import Any

import numpy as np
import torch

from .code import Code, GlobalNames, Places, contents


class Snapshot:
    """Lists compare their entries by identity first, in C, so a live container equals its shallow copy at little cost.

    Most of a module's tables are empty, and those need only stay so.
    """

    def __init__(self, containers: list[Any], tensors: list[torch.Tensor], places: Places, codes: list[Code]) -> None:
        """Of the tables in `places`, only the entries with those names count."""
        self._globals = GlobalNames(places | {place: table for code in codes for place, table in code.places.items()})
        self._cells = [each for code in codes for each in code.cells]
        containers = [*containers, *{cls: table for code in codes for cls, table in code.namespaces.items()}.values()]
        self._arrays = [each for each in containers if isinstance(each, np.ndarray)]
        others = [each for each in containers if not isinstance(each, np.ndarray)]
        self._empty = list(itertools.filterfalse(None, others))
        self._live = list(filter(None, others))
        self._copies = [each.copy() for each in self._live]
        self._tensors = tensors
        self._facts = self._read_facts()

    def _read_facts(self) -> tuple[list[Any], ...]:
        """What can change inside an object that stays the same."""
        with torch._C.DisableTorchFunctionSubclass():
            layouts = [list(map(read, self._tensors)) for read in (torch.Tensor.data_ptr, torch.Tensor.stride)]
        return *layouts, [each.tobytes() for each in self._arrays]

    def is_current(self) -> bool:
        try:
            same = not any(self._empty) and self._live == self._copies and self._globals.are_current()
            return (
                same
                and all(contents(cell) is value for cell, value in self._cells)
                and self._read_facts() == self._facts
            )
        except Exception:  # an entry was replaced, and is a tensor or something else that `==` cannot answer for
            return False
