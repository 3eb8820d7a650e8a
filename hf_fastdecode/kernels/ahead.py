"""Finds the kernels that some work needs before it runs, so that they compile side by side. It does not import Triton.

The work runs with its launches skipped, and each launch requests its kernel instead. So its results are garbage, and
it must be harmless to run again. Nothing ever runs on a slower stand-in meanwhile, whose rounding would make results
depend on when a compile ends.
"""

import contextlib
import enum
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import TypeVar

Result = TypeVar("Result")


class Urgency(enum.IntEnum):
    NEEDED = 0  # by a call in progress
    LIKELY = 1  # for the first call
    SPARE = 2  # for other calls. These take at most half the cores.


class Pass:
    """One run through the work."""

    def __init__(self, urgency: Urgency, *, skips: bool) -> None:
        self.urgency, self.skips = urgency, skips
        self.seen: set[Hashable] = set()  # variants, most of which come again in each layer


class Patience:
    """How long a call has waited for the compiler, which is logged once."""

    waited, has_told = 0.0, False


_pass: ContextVar[Pass | None] = ContextVar("pass", default=None)
_patience: ContextVar[Patience | None] = ContextVar("patience", default=None)
current_pass = _pass.get


def _run(work: Callable[[], Result], ahead: Pass) -> Result:
    token = _pass.set(ahead)
    try:
        return work()
    finally:
        _pass.reset(token)


def request_kernels(work: Callable[[], object], urgency: Urgency) -> None:
    """Starts the compiles of the kernels that are not on disk, and does not wait for them."""
    _run(work, Pass(urgency, skips=True))


def run_compiled(work: Callable[[], Result], meanwhile: Callable[[], None]) -> Result:
    """Runs `work`. From its first missing kernel on, that run only requests the others, and a second run follows."""
    result = _run(work, ahead := Pass(Urgency.NEEDED, skips=False))
    if not ahead.skips:
        return result
    del result
    meanwhile()
    return work()


def current_patience() -> Patience:
    return _patience.get() or Patience()


@contextlib.contextmanager
def one_call() -> Iterator[None]:
    """The waits inside the block count as one, also those of inner blocks."""
    token = _patience.set(current_patience())
    try:
        yield
    finally:
        _patience.reset(token)
