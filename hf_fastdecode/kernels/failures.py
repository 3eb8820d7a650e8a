"""What is raised, logged and noted when a kernel cannot be compiled or loaded. It does not import Triton."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from contextvars import ContextVar

logger = logging.getLogger("hf_fastdecode")

_reasons: dict[Callable[..., None], str] = {}  # by kernel, from its first failure
_open_lists: ContextVar[tuple[list[str], ...]] = ContextVar("open_lists", default=())


class KernelUnavailable(RuntimeError):
    """A kernel could not be compiled or loaded. It has not been launched, so its PyTorch reference can take over."""


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def log_failure(kernel: Callable[..., None], error: Exception) -> str:
    """Warns once for a kernel, however many of its variants fail. Returns the reason."""
    if kernel not in _reasons:
        cause = f"it could not be compiled or loaded ({describe(error)})"
        _reasons[kernel] = f"The Triton kernel `{kernel.__name__}` did not run, because {cause}."
        logger.warning("%s PyTorch does its work instead, more slowly.", _reasons[kernel])
        logger.debug("The whole error follows.", exc_info=error)
    return _reasons[kernel]


def has_any_failed() -> bool:
    return bool(_reasons)


def note_failure(reason: str) -> None:
    for reasons in _open_lists.get():
        if reason not in reasons:
            reasons.append(reason)


@contextlib.contextmanager
def noting_failures() -> Iterator[list[str]]:
    """Yields a list that gets one sentence for each kernel that is unavailable inside the block, in this context."""
    reasons: list[str] = []
    token = _open_lists.set((*_open_lists.get(), reasons))
    try:
        yield reasons
    finally:
        _open_lists.reset(token)
