"""Finds the step that ends a call, from flags on the device."""

from collections.abc import Callable
from typing import Any

import torch

PATIENCE = 4  # steps. More would save few waits, and each step that is run past the end takes its time.


class Lookout:
    """`is_end` takes a step's flags, as a list, and its index. It may raise."""

    def __init__(self, is_end: Callable[[Any, int], bool]) -> None:
        self._is_end = is_end
        self._unread: list[tuple[torch.Tensor, torch.cuda.Event | None]] = []
        self._read = 0
        self.overrun = 0  # steps taken after the one that ended the call

    def post(self, flags: torch.Tensor) -> None:
        """Takes the newest step's flags. Work that is queued after this is not waited for."""
        copied = flags.to("cpu", non_blocking=flags.is_cuda, copy=True)
        self._unread.append((copied, torch.cuda.current_stream(flags.device).record_event() if flags.is_cuda else None))

    def sees_end(self, *, now: bool) -> bool:
        """Waits for the newest flags if the answer is needed `now`.

        Otherwise it waits only once in `PATIENCE` steps, and never for the newest, so the device always has work.
        """
        if not now and len(self._unread) <= PATIENCE:
            return False
        ready = len(self._unread) - (not now)
        if (event := self._unread[ready - 1][1]) is not None:
            event.synchronize()
        for _ in range(ready):
            if self._is_end(self._unread.pop(0)[0].tolist(), self._read):
                self.overrun = len(self._unread)
                return True
            self._read += 1
        return False
