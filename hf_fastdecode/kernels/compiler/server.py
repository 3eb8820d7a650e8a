"""The compile server: a helper process that forks a child for each variant. It uses no GPU, and imports no PyTorch.

Triton's front end is Python, so threads would hold the GIL against each other and against the user's program. They
would also be caught in mid-compile by a fork or an exit.

Requests come on a socket, which is its standard input. Results go to disk. A request may bring a pipe, which is told
when the compile has ended, whether or not it worked. The server leaves when the socket closes, or after some idle time.
"""

import contextlib
import gc
import os
import pickle
import selectors
import signal
import socket
import tempfile
import threading
from dataclasses import dataclass, field

from triton.runtime.cache import triton_key

from ..ahead import Urgency
from . import variants
from .requests import IDLE_SECONDS

_MOST_CHILDREN = 12  # of up to 300 MB each
_LONGEST_MESSAGE = 2**17
_DEFAULTS = {"TRITON_DISABLE_LINE_INFO": "1", "TRITON_STORE_BINARY_ONLY": "1"}  # which save time and disk


@dataclass
class _Job:
    variant: variants.Variant
    urgency: Urgency
    waiters: list[int] = field(default_factory=list)  # their pipes
    child: int | None = None


def _compile_and_exit(variant: variants.Variant) -> None:
    """Whoever needs a variant that has failed compiles it again, and so gets the whole exception."""
    try:
        os.close(0)
        for name in variants.environment():
            del os.environ[name]
        os.environ.update(_DEFAULTS | variant.environment)
        if variants.fetch(variant) is None:
            variants.build(variant)
    finally:
        os._exit(0)


class _Server:
    def __init__(self, channel: socket.socket) -> None:
        self._channel, self._selector = channel, selectors.PollSelector()
        self._selector.register(channel, selectors.EVENT_READ)
        self._jobs: dict[str, _Job] = {}
        cores = min(len(os.sched_getaffinity(0)), _MOST_CHILDREN)
        self._room = {Urgency.NEEDED: cores, Urgency.LIKELY: cores, Urgency.SPARE: max(cores // 2, 1)}

    def _receive(self) -> bool:
        message, pipes, _, _ = socket.recv_fds(self._channel, _LONGEST_MESSAGE, 1)
        if message:
            variant, urgency = pickle.loads(message)
            job = self._jobs.setdefault(repr(variant), _Job(variant, urgency))
            job.urgency, job.waiters = min(job.urgency, urgency), job.waiters + pipes
        return bool(message)

    def _start_jobs(self) -> None:
        """A job never waits for a less urgent one."""
        for key, job in sorted(self._jobs.items(), key=lambda each: each[1].urgency):
            ahead = sum(each.child is not None and each.urgency <= job.urgency for each in self._jobs.values())
            if job.child is None and ahead < self._room[job.urgency]:
                ended, alive = os.pipe()
                if not (child := os.fork()):
                    _compile_and_exit(job.variant)
                os.close(alive)
                job.child = child
                self._selector.register(ended, selectors.EVENT_READ, key)

    def _finish(self, ended: int, job: _Job) -> None:
        self._selector.unregister(ended)
        os.close(ended)
        os.waitpid(job.child or 0, 0)
        for pipe in job.waiters:
            with contextlib.suppress(BrokenPipeError):  # The waiter has been interrupted.
                os.write(pipe, b".")
            os.close(pipe)

    def run(self) -> None:
        while events := self._selector.select(None if self._jobs else IDLE_SECONDS):
            while events:  # All requests are read first, since the last may be the most urgent.
                for source, _ in events:
                    if source.data is not None:
                        self._finish(source.fd, self._jobs.pop(source.data))
                    elif not self._receive():
                        return
                events = self._selector.select(0)
            self._start_jobs()


def main() -> None:
    gc.disable()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # which the user's program may have ignored
    hashing = threading.Thread(target=triton_key)  # It reads 400 MB, without the GIL.
    hashing.start()
    variants.settle_cache_keys()
    hashing.join()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as tempfile.tempdir:  # for the assembler's files
        try:
            _Server(socket.socket(fileno=0)).run()
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            os.killpg(os.getpid(), signal.SIGTERM)
