"""Lets calls that begin together prepare their inputs one after another.

That work is all Python. Done side by side it takes two or three times as long, as the threads fight over the GIL.
"""

import contextlib
import math
import threading
import time
from collections.abc import Iterator

TURN = 0.02  # seconds, after which the next call begins in any case


class _Arrival:
    def __init__(self) -> None:
        self.is_ready, self.began, self.has_queued = threading.Event(), math.inf, False


_lock, _own = threading.Lock(), threading.local()
_last: _Arrival | None = None


@contextlib.contextmanager
def in_turn() -> Iterator[None]:
    """Around a whole call. Its turn ends at `ready`."""
    global _last
    own = _own.arrival = _Arrival()
    try:
        with _lock:
            before, _last = _last, own
        while before is not None and not before.is_ready.is_set() and time.monotonic() < before.began + TURN:
            own.has_queued = True
            before.is_ready.wait(min(before.began + TURN - time.monotonic(), TURN))
        own.began = time.monotonic()
        yield
    finally:
        own.is_ready.set()


def ready() -> None:
    if (own := getattr(_own, "arrival", None)) is not None:
        own.is_ready.set()


def await_queue() -> bool:
    """Waits for one turn at most, and returns whether any calls were queued."""
    if (last := _last) is None or not last.has_queued or last.is_ready.is_set():
        return False
    last.is_ready.wait(TURN)
    return True
