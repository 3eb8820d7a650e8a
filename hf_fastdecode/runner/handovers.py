"""Passes values between the pieces of a replayed step and the Python that runs at its cuts.

Python gets copies of a graph's tensors, so it may keep them. Afterwards they are copied back, so it may also change
them in place. What it returns is copied into tensors of their own, which the next piece reads.
"""

import operator
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from ..fallbacks import UnsupportedStep
from ..model import hooks
from ..model.fusions.lazy import Lazy, forced
from ..model.hooks import Place, When
from ..model.patched.cutting import END, CutCopy, Outside
from ..model.patched.stand_ins import Opaque, meaning_of
from ..model.patched.variants import unobserved
from ..model.reasons import named
from ..model.step import PLAIN

Buffers = list[tuple[int, torch.Tensor]]  # the graph's side of some slots
Python = Callable[[Place, tuple[Any, ...]], Any]


class Slot:
    """A value that changes from step to step. On the graph's side it has a buffer, unless only Python uses it."""

    def __init__(self, index: int, like: torch.Tensor | None = None, view: tuple[Any, ...] | None = None) -> None:
        self.index, self.view = index, view  # the size, stride and offset of a part of it
        self.kind = None if like is None else (like.shape, like.dtype, like.device)

    def takes(self, value: Any) -> bool:
        is_tensor = type(value) in (torch.Tensor, torch.nn.Parameter)
        return self.kind is None or (is_tensor and (value.shape, value.dtype, value.device) == self.kind)


class Tree(NamedTuple):
    leaves: list[Any]
    spec: TreeSpec


def _builder(form: Any) -> Callable[[list[Any]], Any]:
    """For a tree whose leaves are their own indices. It is several times as quick as `tree_unflatten`."""
    if type(form) is int:
        return operator.itemgetter(form)
    if type(form) is tuple and form and all(type(each) is int for each in form):
        run = slice(form[0], form[-1] + 1)
        return lambda leaves: tuple(leaves[run])
    if type(form) is tuple:
        parts = list(map(_builder, form))
        return lambda leaves: tuple([part(leaves) for part in parts])
    if type(form) is dict and not form:
        return lambda leaves: {}
    if type(form) is dict:
        entries = {name: _builder(each) for name, each in form.items()}
        return lambda leaves: {name: part(leaves) for name, part in entries.items()}
    indices, spec = tree_flatten(form)
    return lambda leaves: tree_unflatten([leaves[each] for each in indices], spec)


class Handover(NamedTuple):
    """One cut. Its leaves are slots, constants and `Outside`s."""

    place: Place
    given: list[Any]
    build: Callable[[list[Any]], Any]  # Python's values from those leaves
    taken: Tree
    sent: Buffers  # which Python has not seen before
    made: Buffers  # for its result
    copied_back: tuple[list[int], list[torch.Tensor]]  # all that it can reach, and that the step may still read
    updated: frozenset[int]  # the layers of the cache that have this step's keys by then
    early: tuple[Outside, ...]  # that later cuts need, and that must be found before the cache grows
    masks: list[int]  # among the leaves that hooks are given
    only_result: Slot | None  # if that is one tensor, as usual
    has_cache: bool  # whether Python is given it


class Template(NamedTuple):
    """What a module that runs as Python returns: for each leaf a shape and dtype, or False if no graph may read it."""

    leaves: list[tuple[torch.Size, torch.dtype] | bool | None]
    spec: TreeSpec


class _Known(NamedTuple):
    slot: int
    buffer: torch.Tensor
    holder: weakref.ref[Any]  # the model's own tensor


def _alias(tensor: torch.Tensor) -> torch.Tensor:
    """Of a tensor that fills its storage. A later call can write into it, whether or not that is in inference mode."""
    with torch.inference_mode(False):
        return (
            torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(tensor.untyped_storage()).view(tensor.shape)
        )


class Planner:
    """The cut of one run of a step's Python. It describes each `Handover`, and leaves the rest to `on_handover`."""

    on_handover: Callable[[Handover], None]

    def __init__(self, copy: CutCopy, template: Callable[[Place, int], Template], device: torch.device) -> None:
        """`template` is also told how many modules have run as Python before."""
        self._copy, self._template, self._device = copy, template, device
        self._known: dict[int, _Known] = {}  # by the address of a storage
        self._slots = self._writes = self._modules = 0
        self.uses_cache = False  # whether a module that runs as Python is given the cache

    def _new_slot(self) -> int:
        self._slots += 1
        return self._slots

    def _given(self, place: Place, value: Any, sent: Buffers) -> Any:
        if isinstance(value, (*PLAIN, Outside)):
            return value
        if type(meaning_of(value)) is Slot:
            return meaning_of(value)
        if type(value) not in (torch.Tensor, Lazy) or value.device != self._device:
            what = value.what if isinstance(value, Opaque) else f"a {type(value).__name__}"
            raise UnsupportedStep(
                f"{named(place.module)} is given or returns {what}, which a graph cannot hand to Python"
            )
        tensor = forced(value)
        storage = tensor.untyped_storage()
        is_whole = tensor.is_contiguous() and tensor.nbytes == storage.nbytes()
        if (known := self._known.get(storage._cdata)) is None:
            whole = tensor if is_whole else tensor.as_strided([storage.nbytes() // tensor.itemsize], [1], 0)
            known = _Known(self._new_slot(), _alias(whole), weakref.ref(value))
            sent.append(known[:2])
        self._known[storage._cdata] = known if known.holder() is not None else known._replace(holder=weakref.ref(value))
        is_same = is_whole and tensor.shape == known.buffer.shape
        return Slot(known.slot, view=None if is_same else (tensor.shape, tensor.stride(), tensor.storage_offset()))

    def _result(self, kind: Any, made: Buffers) -> tuple[Any, Slot]:
        slot = self._new_slot()
        if kind is False:
            like = torch.empty(0, device=self._device)
            return Opaque("a result of Python", own := Slot(slot), (), like), own
        make = torch.empty if kind[1].is_floating_point else torch.zeros  # Integers may index a table.
        tensor = make(kind[0], dtype=kind[1], device=self._device)
        made.append((slot, _alias(tensor)))
        self._known[tensor.untyped_storage()._cdata] = _Known(*made[-1], weakref.ref(tensor))
        return tensor, Slot(slot, tensor)

    def _results(self, place: Place, values: tuple[Any, ...], made: Buffers) -> tuple[list[tuple[Any, Any]], TreeSpec]:
        """For each leaf, what the step goes on with, and what Python must have returned."""
        if place == END:
            return [(None, None)], tree_flatten(None)[1]
        if place.when is When.INSTEAD:
            kinds, spec = self._template(place, self._modules)
            self._modules += 1
            return [(None, None) if each is None else self._result(each, made) for each in kinds], spec
        leaves, spec = tree_flatten(hooks.unchanged(place, values))
        return [self._hook_s_result(each, made) for each in leaves], spec

    def _hook_s_result(self, given: Any, made: Buffers) -> tuple[Any, Any]:
        if not isinstance(given, torch.Tensor):
            return given, given
        return self._result(False if isinstance(given, Opaque) else (given.shape, given.dtype), made)

    def __call__(self, place: Place, values: tuple[Any, ...]) -> Any:
        sent: Buffers = []
        made: Buffers = []
        with unobserved():
            if self._copy.writes != self._writes:  # Python's copies may be out of date.
                self._known, self._writes = {}, self._copy.writes
            leaves, spec = tree_flatten(values)
            given = [self._given(place, each, sent) for each in leaves]
            build = _builder(tree_unflatten(range(len(leaves)), spec))
            results, spec = self._results(place, values, made)
        back = [each for each in self._known.values() if each.holder() is not None and place != END]
        copied_back = [each.slot for each in back], [each.buffer for each in back]
        taken = Tree([each for _, each in results], spec)
        has_cache = place != END and any(type(each) is Outside and each.is_of_the_cache for each in given)
        self.uses_cache |= has_cache and place.when is When.INSTEAD
        if self.uses_cache and not self._copy.has_own_cache:
            raise UnsupportedStep(f"{named(place.module)} runs as Python, and needs the model's own cache")
        masks = [index for index, each in enumerate(given) if type(each) is Outside and each.is_mask]
        only = taken.leaves[0] if spec.is_leaf() and type(taken.leaves[0]) is Slot and taken.leaves[0].kind else None
        notes = (self._copy.updated, self._copy.outsides, [] if place.when is When.INSTEAD else masks, only)
        self.on_handover(Handover(place, given, build, taken, sent, made, copied_back, *notes, has_cache))
        return tree_unflatten([each for each, _ in results], spec)


class Entry(NamedTuple):
    """What has happened at a cut."""

    place: Place
    given: list[Any]  # the leaves, with any changes that Python has made to them
    result: Any


class Derailed(Exception):
    """The remaining pieces of a step cannot follow what has happened at a cut. The argument says what that was."""


class Player:
    """Python's side of one step."""

    def __init__(self, inputs: dict[str, Any], python: Python) -> None:
        self.inputs, self._python = inputs, python
        self._live: dict[int, Any] = {}
        self._outside: dict[Outside, Any] = {}
        self._masks: dict[Outside, torch.Tensor] = {}  # as they were before any hook
        self.journal: list[Entry] = []
        self.at: Handover | None = None  # while its Python runs
        self.output: Any = None

    def find(self, outside: Outside) -> Any:
        if outside not in self._outside:
            self._outside[outside] = outside.find(self.inputs)
        return self._outside[outside]

    def _value(self, leaf: Any) -> Any:
        if type(leaf) is not Slot:
            return self.find(leaf) if type(leaf) is Outside else leaf
        value = self._live[leaf.index]
        return value if leaf.view is None else value.as_strided(*leaf.view[:2], leaf.view[2] + value.storage_offset())

    def _take(self, handover: Handover, result: Any) -> None:
        if (slot := handover.only_result) is not None and slot.takes(result):
            self._live[slot.index] = result.contiguous()
            return
        leaves, spec = tree_flatten(result)
        if spec != handover.taken.spec:
            raise Derailed("returned other kinds of values")
        for leaf, value in zip(handover.taken.leaves, leaves, strict=True):
            if type(leaf) is not Slot:
                known = self._value(leaf)
                if value is not known and not (
                    isinstance(known, PLAIN) and type(value) is type(known) and value == known
                ):
                    raise Derailed("replaced a mask, the cache or a setting")
            elif leaf.takes(value):
                self._live[leaf.index] = value if leaf.kind is None else value.contiguous()
            else:
                raise Derailed("returned a tensor of another shape or dtype")

    def play(self, handover: Handover) -> None:
        """Between two pieces. Raises `Derailed` only after its Python has run."""
        live, place = self._live, handover.place
        for each in handover.early:
            self.find(each)
        for slot, buffer in handover.sent:
            live[slot] = buffer.clone()
        given = list(map(self._value, handover.given))
        values = handover.build(given)
        if place is END:
            self.output = values[0]
            return
        for index in handover.masks:
            if isinstance(given[index], torch.Tensor) and handover.given[index] not in self._masks:
                self._masks[handover.given[index]] = given[index].clone()
        self.at = handover
        try:
            result = self._python(place, values)
        finally:
            self.at = None
        self.journal.append(Entry(place, given, result))
        self._take(handover, result)
        if self._masks and not all(torch.equal(self._outside[leaf], each) for leaf, each in self._masks.items()):
            raise Derailed("changed a mask")
        if (back := handover.copied_back)[0]:
            torch._foreach_copy_(back[1], [live[slot] for slot in back[0]])
