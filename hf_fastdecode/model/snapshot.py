"""Tells in tens of microseconds whether any of a model's containers or tensors has been touched."""

import itertools
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from .code import Code, Places, contents


class _Entries:
    """Some entries of some tables. Whole tables, such as that of `torch.Tensor`, would take too long to compare."""

    def __init__(self, wanted: list[tuple[Mapping[str, Any], set[str]]]) -> None:
        present = [(table, names & table.keys()) for table, names in wanted]
        self._getters = [(operator.itemgetter(*names), table) for table, names in present if names]
        self._absent = [(table.keys(), missing) for table, names in wanted if (missing := names - table.keys())]
        self._values = [get(table) for get, table in self._getters]

    def are_current(self) -> bool:
        is_same = [get(table) for get, table in self._getters] == self._values
        return is_same and (not self._absent or all(keys.isdisjoint(names) for keys, names in self._absent))


def _by_table(places: Places) -> list[tuple[Mapping[str, Any], set[str]]]:
    tables: dict[int, tuple[Mapping[str, Any], set[str]]] = {}
    for (key, name), table in places.items():
        tables.setdefault(key, (table, set()))[1].add(name)
    return list(tables.values())


class Snapshot:
    """Lists compare their entries by identity first, in C, so a live container equals its shallow copy at little cost.

    Most of a module's tables are empty, and those need only stay so.
    """

    def __init__(self, containers: list[Any], tensors: list[torch.Tensor], places: Places, codes: list[Code]) -> None:
        """Of the tables in `places`, only the entries with those names count. Of classes, those that `codes` name."""
        words = set[str]().union(*(each for code in codes for each in (code.words, code.names)))
        self._classes = list({cls: table for code in codes for cls, table in code.namespaces.items()}.values())
        named = [(table, words & table.keys()) for table in self._classes]
        places = places | {place: table for code in codes for place, table in code.places.items()}
        self._entries, self._sizes = _Entries([*named, *_by_table(places)]), list(map(len, self._classes))
        self._cells = [each for code in codes for each in code.cells]
        self._arrays = [each for each in containers if isinstance(each, np.ndarray)]
        others = [each for each in containers if not isinstance(each, np.ndarray)]
        self._empty = list(itertools.filterfalse(None, others))
        self._live = list(filter(None, others))
        self._copies = [each.copy() for each in self._live]
        self.tensors = tensors
        self._facts = self._read_facts()

    def _read_facts(self) -> tuple[list[Any], ...]:
        """What can change inside an object that stays the same."""
        if not (self.tensors or self._arrays):
            return ()
        with torch._C.DisableTorchFunctionSubclass():
            layouts = [list(map(read, self.tensors)) for read in (torch.Tensor.data_ptr, torch.Tensor.stride)]
        return *layouts, [each.tobytes() for each in self._arrays]

    def is_current(self) -> bool:
        try:
            if any(self._empty) or self._live != self._copies or list(map(len, self._classes)) != self._sizes:
                return False
            are_cells_same = not self._cells or all(contents(cell) is value for cell, value in self._cells)
            return are_cells_same and self._entries.are_current() and self._read_facts() == self._facts
        except Exception:  # an entry was deleted, or replaced with something that `==` cannot answer for, as a tensor
            return False
