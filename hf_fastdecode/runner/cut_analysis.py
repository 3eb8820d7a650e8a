"""Finds where a step must be cut: at each hook, and around each module that fails the proof."""

import copy
import functools
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_flatten

from ..cache import stock_caches
from ..fallbacks import Code, Fallback, Unsupported, UnsupportedStep
from ..model import quirks
from ..model.hooks import Place
from ..model.patched.cutting import CutCopy
from ..model.proof import Proof, Prover
from ..model.recording import ModuleCall, Recording
from ..model.step import PLAIN, Cuts, Encoded, Form, Given, Keyword, Role
from .graph_runner import GraphRunner, describe, is_out_of_memory
from .handovers import Planner, Template
from .inputs import Names

_MOST_KINDS = 8  # of modules that run as Python


class CutProof(NamedTuple):
    proof: Proof
    causes: tuple[Fallback, ...]  # why its form's modules run as Python


def _keyword(name: str, value: Any, names: Names) -> Keyword:
    if name == names.cache:
        return Keyword(name, Role.CACHE)
    if isinstance(value, PLAIN):
        return Keyword(name, Role.CONSTANT, value)
    if name == "encoder_outputs":
        fields = ((key, len(each) if isinstance(each, tuple) else None) for key, each in value.items())
        return Keyword(name, Role.ENCODED, tuple(fields))
    if isinstance(value, torch.Tensor) and name in (names.mask, "attention_mask") and value.ndim == 2:
        return Keyword(name, Role.PADDING)
    is_of_one_token = isinstance(value, torch.Tensor) and (value.ndim < 2 or 1 in value.shape[1:3])
    return (
        Keyword(name, Role.TENSOR, (value.shape, value.dtype))
        if is_of_one_token and "mask" not in name
        else Keyword(name, Role.UNREAD)
    )


def keywords_of(inputs: dict[str, Any], names: Names) -> tuple[Keyword, ...]:
    return tuple(_keyword(name, value, names) for name, value in inputs.items())


def form_of(inputs: dict[str, Any], names: Names) -> Form:
    """With no cuts yet."""
    cache, encoded = inputs[names.cache], None
    if (output := inputs.get("encoder_outputs")) is not None:
        encoded = Encoded(type(output), output[0].shape[-1], output[0].dtype)
    is_own = stock_caches.fallback_for(cache) is not None
    recurrence = stock_caches.recurrence_of(cache) if not is_own and stock_caches.states_of(cache) else None
    return Form(None, encoded, recurrence=recurrence, keywords=keywords_of(inputs, names), has_own_cache=is_own)


def tensors_of(inputs: dict[str, Any], form: Form) -> Given:
    return {name: inputs[name] for name, role, _ in form.keywords if role is Role.TENSOR}


def record(graphs: GraphRunner, inputs: dict[str, Any], *, is_ordinary: bool) -> Recording:
    """Of the model's own step, which leaves the cache as it is."""
    cache = inputs[graphs.cache_key]
    with graphs.autocast():
        own = {graphs.cache_key: stock_caches.read_only(cache) if is_ordinary else copy.deepcopy(cache)}
        return Recording(graphs.model, graphs.guards, inputs | own)


def template_of(call: ModuleCall, rows: int, *, is_rope: bool) -> Template:
    """A graph may read floats that have an entry for each row's token. Other results may change their shape."""

    def kind(value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or not value.is_floating_point():
            return None if value is None else False
        by_token = value.shape[:2] == (rows, 1) or value.shape[:-1] in ((rows,), (1, 1))
        return (value.shape, value.dtype) if by_token or is_rope else False

    leaves, spec = tree_flatten(call.output)
    return Template(list(map(kind, leaves)), spec)


def templates_of(graphs: GraphRunner, recording: Recording, cuts: Cuts, rows: int) -> list[tuple[Place, Template]]:
    calls, ropes = recording.calls_at(Cuts(python=cuts.python)), _names(graphs, graphs.guards.rope_modules.__contains__)
    if changing := next((call.name for _, call in calls if call.changes_its_inputs), None):
        raise UnsupportedStep(f"`{changing}` changes a container that it is given")
    return [(place, template_of(call, rows, is_rope=call.name in ropes)) for place, call in calls]


def template_at(templates: list[tuple[Place, Template]], place: Place, index: int) -> Template:
    if index >= len(templates) or templates[index][0] != place:
        raise Unsupported(
            Fallback(Code.OUTPUTS, f"a replayed step calls `{place.module}` otherwise than the model does")
        )
    return templates[index][1]


def _names(graphs: GraphRunner, is_wanted: Callable[[Any], bool]) -> tuple[str, ...]:
    return tuple(name for name, module in graphs.model.named_modules() if is_wanted(module))


def _culprits(error: Exception, patched: CutCopy) -> Iterator[str]:
    """The modules whose code was running, from the innermost."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        if isinstance(module := frame.f_locals.get("self"), torch.nn.Module) and module in patched.names:
            yield patched.names[module]


class Search:
    """Each failure of the proof hands one more kind of module to Python, until the rest passes."""

    def __init__(self, graphs: GraphRunner, inputs: dict[str, Any], names: Names, rows: int) -> None:
        self._graphs, self._inputs, self._names, self._rows = graphs, inputs, names, rows
        self._kinds: dict[type, Fallback] = {
            type(each): quirks.ROPE_FOLLOWS_LENGTH for each in graphs.guards.rope_modules
        }
        self._first: Fallback | None = None
        self._uses_cache = False

    @functools.cached_property
    def _recording(self) -> Recording:
        return record(self._graphs, self._inputs, is_ordinary=False)

    def _python(self) -> tuple[str, ...]:
        """The outermost modules of those kinds."""
        of_those_kinds = _names(self._graphs, lambda module: type(module) in self._kinds)
        names = [each for each in of_those_kinds if each in self._recording.called]
        return tuple(each for each in names if not any(each.startswith(f"{other}.") for other in names))

    def _blame(self, error: Exception, patched: CutCopy) -> None:
        """Raises if nothing is left to hand over."""
        if is_out_of_memory(error) or (isinstance(error, Unsupported) and error.args[0].code is not Code.STEP):
            raise error
        cause = error.args[0] if isinstance(error, Unsupported) else Fallback(Code.STEP, describe(error, "the step"))
        self._first, model = self._first or cause, self._graphs.model
        if self._graphs.guards.has_untrusted_functions:
            raise Unsupported(self._first)
        name = next((each for each in _culprits(error, patched) if each in self._recording.called), "")
        module = model.get_submodule(name)
        holds_the_layers = any(each is model.get_decoder() for each in module.modules()) or hasattr(
            module, "get_decoder"
        )
        if holds_the_layers or type(module) in self._kinds or len(self._kinds) >= _MOST_KINDS:
            raise Unsupported(*dict.fromkeys([self._first, cause]))
        self._kinds[type(module)] = cause

    def _prove(self, patched: CutCopy, form: Form) -> Proof | None:
        """None if the next try is to hand more to Python."""
        graphs, planners = self._graphs, list[Planner]()
        templates = templates_of(graphs, self._recording, form.cuts, self._rows) if form.cuts.python else []

        def plan() -> Planner:
            planners.append(Planner(patched, functools.partial(template_at, templates), graphs.device))
            return planners[-1]

        try:
            with graphs.autocast():
                prover = Prover(patched, graphs.guards.tensors, 1, graphs.device)
                return prover.prove_cut(form, self._rows, tensors_of(self._inputs, form), self._names.positions, plan)
        except Exception as error:
            if form.has_own_cache or not any(each.uses_cache for each in planners):
                self._blame(error, patched)
            else:
                self._uses_cache = True
            return None

    def run(self, form: Form) -> CutProof:
        self._uses_cache = form.has_own_cache
        while True:
            form = form._replace(
                cuts=Cuts(python=self._python() if self._kinds else ()), has_own_cache=self._uses_cache
            )
            form = form._replace(recurrence=None) if form.has_own_cache else form
            with self._graphs.cut_copy(form.cuts) as patched:
                if (proof := self._prove(patched, form)) is not None:
                    return CutProof(proof, tuple(self._kinds.values()))
