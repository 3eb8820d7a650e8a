"""The `layers` of a cache that `generate()` returns. A layer is copied out of the paged cache when it is first used."""

import threading
from collections.abc import Callable, Iterator
from typing import Any, SupportsIndex


class LazyLayers(list):
    """A list of transformers' own layers, which fills each in before handing it out. A copy is a plain list."""

    def __init__(self, layers: list[Any], fills: dict[int, Callable[[], None]]) -> None:
        """`fills` maps a layer's `id` to the function that gives it its keys and values."""
        super().__init__(layers)
        self._fills, self._lock = fills, threading.Lock()

    def _complete(self, layer: Any) -> Any:
        if self._fills:
            with self._lock:
                if id(layer) in self._fills:
                    self._fills[id(layer)]()
                    del self._fills[id(layer)]
        return layer

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return list(map(self._complete, found)) if isinstance(index, slice) else self._complete(found)

    def __iter__(self) -> Iterator[Any]:
        return map(self._complete, super().__iter__())

    def __reversed__(self) -> Iterator[Any]:
        return map(self._complete, super().__reversed__())

    def pop(self, index: SupportsIndex = -1) -> Any:
        return self._complete(super().pop(index))

    def copy(self) -> list[Any]:
        return self[:]

    def __add__(self, other: Any) -> Any:
        return self[:] + other

    def __radd__(self, other: Any) -> Any:
        return other + self[:]

    def __mul__(self, times: SupportsIndex) -> Any:
        return self[:] * times

    __rmul__ = __mul__

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return list, (self[:],)
