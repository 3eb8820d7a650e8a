"""Analyses a model's step, and replays the graph of each shape, which it first captures if the model has none."""

import contextlib
import copy
import functools
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import torch

from ..cache.states import Recurrence
from ..fallbacks import Code, Fallback, Unsupported, UnsupportedStep
from ..kernels.ahead import Urgency, request_kernels, run_compiled
from ..model import quirks, reasons, rope
from ..model.guards import Guards
from ..model.patched import PatchedCopy
from ..model.patched.cutting import CutCopy
from ..model.proof import Proof, Prover
from ..model.step import Cuts, Form
from ..ops.backend import KernelUnavailable
from . import graphs
from .graph_cache import ModelState
from .guessing import Guess, WrongGuess
from .inputs import inputs_of_a_step, kinds_in
from .setup import Setup
from .step_graph import Shape, StepGraph, decode_shape

Found = TypeVar("Found")
_SPARE_ROWS = (1, 16, 32, 64, 128)  # each of which has GEMM kernels of its own
NO_MEMORY = Fallback(Code.MEMORY, "there was no memory for the graph and its buffers")
_NO_KERNEL = Fallback(Code.KERNEL, "a kernel of the step could not be compiled or loaded")
CHANGED = Fallback(
    Code.MODEL_CHANGED, "a hook, processor, stopping criterion or streamer changed the model during the call"
)
_HOOKED = Fallback(Code.MODEL_CHANGED, "the model got a hook during the call")


def is_out_of_memory(error: Exception) -> bool:
    """The driver has no class of its own for that, as when it finds no room for a graph."""
    return isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error)


def describe(error: Exception, doing: str) -> str:
    reason = str(error).strip().partition("\n")[0]
    return reason if isinstance(error, Unsupported) else f"{doing} failed ({type(error).__name__}: {reason})"


def failure_of(error: Exception, doing: str) -> Fallback:
    return NO_MEMORY if is_out_of_memory(error) else Fallback(Code.STEP, describe(error, doing))


class GraphRunner:
    """One thread at a time uses it. The graphs and the analysis behind it are shared with all other threads."""

    copy_class, step_class = PatchedCopy, StepGraph

    def __init__(self, model: Any, cache_key: str, device: torch.device, setup: Setup) -> None:
        self.model, self.cache_key, self.device = model, cache_key, device
        self._cache, self.backend, self.captures = setup.graph_cache, setup.backend.name, setup.captures
        self._watch, self._opened_at = setup.visibility.runs_code, next(self._cache.clock)
        (state, guess), self._may_guess = self._cache.last_paged, setup.may_guess
        self._held = guess.hold(model, device) if guess is not None and setup.may_guess else None
        self._state: ModelState | None = state if self._held else None
        self._trust, self._began, self._looked = (
            setup.trusts_code,
            setup.began,
            list[Guards](),
        )  # A fork shares the list.
        self._kept_guards = setup.kept_guards
        self.failure: Fallback | None = None  # why it captures no more
        self.frequencies: list[dict[str, torch.Tensor]] = []  # that this call's prefill chose, for each RoPE module
        self.upcoming: Shape | None = None  # of the decode step that is known to follow
        self._copy: PatchedCopy | None = None
        self._token, self._used = object(), weakref.WeakSet[StepGraph]()

    @property
    def is_guessing(self) -> bool:
        return bool(self._held) and not self._looked

    @property
    def guards(self) -> Guards:
        """Raises `WrongGuess` if the model is not in the state that was guessed."""
        if not self._looked:
            guards = self._look()
            if self._held and (not guards.is_plain or (self.backend, guards.state) != self.state.key):
                self._cache.last_paged = (None, None)
                raise WrongGuess
            self._looked.append(guards)
        return self._looked[0]

    def _look(self) -> Guards:
        kept = self._kept_guards
        if kept is None:
            return self._cache.guards_for(self.model, self.device, self._began, watch=self._watch, trust=self._trust)
        if (known := kept.get(self.model)) is None or not known.is_untouched(self.device, trust=self._trust):
            known = kept[self.model] = Guards(self.model, self.device, watch=True, trust=self._trust)
        return known

    def confirm(self) -> None:
        """After the first chunk of a paged call has been queued."""
        guards = self.guards
        if self._cache.last_paged[0] is not self.state:
            self._cache.last_paged = (self.state, None)
        elif self._may_guess and not self._held:
            self._cache.last_paged = (self.state, Guess(self.model, self.device, guards))

    @property
    def state(self) -> ModelState:
        if self._state is None:
            self._state = self._cache.state_for((self.backend, self.guards.state))
        return self._state

    def fork(self) -> "GraphRunner":
        """For an engine that may outlive this call."""
        other = copy.copy(self)
        other._copy, other._token, other._used = None, object(), weakref.WeakSet()
        return other

    def unbind(self) -> None:
        """Lets go of the KV cache."""
        with graphs.lock if self._used else contextlib.nullcontext():
            for step in self._used:
                if step.user is self._token:
                    step.unbind()
                    step.user = None
            self._used.clear()

    def close(self) -> None:
        """Lets go of the model too. It can still be used afterwards."""
        self.unbind()
        if (patched := self._copy) is not None:
            self._copy = None
            patched.close()
        self._cache.trim(self._opened_at)

    def settle(self) -> None:
        """After the model's own code has run, which may change it."""
        guards = self.guards.anew(watch=self._watch)
        if not guards.is_plain:  # The state that the call began with was, so this must not be remembered for it.
            raise Unsupported(*(each._replace(code=Code.MODEL_CHANGED) for each in guards.fallbacks or [_HOOKED]))
        if guards.state != self.guards.state:
            self._move_to(guards)

    def _move_to(self, guards: Guards) -> None:
        self.close()
        self._looked, self._state, self._held = [guards], None, None

    def look_among_hooks(self) -> None:
        """The same for the stepwise route, whose guards watch the model from now on."""
        may_skip_attributes = bool(self.guards.hooked) and not self.guards.has_trusted_code
        self._move_to(guards := self.guards.anew(watch=True, among_hooks=may_skip_attributes))
        if fallbacks := guards.fallbacks or list(filter(None, [self.state.captures.failure_for_next_call()])):
            raise Unsupported(*fallbacks)

    def _analysed(self, analyse: Callable[[], Found]) -> Found | Unsupported:
        try:
            found: Found | Unsupported = analyse()
        except Unsupported as error:
            if error.is_transient:
                raise
            found = Unsupported(*error.args)  # without the traceback, which holds the model
        except Exception as error:
            if is_out_of_memory(error):
                self._cache.clear()
                raise Unsupported(NO_MEMORY) from None
            found = UnsupportedStep(describe(error, "the step"))
        if self.failure:
            raise Unsupported(self.failure)
        return found

    def remembered(
        self, table: Callable[[ModelState], dict[Any, Found | Unsupported]], key: Hashable, analyse: Callable[[], Found]
    ) -> Found:
        """The result of a proof, or of a comparison with the model itself, made once for each state of the model."""
        if key not in table(self.state):
            _ = self.guards  # Nothing may be learnt for a state that was only guessed.
            with self._cache.analysing:
                if key not in table(self.state):
                    found = self._analysed(analyse)  # which may `settle` in another state
                    table(self.state)[key] = found
        if isinstance(found := table(self.state)[key], Unsupported):
            raise Unsupported(*found.args)
        return found

    @contextlib.contextmanager
    def _patched(self) -> Iterator[PatchedCopy]:
        if self._copy is None:
            self._copy = self.copy_class(self.model, self.guards, self.cache_key, self.state.observations)
        with self.autocast():
            yield self._copy

    def cut_copy(self, cuts: Cuts) -> contextlib.closing[CutCopy]:
        return contextlib.closing(CutCopy(self.model, self.guards, self.cache_key, self.state.observations, cuts))

    def check_out(self, shape: Shape) -> Any:
        """The graph of this shape, if there is one. No other call can use it until it is checked in."""
        with graphs.lock:
            graphs.follow_last_user(self.device)
            return self.state.steps.pop(shape, None)

    def check_in(self, step: StepGraph) -> None:
        step.unbind()
        if step.graph is not None:
            self._cache.put(self.state, step)

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        """For a call that can fall back to the eager forward at any time. Whatever fails, it raises `Unsupported`."""
        try:
            yield
        except Exception as error:
            self._note_failure(error)
            raise Unsupported(self.failure) from None

    def _note_failure(self, error: Exception) -> None:
        if is_out_of_memory(error):
            self._cache.clear()
            self.failure = NO_MEMORY
        else:
            self.failure = Fallback(Code.CAPTURE, describe(error, "capturing the step"))
            self.state.captures.fail(self.failure)

    def autocast(self) -> torch.autocast:
        """As the model's forward has it, but with no cache. A cached cast of a weight would go stale in a graph."""
        dtype = self.guards.autocast
        return torch.autocast(self.device.type, dtype, dtype is not None, cache_enabled=False)

    def checksum(self) -> bytes:
        """Of the values of all that a step may read. It waits for the device."""
        early = self.state.checksum.start() if self.is_guessing else None
        tensors = self.guards.tensors
        return self.state.checksum(tensors, self.backend, early)

    @contextlib.contextmanager
    def prover(self) -> Iterator[Prover]:
        vocab = self.model.config.get_text_config(decoder=True).vocab_size
        with self._patched() as patched:
            yield Prover(patched, self.guards.tensors, vocab, self.device)

    def proof_for(self, form: Form, *, causal: bool = False) -> Proof:
        def prove() -> Proof:
            with self.prover() as prover:
                return prover.prove(form, causal=causal)

        return self.remembered(lambda state: state.proofs, (form, causal), prove)

    def proof(
        self, inputs: dict[str, Any], ids: torch.Tensor, asks: tuple[Any, ...], recurrence: Recurrence | None = None
    ) -> Proof:
        """Of the decode steps of a call with such inputs. It runs none of the model's own forward."""

        def prove() -> Proof:
            dtype = self.model.dtype
            if sum(quirks.settle(module, dtype) for module in self.model.modules()):
                self.settle()
            form, others = inputs_of_a_step(self.model, inputs, ids, asks)
            proof = self.proof_for(form._replace(recurrence=recurrence))
            with self.prover() as prover:
                if others and not prover.ignores(proof, others):
                    read = [name for name in others if not prover.ignores(proof, {name: others[name]})]
                    raise Unsupported(*map(reasons.was_given, read or others))
            return proof

        return self.remembered(lambda state: state.proofs_by_inputs, (kinds_in(inputs), asks, recurrence), prove)

    def _compute(self, step: StepGraph) -> torch.Tensor:
        with self._patched() as patched:
            return step.compute(functools.partial(patched, backend=step.backend))

    def _request_others(self, shape: Shape) -> None:
        """While a step waits for the compiler, the other cores can compile for the steps that may follow it."""
        wanted = [] if self.upcoming in (None, shape) else [(self.upcoming, Urgency.NEEDED)]
        layers, _, share, causal, imported, verifies, cascades = (like := self.upcoming or shape).geometry
        if not (causal or verifies or cascades):
            sizes = [rows for rows in _SPARE_ROWS if rows >= share]
            others = (
                decode_shape(layers, rows, -(-rows // share), share, like.form, imported=imported) for rows in sizes
            )
            wanted += [(each, Urgency.SPARE) for each in others]
        for each, urgency in wanted:
            if each is not None and each not in self.state.requested:
                self.state.requested.add(each)
                with contextlib.suppress(Exception):  # such as no memory for more rows than the call has
                    request_kernels(
                        functools.partial(self._compute, StepGraph(each, self.backend, self.device)), urgency
                    )

    def _capture(self, step: StepGraph, logits: torch.Tensor) -> None:
        if (now := self.guards.anew()).state != self.guards.state or not now.is_plain:
            self.failure = Fallback(Code.MODEL_CHANGED, "another thread changed the model during the call")
            return
        try:
            self._cache.capture(step, functools.partial(self._compute, step), logits)
        except Exception as error:
            self._note_failure(error)
        else:
            self.state.add(step)
            self._cache.trim(self._opened_at)

    def step(self, shape: Shape, last: StepGraph | None = None) -> StepGraph:
        """Under the graphs' lock, which must be held until it has run. It prefers the `last` one of this shape."""
        graphs.follow_last_user(self.device)
        step = last if last is not None and last.graph is not None else self.state.steps.get(shape, last)
        step = step or self.step_class(shape, self.backend, self.device)
        step.last_used = next(self._cache.clock)
        if step.user is not self._token:
            step.user, step.layout = self._token, None
            self._used.add(step)
        if self.frequencies and self.state.rope_owner is not self._token:
            for index, (module, own) in enumerate(zip(self.guards.rope_modules, self.frequencies, strict=True)):
                for name, buffer in rope.pinned(module, index, self.state.observations).items():
                    buffer.copy_(own[name])
            self.state.rope_owner = self._token
        return step

    def run(self, step: StepGraph, rows: int, *, capture: bool = True, lends: bool = False) -> torch.Tensor:
        """The first so many logits of a step that has its inputs. If it `lends` them, they last until the next step."""
        if step.graph is None:
            try:
                logits = run_compiled(functools.partial(self._compute, step), lambda: self._request_others(step.shape))
            except KernelUnavailable:  # Rows may have left or be queued, so this call cannot fall back to eager.
                self.failure = _NO_KERNEL
                self.state.captures.fail(_NO_KERNEL, for_good=True)
                step.turn_to_references()
                logits = self._compute(step)
            if capture and self.captures and not self.failure:
                self._capture(step, logits)
            if step.graph is None:
                return logits[:rows]
        step.graph.replay()
        logits = step.graph.result if rows == step.graph.result.shape[0] else step.graph.result[:rows]
        return logits if lends else logits.clone()
