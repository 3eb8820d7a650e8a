"""Queues calls that run out of memory because of calls in other threads. Within one engine, its scheduler does that.

Such a call first takes the memory of the prefix caches, and else tries again when another has ended. If that fails
too, new calls are held back, and it tries once more with the device to itself. If it runs out of memory even then, it
raises.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import torch

from ..cache import prefix_cache
from ..ops.devices import global_generator

Result = TypeVar("Result")

_PATIENCE = 60.0  # seconds in which no call makes a step. The others may be waiting for this one, in a callback.


@dataclass
class _Caller:
    device: torch.device
    failures: int = 0
    is_waiting: bool = False
    draws: bool = False  # from the device's global generator
    draws_alone: bool = True


_changed = threading.Condition()
_callers: dict[int, _Caller] = {}  # by thread, oldest first
_ended = _steps = 0


def note_progress() -> None:
    global _steps
    _steps += 1


def _wait_until(is_ready: Callable[[], bool]) -> None:
    while not is_ready():
        steps = _steps
        if not _changed.wait_for(is_ready, _PATIENCE) and steps == _steps:
            return


def _is_open(device: torch.device) -> bool:
    return all(each.failures < 2 or each.device != device for each in _callers.values())


@contextlib.contextmanager
def using(device: torch.device) -> Iterator[None]:
    """Around a whole call. One that is made inside another counts as part of that."""
    global _ended
    if (thread := threading.get_ident()) in _callers:
        yield
        return
    try:
        with _changed:
            _wait_until(lambda: _is_open(device))
            _callers[thread] = _Caller(device)
        yield
    finally:
        with _changed:
            _callers.pop(thread, None)
            _ended += 1
            _changed.notify_all()


def is_alone() -> bool:
    return len(_callers) < 2


def begin_drawing() -> Callable[[], None]:
    """Before a call's first draw. The result rewinds the generator, unless another call has sampled beside it."""
    with _changed:
        if (me := _callers.get(threading.get_ident())) is None:
            return lambda: None
        me.draws, generator = True, global_generator(me.device)
        if len(drawing := [each for each in _callers.values() if each.draws and each.device == me.device]) > 1:
            for each in drawing:
                each.draws_alone = False
        state = generator.get_state()

    def rewind() -> None:
        with _changed:
            if me.draws_alone:
                generator.set_state(state)

    return rewind


def attempt() -> int:
    """Before work that may run out of memory. `wait` takes the result."""
    return _ended


def wait(attempt: int) -> bool:
    """After running out of memory. Returns whether another try may do better."""
    with _changed:
        if (me := _callers.get(threading.get_ident())) is None:
            return False
        if prefix_cache.give_way(me.device):
            return True
        if me.failures >= 2:
            return False

        def others() -> list[_Caller]:
            return [each for each in _callers.values() if each is not me and each.device == me.device]

        def is_ready() -> bool:
            is_quiet = all(each.is_waiting for each in others())
            return is_quiet if me.failures > 1 else (is_quiet or attempt != _ended) and _is_open(me.device)

        if not others() and attempt == _ended:
            return False
        me.failures, me.is_waiting = me.failures + 1, True
        _changed.notify_all()
        try:
            _wait_until(is_ready)
        finally:
            me.is_waiting = False
    return True


def patiently(work: Callable[[], Result], can_repeat: Callable[[], bool]) -> Result:
    while True:
        before = attempt()
        try:
            return work()
        except torch.OutOfMemoryError as error:
            if not can_repeat():
                raise
            message = str(error)  # The error's frames hold on to memory.
            me = _callers.get(threading.get_ident())
            if is_alone() and before == _ended and not (me and prefix_cache.held_bytes(me.device)):
                raise
        if not wait(before):
            raise torch.OutOfMemoryError(message)
