"""Runs calls in threads of their own."""

import contextlib
import threading
import time
from typing import Any, NamedTuple
from unittest import mock

import hf_fastdecode as fd
from hf_fastdecode.engine import memory, sharing

TIMEOUT = 120  # seconds. On a GPU a call may have kernels to compile.


class Outcome(NamedTuple):
    value: Any  # or the exception
    run: Any


class Caller(threading.Thread):
    def __init__(self, model, call, delay=0.0):
        """`call` is the keywords of `generate()`, or a function that makes the call."""
        super().__init__(daemon=True)
        self.model, self.call, self.delay = model, call, delay
        self.start()

    def run(self):
        time.sleep(self.delay)
        try:
            value = self.call() if callable(self.call) else self.model.generate(**self.call)
        except BaseException as error:
            value = error.with_traceback(None)
        self._outcome = Outcome(value, fd.last_run(self.model))

    def outcome(self):
        self.join(TIMEOUT)
        assert not self.is_alive(), "a call is stuck"
        return self._outcome


@contextlib.contextmanager
def arriving_together(count):
    """The first so many calls all reach their engines before any of them takes a step."""
    barrier, join, arrived = threading.Barrier(count), sharing.Engine.join, []

    def join_and_wait(member):
        engine = join(member)
        arrived.append(None)
        if len(arrived) <= count:
            barrier.wait(TIMEOUT)
        return engine

    # However busy the machine is, a quick callback then keeps its place in the next step.
    with mock.patch.object(sharing.Engine, "join", join_and_wait), mock.patch.object(sharing, "GRACE", 0.5):
        yield


def together(model, *calls):
    with arriving_together(len(calls)):
        outcomes = [each.outcome() for each in [Caller(model, call) for call in calls]]
    assert_all_have_left()
    return outcomes


def assert_all_have_left():
    assert not sharing._engines and not memory._callers
