"""Runs one step of a model's own forward on its shadow, and notes what each module was given and returned.

That shows what hooks must see between the pieces of a replayed step, and what a module that runs as Python returns.
"""

import collections
import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.utils import ModelOutput

from ..fallbacks import UnsupportedStep
from . import hooks
from .guards import Guards
from .hooks import Place, Sight, When
from .proof.tracing import facts_of, memory_of, written_by
from .reasons import caller
from .shadow import Shadow, refusing_changes
from .step import PLAIN, Cuts


def outline(values: Any) -> Any:
    """Equal for values that differ only in their tensors' contents, and in the order of keywords."""
    if type(values) is dict or isinstance(values, ModelOutput):
        return type(values), {name: outline(each) for name, each in values.items()}
    if isinstance(values, tuple | list):
        return type(values), list(map(outline, values))
    if isinstance(values, torch.Tensor):
        return values.shape, values.dtype
    return values if isinstance(values, PLAIN) else type(values).__name__


class ModuleCall(NamedTuple):
    name: str
    args: Any  # the outlines of what it was given,
    kwargs: Any
    result: Any  # and of what it returned
    output: Any
    changes_its_inputs: bool  # such as a dictionary that it fills for later layers
    ops: int  # that it dispatched, with its children


class _Harmless(TorchDispatchMode):
    """Counts ops, and raises before one that would make this step's run visible."""

    def __init__(self, weights: list[torch.Tensor]) -> None:
        super().__init__()
        self._weights, self.ops = set(map(memory_of, weights)), 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(each, "__tensor_flatten__") for each in types):
            return NotImplemented
        self.ops += 1
        # These two kinds draw only in training mode, which the guards refuse.
        if facts_of(op).is_random and not any(each in op.name() for each in ("attention", "dropout")):
            raise UnsupportedStep(f"{caller()} draws random numbers")
        if any(memory_of(each) in self._weights for each in written_by(op, args, kwargs or {})):
            raise UnsupportedStep(f"{caller()} writes into a weight, a buffer or an input")
        return op(*args, **kwargs or {})


class Recording:
    def __init__(self, model: Any, guards: Guards, inputs: dict[str, Any]) -> None:
        """The cache among the `inputs` must be a copy."""
        self._events: list[str | ModuleCall] = []  # a name where a call begins
        self._mode = _Harmless(guards.tensors)
        with contextlib.closing(Shadow(model, guards, bars=True)) as shadow:
            shadow.call = self._call
            fixed = [copy for module, copy in shadow.copies.items() if module not in guards.rope_modules]
            with refusing_changes(fixed), self._mode:
                self.output = shadow.model(**inputs)
        self.called = {each for each in self._events if isinstance(each, str)}

    def _call(self, name: str, copy: Any, args: Any, kwargs: Any) -> Any:
        self._events.append(name)
        given, before = (outline(args), outline(kwargs)), self._mode.ops
        output = hooks.leave(copy, name, hooks.Hooked(), hooks.unchanged, args, kwargs, copy.forward(*args, **kwargs))
        has_changed = given != (outline(args), outline(kwargs))
        self._events.append(ModuleCall(name, *given, outline(output), output, has_changed, self._mode.ops - before))
        return output

    def _outside(self, cuts: Cuts) -> Iterator[tuple[bool, ModuleCall]]:
        """Each call as it begins, and as it ends, but for those inside a module that runs as Python."""
        begun, calls, stack = {}, self._events, []
        for index, each in enumerate(calls):
            if isinstance(each, str):
                stack.append(index)
            else:
                begun[stack.pop()] = each
        inside = None
        for index, each in enumerate(calls):
            if inside is None or each is inside:
                call = begun[index] if isinstance(each, str) else each
                inside = call if isinstance(each, str) and each in cuts.python else None
                yield isinstance(each, str), call

    def walk(self, cuts: Cuts) -> Iterator[tuple[Place | None, ModuleCall, list[str]]]:
        """Each cut, with the modules that are in use when it ends. Between those, None for each call that begins."""
        stack, hooked = list[str](), dict(cuts.hooked)
        for begins, call in self._outside(cuts):
            own = hooked.get(call.name, hooks.Hooked())
            if begins:
                stack.append(call.name)
                yield None, call, stack
            if own.before if begins else call.name in cuts.python:
                yield Place(call.name, When.BEFORE if begins else When.INSTEAD), call, stack
            if not begins:
                stack.pop()
                if own.after:
                    yield Place(call.name, When.AFTER), call, stack

    def calls_at(self, cuts: Cuts) -> collections.deque[tuple[Place, ModuleCall]]:
        return collections.deque((place, call) for place, call, _ in self.walk(cuts) if place is not None)

    def scopes(self, cuts: Cuts, names: list[str]) -> list[frozenset[str]]:
        """For each piece, the modules among `names` whose attributes it reads. An uncalled one goes with its holder."""
        held, scopes = collections.defaultdict(list), [set[str]()]
        for name in names:
            holder = name
            while holder not in self.called:
                holder = holder.rpartition(".")[0]
            held[holder].append(name)
        for place, _, stack in self.walk(cuts):
            scopes += [set()] * (place is not None)
            scopes[-1].update(name for holder in stack for name in held[holder])
        return list(map(frozenset, scopes))

    def ops_in_pieces(self, cuts: Cuts) -> int:
        return self._mode.ops - sum(call.ops for place, call in self.calls_at(cuts) if place.when is When.INSTEAD)


def expected_at(place: Place, call: ModuleCall, cuts: Cuts) -> Any:
    """The outline of the values that stock has at a cut."""
    own = dict(cuts.hooked).get(place.module, hooks.Hooked())
    sight = {When.BEFORE: own.before, When.AFTER: own.after, When.INSTEAD: Sight.KEYWORDS}[place.when]
    values = [call.args, call.kwargs if sight is Sight.KEYWORDS else outline({})]
    return tuple, values + [call.result] * (place.when is When.AFTER)
