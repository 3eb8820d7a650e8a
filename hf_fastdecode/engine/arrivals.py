"""Lets calls that begin together prepare their inputs one after another.

That work is all Python. Done side by side it takes two or three times as long, as the threads fight over the GIL.
"""

import contextlib
import math
import threading
import time
from collections.abc import Iterator

TURN = 0.02  # seconds, after which the next call begins in any case
_LONGEST_QUEUE = 64  # turns. After a fork, the calls ahead may never come to theirs.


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
        for _ in range(_LONGEST_QUEUE):
            if before is None or before.is_ready.is_set() or time.monotonic() > before.began + TURN:
                break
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
