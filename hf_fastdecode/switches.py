"""Which models are patched, and with what options. The tables are weak, and their values never refer to a model."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from .generation.call import Options

Table = weakref.WeakKeyDictionary[Any, Options | None]


class _Everyone:
    """The key of the options for models that have no entry of their own."""


class Block(NamedTuple):
    """An open `with patched(...)`."""

    models: Sequence[Any] | None  # None for all
    before: Table  # what it will put back


class Switches:
    """Not thread-safe: the caller must hold a lock."""

    def __init__(self) -> None:
        self._table: Table = Table()  # None opts a model out of the options for everyone
        self._blocks: list[Block] = []

    def __bool__(self) -> bool:
        return any(self._table.values())

    def get(self, model: Any) -> Options | None:
        return self._table.get(model, self._table.get(_Everyone))

    def set(self, models: Sequence[Any] | None, options: Options | None) -> None:
        if models is None:
            self._table.clear()
        self._table.update(dict.fromkeys([_Everyone] if models is None else models, options))

    def enter(self, models: Sequence[Any] | None, options: Options) -> Block:
        self._blocks.append(Block(models, self._table.copy()))
        self.set(models, options)
        return self._blocks[-1]

    def leave(self, block: Block) -> None:
        """Blocks may end in any order. One that began later keeps its models, and will put back what this one found."""
        index = next(index for index, each in enumerate(self._blocks) if each is block)
        del self._blocks[index]
        later = self._blocks[index:]
        tables = (self._table, block.before, *(each.before for each in later))
        for key in block.models or {key for table in tables for key in table}:
            heir = next((each.before for each in later if each.models is None or key in each.models), self._table)
            heir.pop(key, None)
            if key in block.before:
                heir[key] = block.before[key]
