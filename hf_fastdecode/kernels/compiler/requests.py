"""The program's side of the compile server. It has no thread, and nothing of it needs an end."""

import array
import contextlib
import functools
import os
import pickle
import socket
import sys
import threading
import time
import weakref

from ..ahead import Urgency
from .variants import Variant

IDLE_SECONDS = 30  # after which the server leaves
# It must not keep the program's other files open, since somebody may be waiting for them to close.
_START = "import os; os.closerange(3, 2**16); from {}.server import main; main()"


class _Connection:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.channel: socket.socket | None = None
        self.pid, self._started_at = 0, -float("inf")

    def close(self) -> None:
        if self.channel is not None:
            self.channel.close()
            self.channel = None

    def _start(self) -> socket.socket:
        """In a process group of its own, which the terminal's Ctrl-C does not reach."""
        self.close()
        with contextlib.suppress(ChildProcessError):
            if self.pid:
                os.waitpid(self.pid, os.WNOHANG)
        self.pid, self._started_at = 0, time.monotonic()
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)  # An interrupt cannot cut a message in two.
        weakref.finalize(self, ours.close)
        with theirs:
            ours.setblocking(True)
            theirs.setblocking(True)
            files = [(os.POSIX_SPAWN_DUP2, theirs.fileno(), 0)]
            silence = [(os.POSIX_SPAWN_OPEN, output, os.devnull, os.O_WRONLY, 0) for output in (1, 2)]
            paths = [os.path.dirname(sys.modules["hf_fastdecode"].__path__[0]), *map(os.path.abspath, sys.path)]
            start = f"import sys; sys.path[:] = {paths!r}; {_START.format(__package__)}"
            environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
            self.pid = os.posix_spawn(
                sys.executable, [sys.executable, "-c", start], environment, file_actions=[*files, *silence], setpgroup=0
            )
        self.channel = ours
        return ours

    def send(self, message: bytes, pipes: list[int]) -> None:
        """A server that has ended before it could have been idle is broken, and is not started again at once."""
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", pipes))] * bool(pipes)
        with self.lock:
            with contextlib.suppress(OSError):
                if self.channel is not None:
                    self.channel.sendmsg([message], rights, socket.MSG_NOSIGNAL)
                    return
            with contextlib.suppress(OSError):
                if time.monotonic() > self._started_at + IDLE_SECONDS:
                    self._start().sendmsg([message], rights, socket.MSG_NOSIGNAL)


_connection = _Connection()


def _leave_to_the_parent() -> None:
    global _connection
    _connection.close()
    _connection = _Connection()


@functools.cache
def _watch_for_forks() -> None:
    os.register_at_fork(after_in_child=_leave_to_the_parent)


def request(variant: Variant, urgency: Urgency, pipe: int | None = None) -> None:
    """Returns at once. The server writes to any `pipe` when the compile has ended."""
    _watch_for_forks()
    _connection.send(pickle.dumps((variant, urgency)), [] if pipe is None else [pipe])
