"""Notices when a callback uses a passed cache, which is out of date while the newest keys are in the paged cache."""

import functools
from collections.abc import Callable
from typing import Any

from ..hf import cache_api

TOUCH = object()
_armed: dict[int, "Tripwire"] = {}  # by the id of a watched object


def _touch(watched: Any) -> None:
    if (wire := _armed.get(id(watched))) is not None:
        wire.on_touch()


@functools.cache
def _watching(cls: type) -> type:
    def read(self: Any, name: str) -> Any:
        if (wire := _armed.get(id(self))) is not None and (value := wire.peek(self, name)) is not TOUCH:
            return value
        _touch(self)
        return object.__getattribute__(self, name)

    def write(self: Any, name: str, value: Any) -> None:
        _touch(self)
        object.__setattr__(self, name, value)

    return cache_api.unregistered_subclass(cls, {"__getattribute__": read, "__setattr__": write})


class Tripwire:
    """While it is armed, reading or setting any attribute of the objects first calls `on_touch`.

    It works by swapping each object's class for a subclass.
    """

    def __init__(
        self,
        objects: list[Any],
        on_touch: Callable[[], None],
        peek: Callable[[Any, str], Any] = lambda each, name: TOUCH,
    ) -> None:
        """`peek` may give an attribute's value without that."""
        self.on_touch, self.peek = on_touch, peek
        self._classes: list[tuple[Any, Any]] = [(each, type(each)) for each in objects]

    def arm(self) -> None:
        for each, cls in self._classes:
            _armed[id(each)] = self
            object.__setattr__(each, "__class__", _watching(cls))

    def disarm(self) -> None:
        for each, cls in self._classes:
            object.__setattr__(each, "__class__", cls)
            _armed.pop(id(each), None)
