"""Lets the calls of several threads share one loop. There is no thread of our own.

One of the waiting callers is the *driver*, which runs the loop for all. It steps down when its own call ends or has
callbacks to run, and another takes over. Signals reach only the main thread, so that one never draws for other calls:
it drives only while no other thread can, and then only its own call.
"""

import contextlib
import threading
import time
from collections.abc import Hashable

import torch

from ..fallbacks import Unsupported
from ..runner.graph_runner import CHANGED
from ..runner.model_runner import ModelRunner
from ..runner.route import Kind
from . import arrivals, memory
from .call import ActiveCall
from .loop import Loop
from .progress import progress_bar
from .request import Result

GRACE = 0.003  # seconds that a step waits for callbacks, so that calls with quick ones go on sharing steps
_UNAWAITED_DRAWS = 32  # after a call's callbacks have taken longer
_GATHERING_TURNS = 8  # in which a new engine waits for calls that are on their way, to prefill them together
STALLED = 1.0  # seconds in a callback, after which a call's pages may go to a queued one

_lock = threading.Lock()  # for who is in which engine, and who drives it
_engines: dict[Hashable, "Engine"] = {}  # those that calls may join. Each goes with its last call.


class _Member:
    def __init__(self, call: ActiveCall) -> None:
        self.call, self.wake = call, threading.Condition(_lock)
        self.engine: Engine | None = None
        self.is_waiting = self.is_seated = self.has_left = self.has_raised = False
        self.seen_draws, self.busy_since = 0, 0.0  # of the last task that a driver has noticed
        self.unawaited = 0  # tasks that no step will wait for

    @property
    def has_work(self) -> bool:
        return bool(self.has_left or self.call.task or (self.call.outbox and not self.has_raised))


class Engine:
    def __init__(self, runner: ModelRunner | None, key: Hashable | None) -> None:
        """With no `key`, no other call can join."""
        self._loop, self._key = Loop(runner, is_shared=key is not None), key
        self._members: list[_Member] = []
        self._driver: _Member | None = None
        self._gathering_turns = _GATHERING_TURNS * (key is not None)
        self._stepped_down_at = 0.0  # of the last driver that was not the main thread

    @classmethod
    def join(cls, member: _Member) -> "Engine":
        forward = member.call.forward
        key = forward.sharing_key() if member.call.can_share else None
        with _lock:
            engine = _engines.get(key)
            if engine is None or (engine._loop.runner and engine._loop.runner.graphs.failure):
                is_new = forward.kind is Kind.PAGED and forward.runner is None and not forward.is_eager
                own = None if forward.kind is Kind.GUIDED else forward.runner
                engine = cls(forward.new_runner(is_shared=key is not None) if is_new else own, key)
            if key is not None:
                _engines[key] = engine
            member.engine, engine._members = engine, [*engine._members, member]
        arrivals.ready()
        return engine

    def run(self, member: _Member) -> None:
        """Until the call has left."""
        call = member.call
        while not member.has_left:
            self._wait_or_drive(member)
            call.deliver()
            if call.task is not None:
                call.task()
                if call.request.visibility.runs_code and call.forward.has_model_changed():
                    call.fall_back(Unsupported(CHANGED))
                call.task = None
                if (driver := self._driver) is not None:
                    with _lock:
                        driver.wake.notify()
        call.deliver()  # what another driver has added meanwhile

    def abandon(self, member: _Member) -> None:
        """After an exception in the call's own thread."""
        while member in self._members:
            member.has_raised, member.call.must_leave, member.call.task = True, True, None
            self._wait_or_drive(member)

    def _may_drive(self, member: _Member) -> bool:
        if self._driver is member or (self._driver is None and not member.call.is_on_main_thread):
            return True
        if self._driver is not None or any(each.is_waiting for each in self._members if each is not member):
            return False
        return len(self._members) == 1 or time.monotonic() > self._stepped_down_at + GRACE

    def _wait_or_drive(self, member: _Member) -> None:
        call = member.call
        try:
            with _lock:
                member.is_waiting = True
                while not member.has_work and not self._may_drive(member):
                    member.wake.wait(GRACE if call.is_on_main_thread and self._driver is None else None)
                member.is_waiting = False
                if not member.has_work:
                    self._driver = member
            while self._driver is member and not member.has_work and self._take_a_turn(member):
                pass
        finally:
            with _lock:
                member.is_waiting = False
                if self._driver is member:
                    self._driver = None
                    if not call.is_on_main_thread:
                        self._stepped_down_at = time.monotonic()
                waiting = [each for each in self._members if each.is_waiting and not each.has_work]
                if self._driver is None and waiting:
                    min(waiting, key=lambda each: each.call.is_on_main_thread).wake.notify()

    def _take_a_turn(self, driver: _Member) -> bool:
        """Returns whether the driver may go on."""
        if self._gathering_turns:
            self._gathering_turns = self._gathering_turns - 1 if arrivals.await_queue() else 0
        members = self._members
        if driver.call.is_on_main_thread and len(members) > 1:
            if any(each.is_waiting for each in members):
                return False
            members = [driver]
        try:
            self._seat_and_retire(members)
            if not driver.has_left:
                self._step(driver, [each for each in members if not each.has_left])
                self._seat_and_retire(members)
        except BaseException as error:
            self._loop.recover(error, driver.call)
            if not isinstance(error, Exception):
                raise
        finally:
            self._wake(members)
        return True

    def _step(self, driver: _Member, members: list[_Member]) -> None:
        calls = [each.call for each in members]
        self._loop.sample(calls)
        if driver.call.task:
            return
        busy, now = [each for each in self._members if each.call.task], time.monotonic()
        fresh = [each for each in busy if each.seen_draws != each.call.draws]
        for each in fresh:
            each.seen_draws, each.busy_since, each.unawaited = each.call.draws, now, max(each.unawaited - 1, 0)
        self._await_callbacks(driver, [each for each in fresh if not each.unawaited])
        stalled = [each.call for each in busy if now - each.busy_since > STALLED and each.call.task]
        if self._loop.advance(calls, stalled):
            memory.note_progress()
        elif not (driver.call.must_leave or driver.call.is_over):
            with _lock:
                driver.wake.wait(GRACE)

    def _await_callbacks(self, driver: _Member, members: list[_Member]) -> None:
        """Their time counts from when the device has caught up, since a criterion or a streamer must wait for that."""
        if not members:
            return
        self._wake(members)
        for is_last_try in (False, True):
            with _lock:
                if driver.wake.wait_for(lambda: not any(each.call.task for each in members), GRACE):
                    return
            if not is_last_try and (device := driver.call.request.prompts.device).type == "cuda":
                torch.cuda.current_stream(device).synchronize()
        for each in members:
            each.unawaited = _UNAWAITED_DRAWS * bool(each.call.task)

    def _wake(self, members: list[_Member]) -> None:
        for each in members:
            if each.is_waiting and each.has_work:
                with _lock:
                    each.wake.notify()

    def _seat_and_retire(self, members: list[_Member]) -> None:
        for member in members:
            call = member.call
            if member.has_left or call.task:
                continue
            if call.must_leave or (call.is_over and call.output is None):
                self._retire(member)
            elif not member.is_seated:
                member.is_seated = True
                self._loop.add(call)

    def _retire(self, member: _Member) -> None:
        is_in_loop = member.call in self._loop.calls
        try:
            if is_in_loop:
                self._loop.remove(member.call)
        except BaseException as error:
            member.call.fail(error if isinstance(error, Exception) else RuntimeError("Another thread was interrupted."))
            if is_in_loop:
                self._loop.discard(member.call)
            if not isinstance(error, Exception):
                raise
        finally:
            with _lock:
                member.has_left, self._members = True, [each for each in self._members if each is not member]
                member.wake.notify()
                is_unused = self._key is not None and not self._members
                if is_unused and _engines.get(self._key) is self:
                    del _engines[self._key]
            if is_unused and self._loop.runner is not None:
                self._loop.runner.graphs.close()


def _pass_through_an_engine(call: ActiveCall) -> None:
    member = _Member(call)
    try:
        Engine.join(member).run(member)
    except BaseException:
        if member.engine is not None:
            member.engine.abandon(member)
        call.error = None
        call.deliver()  # Stock streams a token before it begins the next forward.
        raise


def generate(call: ActiveCall) -> Result:
    """Runs a call to its end. It changes engines if it falls back to the eager forward, or has to wait for memory."""
    request, forward = call.request, call.forward
    with contextlib.ExitStack() as stack:
        stack.callback(call.close)
        if request.progress_bar:
            call.show = stack.enter_context(progress_bar(len(call.rows), call.beams))
        if forward.kind is not Kind.PAGED:
            arrivals.ready()
        # Any other call that runs out of memory frees all that it has, and starts again from the top if it can.
        may_wait = forward.kind is Kind.PAGED or (forward.kind is Kind.IMPORTED and request.is_watched)
        call.first_logits = memory.patiently(
            lambda: forward.start(request.prompts), lambda: may_wait and not request.visibility.cache_was_passed
        )
        stack.enter_context(forward.sampling_steps())
        while not call.is_over:
            attempt = memory.attempt()
            _pass_through_an_engine(call)
            if call.error is not None:
                if not (call.is_short_of_memory and may_wait and memory.wait(attempt)):
                    try:
                        raise call.error
                    finally:
                        call.error = None
            elif call.unsupported is not None and not call.is_over:
                call.can_share = False
                forward.fall_back(call.unsupported, call.fed)
            call.error, call.unsupported, call.must_leave, call.is_short_of_memory = None, None, False, False
        return call.result()
