"""Runs one call's steps. It replays the graph of each shape, which it first captures if the model has none."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import torch

from ..cache.states import Recurrence
from ..fallbacks import Code, Fallback, Unsupported, UnsupportedStep
from ..model import quirks, reasons
from ..model.guards import Guards
from ..model.patched import PatchedCopy
from ..model.proof import Proof, Prover
from ..model.step import Form
from ..ops.backend import KernelUnavailable
from .graph_cache import GraphSet
from .inputs import inputs_of_a_step, kinds_in
from .setup import Setup
from .step_graph import Shape, StepGraph

Verdict = TypeVar("Verdict")
NO_MEMORY = Fallback(Code.MEMORY, "there was no memory for the graph and its buffers")
_NO_KERNEL = Fallback(Code.KERNEL, "a kernel of the step could not be compiled or loaded")
CHANGED = Fallback(Code.MODEL_CHANGED, "a processor, stopping criterion or streamer changed the model during the call")


def _is_out_of_memory(error: Exception) -> bool:
    """The driver has no class of its own for that, as when it finds no room for a graph."""
    return isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error)


def _describe(error: Exception, doing: str) -> str:
    reason = str(error).strip().partition("\n")[0]
    return reason if isinstance(error, Unsupported) else f"{doing} failed ({type(error).__name__}: {reason})"


class GraphRunner:
    def __init__(self, model: Any, cache_key: str, device: torch.device, setup: Setup) -> None:
        self.model, self.cache_key, self.device, self.setup = model, cache_key, device, setup
        self.guards = Guards(model, device, watch=setup.watch)
        self.failure: Fallback | None = None  # why this call captures no more
        self._graphs: GraphSet | None = None
        self._steps: dict[Shape, StepGraph] = {}  # that this call has used
        self._copy: PatchedCopy | None = None
        self._largest = 0

    @property
    def graphs(self) -> GraphSet:
        if self._graphs is None:
            self._graphs = self.setup.graph_cache.take(self._key) or GraphSet(self.device)
            self._graphs.open()
        return self._graphs

    @property
    def _key(self) -> Hashable:
        return self.setup.backend.name, self.guards.state

    def close(self) -> None:
        graphs, self._graphs = self._graphs, None
        for step in self._steps.values():
            step.unbind()
        self._steps = {}
        if self._copy is not None:
            self._copy.close()
            self._copy = None
        if graphs is not None and (graphs.verdicts or graphs.failure):
            graphs.close(self._largest)
            self.setup.graph_cache.put(self._key, graphs)

    def is_unchanged(self) -> bool:
        return not self.setup.watch or self.guards.still_hold()

    def settle(self) -> None:
        """After the model's own code has run, which may change it."""
        guards = Guards(self.model, self.device, watch=self.setup.watch)
        if guards.fallbacks:  # The state that the call began with had none, so they must not be remembered for it.
            raise Unsupported(*(each._replace(code=Code.MODEL_CHANGED) for each in guards.fallbacks))
        if guards.state != self.guards.state:
            self.close()
            self.guards = guards

    def verdict(self, question: Hashable, compare: Callable[[], Verdict]) -> Verdict:
        """The result of a proof, or of a comparison with the model itself, made once for each state of the model."""
        if self.graphs.failure:
            raise Unsupported(self.graphs.failure)
        if question not in self.graphs.verdicts:
            try:
                found: Any = compare()
            except Unsupported as error:
                if error.is_transient:
                    raise
                found = Unsupported(*error.args)  # without the traceback, which holds the model
            except Exception as error:
                if _is_out_of_memory(error):
                    self.setup.graph_cache.clear()
                    raise Unsupported(NO_MEMORY) from None
                found = UnsupportedStep(_describe(error, "the step"))
            if self.failure:
                raise Unsupported(self.failure)
            self.graphs.verdicts[question] = found
        if isinstance(found := self.graphs.verdicts[question], Unsupported):
            raise Unsupported(*found.args)
        return found

    def step(self, shape: Shape) -> StepGraph:
        if shape not in self._steps:
            self._steps[shape] = self.graphs.steps.get(shape) or StepGraph(shape, self.setup.backend.name, self.device)
        return self._steps[shape]

    @contextlib.contextmanager
    def _patched(self) -> Iterator[PatchedCopy]:
        if self._copy is None:
            self._copy = PatchedCopy(self.model, self.guards, self.cache_key, self.graphs.observations)
        autocast = self.guards.autocast
        # A cached cast of a weight would go stale in a graph.
        with torch.autocast(self.device.type, autocast, autocast is not None, cache_enabled=False):
            yield self._copy

    @contextlib.contextmanager
    def _prover(self) -> Iterator[Prover]:
        vocab = self.model.config.get_text_config(decoder=True).vocab_size
        with self._patched() as copy:
            yield Prover(copy, self.guards.tensors, vocab, self.device)

    def proof_for(self, form: Form, *, causal: bool = False) -> Proof:
        def prove() -> Proof:
            with self._prover() as prover:
                return prover.prove(form, causal=causal)

        return self.verdict((form, causal), prove)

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
            with self._prover() as prover:
                if others and not prover.ignores(proof, others):
                    read = [name for name in others if not prover.ignores(proof, {name: others[name]})]
                    raise Unsupported(*map(reasons.was_given, read or others))
            return proof

        return self.verdict((kinds_in(inputs), asks, recurrence), prove)

    def _compute(self, step: StepGraph) -> torch.Tensor:
        with self._patched() as copy:
            return step.compute(functools.partial(copy, backend=step.backend))

    def _capture(self, step: StepGraph, logits: torch.Tensor) -> None:
        if Guards(self.model, self.device).state != self.guards.state:
            self.failure = Fallback(Code.MODEL_CHANGED, "another thread changed the model during the call")
            return
        try:
            self.graphs.capture(step, functools.partial(self._compute, step), logits)
        except Exception as error:
            if _is_out_of_memory(error):
                self.setup.graph_cache.clear()
                self.failure = NO_MEMORY
            else:
                self.failure = self.graphs.failure = Fallback(Code.CAPTURE, _describe(error, "capturing the step"))

    def run(self, step: StepGraph, *, capture: bool = True) -> torch.Tensor:
        """The logits of a step that has its inputs. They are valid until the next one runs."""
        if step.graph is None:
            if not self.is_unchanged():
                raise Unsupported(CHANGED)
            try:
                logits = self._compute(step)
            except KernelUnavailable:  # Rows may have left or be queued, so this call cannot fall back to eager.
                self.failure = self.graphs.failure = _NO_KERNEL
                step.turn_to_references()
                logits = self._compute(step)
            if capture and self.setup.captures and not self.failure:
                self._capture(step, logits)
            if step.graph is None:
                return logits
        step.graph.replay()
        self._largest = max(self._largest, step.graph.result.nbytes)
        return step.graph.result
