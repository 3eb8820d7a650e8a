"""The programs that a model keeps between calls."""

import threading
from collections.abc import Hashable

from .graphs import releasing
from .program import Program

MOST_KEPT = 16
MOST_BYTES = 2**28  # in all but the newest


class Shelf:
    """A call takes its program off the shelf, so no two calls ever share one. The least recently used are dropped.

    In a program's place there may be the reason why none could be made, which saves trying again.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: list[tuple[Hashable, Program | str]] = []

    def __len__(self) -> int:
        return len(self._entries)

    def take(self, key: Hashable) -> Program | str | None:
        with self._lock:
            for index in reversed(range(len(self._entries))):
                if self._entries[index][0] == key:
                    return self._entries.pop(index)[1]
        return None

    def put(self, key: Hashable, program: Program | str) -> None:
        with self._lock:
            if self._is_full():
                with releasing():
                    while self._is_full():
                        del self._entries[0]
            self._entries.append((key, program))

    def _is_full(self) -> bool:
        size = sum(each.size for _, each in self._entries if isinstance(each, Program))
        return len(self._entries) >= MOST_KEPT or size > MOST_BYTES

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
