"""A step that takes the inputs which `generate()` has prepared, and that is cut wherever Python must run."""

import copy as copying
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map

from ...fallbacks import UnsupportedStep
from ...hf import modeling_api
from ...hf.as_shipped import parameters_of
from .. import hooks, inspection
from ..guards import Guards
from ..hooks import Place, When
from ..observations import Observations
from ..reasons import caller
from ..step import Cuts, Role, Step
from . import PatchedCopy
from .stand_ins import Opaque, StepCache

END = Place("", When.INSTEAD)  # the last cut, which is given the model's output and returns nothing


@dataclasses.dataclass(frozen=True)
class Outside:
    """At a cut, stands for something that a graph does not hold. `find` gets it from a step's real inputs."""

    index: int  # which is the same in each run of a step
    find: Callable[[dict[str, Any]], Any] = dataclasses.field(compare=False)
    is_mask: bool = False
    is_of_the_cache: bool = False


def _entry(*path: Any) -> Callable[[Any], Any]:
    return lambda inputs: functools.reduce(lambda value, key: value[key], path, inputs)


def _empty(kind: type, inputs: dict[str, Any]) -> Any:
    return kind()


def _part(key: str, name: str, inputs: dict[str, Any]) -> Any:
    return getattr(inputs[key], name)


def _real_mask(create: Callable[..., Any], given: dict[str, Any], kind: str | None, inputs: dict[str, Any]) -> Any:
    mask = create(**{name: each.find(inputs) if type(each) is Outside else each for name, each in given.items()})
    return mask if kind is None else mask[kind]


class _OwnCache(StepCache):
    """For a step that leaves the model's cache to the modules that run as Python."""

    def update(self, *args: Any, **kwargs: Any) -> Any:
        raise UnsupportedStep(f"{caller()} uses the cache in a way of its own")

    layers = property(update, lambda self, layers: None)


class CutCopy(PatchedCopy):
    """Its steps have `tensors` and a `cut`."""

    def __init__(self, model: Any, guards: Guards, cache_key: str, observations: Observations, cuts: Cuts) -> None:
        super().__init__(model, guards, cache_key, observations)
        self._cuts, self._outside = cuts, dict[int, tuple[Any, Outside]]()
        self.names = {self._copies[each]: name for name, each in model.named_modules() if each in self._copies}
        hooked = dict(cuts.hooked)
        vars(self._model)["forward"] = functools.partial(self._with_mask, self._model.forward)
        for copy, name in self.names.items():
            if name in hooked or name in cuts.python:
                vars(copy)["_call_impl"] = functools.partial(self._call, name, hooked.get(name, hooks.Hooked()), copy)
            elif any(hooks.GLOBAL_HOOKS):  # which PyTorch would run for a copy too
                vars(copy)["_call_impl"] = functools.partial(self._call, name, hooks.Hooked(), copy)

    def _with_mask(self, forward: Callable[..., Any], /, **inputs: Any) -> Any:
        """Stock may leave out a mask that hides nothing. Some models would then make one up, of the cache's length."""
        if inputs.get(name := self._step.form.mask) is None and self._step.form.has_keys:
            inputs[name] = self._note(self._padding(self._step, name), lambda real: None, is_mask=True)
        return forward(**inputs)

    def _call(self, name: str, hooked: hooks.Hooked, copy: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = hooks.enter(name, hooked, self._cut, args, kwargs)
        if name in self._cuts.python:
            output = self._cut(Place(name, When.INSTEAD), (args, kwargs))
        else:
            output = copy.forward(*args, **kwargs)
        return hooks.leave(copy, name, hooked, self._cut, args, kwargs, output)

    @property
    def writes(self) -> int:
        """How often this step may have changed a tensor in place so far."""
        return self._fuser.writes if self._fuser else 0

    @property
    def updated(self) -> frozenset[int]:
        """The layers to which this step has added keys so far, counted among those that hold any."""
        return frozenset(self._cache.updated)

    @property
    def outsides(self) -> tuple[Outside, ...]:
        return tuple(each for _, each in self._outside.values())

    @property
    def has_own_cache(self) -> bool:
        return self._step.form.has_own_cache

    def _cut(self, place: Place, values: tuple[Any, ...]) -> Any:
        assert self._step.cut is not None
        if self._fuser is not None:
            self._fuser.settle()
        modes = [torch._C._pop_torch_function_stack() for _ in inspection.function_modes()]
        try:
            result = self._step.cut(place, tree_map(self._for_a_cut, values))
        finally:
            for mode in reversed(modes):
                torch._C._push_on_torch_function_stack(mode)
        stand_ins = {outside: each for each, outside in self._outside.values()}
        return tree_map(lambda each: stand_ins[each] if type(each) is Outside else each, result)

    def _for_a_cut(self, value: Any) -> Any:
        """Attention layers may share their keys through a table, which only they read if they run as Python."""
        if self.has_own_cache and isinstance(value, Mapping) and not value and id(value) not in self._outside:
            self._note(value, functools.partial(_empty, type(value)))
        return self._outside[id(value)][1] if id(value) in self._outside else value

    def _note(self, stand_in: Any, find: Callable[[dict[str, Any]], Any], **flags: bool) -> Any:
        self._outside[id(stand_in)] = stand_in, Outside(len(self._outside), find, **flags)
        return stand_in

    def _mask(self, create: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Notes how to build the real one. That reads only the shape and dtype of the embeddings."""
        if self.has_own_cache and create.__name__ != modeling_api.ALL_MASKS:
            built = Opaque("the attention mask", None, (), self._like)
        elif (built := super()._mask(create, *args, **kwargs)) is None:
            return None
        given = {
            name: self._for_a_cut(each)
            for name, each in (dict(zip(parameters_of(create), args, strict=False)) | kwargs).items()
        }
        with torch._C.DisableTorchFunction():
            shape, like = (
                given["inputs_embeds"].shape,
                {"dtype": given["inputs_embeds"].dtype, "device": self._like.device},
            )
        given |= {
            "config": copying.copy(given["config"]),
            "inputs_embeds": Outside(-1, lambda _: torch.empty(shape, **like)),
        }
        if given.get("encoder_hidden_states") is not None:
            given["encoder_hidden_states"] = Outside(-1, _entry("encoder_outputs", 0))
        given = {name: None if isinstance(each, torch.Tensor) else each for name, each in given.items()}
        for kind, each in built.items() if isinstance(built, dict) else [(None, built)]:
            if id(each) not in self._outside:
                self._note(each, functools.partial(_real_mask, create, given, kind), is_mask=True)
        return built

    def _new_cache(self, step: Step) -> StepCache:
        self._cache = (_OwnCache if step.form.has_own_cache else StepCache)(step, self._like)
        return self._cache

    def _unread(self, step: Step, *path: Any) -> Any:
        return self._note(Opaque(f"`{path[-1]}`", None, (), step.tokens), _entry(*path))

    def _encoder_outputs(self, step: Step, fields: tuple[tuple[str, int | None], ...]) -> Any:
        assert step.form.encoded is not None
        outputs = {"last_hidden_state": self._note(step.encoded, _entry("encoder_outputs", 0))}
        for name, count in fields[1:]:
            if name == "attention_mask":
                outputs[name] = self._note(self._padding(step, "encoder_outputs"), _entry("encoder_outputs", name))
            elif count is None:
                outputs[name] = self._unread(step, "encoder_outputs", name)
            else:
                outputs[name] = tuple(self._unread(step, "encoder_outputs", name, each) for each in range(count))
        return step.form.encoded.cls(**outputs)

    def _own_cache(self, step: Step, cache: StepCache) -> Any:
        key, whole = self._cache_key, self._with_cross_attention(step, cache)
        self._note(step.length, lambda inputs: inputs[key].get_seq_length())
        for name in ("self_attention_cache", "cross_attention_cache") if whole is not cache else ():
            self._note(getattr(whole, name), functools.partial(_part, key, name), is_of_the_cache=True)
        return self._note(whole, _entry(key), is_of_the_cache=True)

    def _inputs(self, step: Step, cache: StepCache) -> dict[str, Any]:
        inputs, self._outside = {}, {}
        for name, role, value in step.form.keywords:
            if role is Role.CACHE:
                inputs[name] = self._own_cache(step, cache)
            elif role is Role.PADDING:
                inputs[name] = self._note(self._padding(step, name), _entry(name), is_mask=True)
            elif role is Role.ENCODED:
                inputs[name] = self._encoder_outputs(step, value)
            elif role is Role.UNREAD:
                inputs[name] = self._unread(step, name)
            else:
                inputs[name] = step.tensors[name] if role is Role.TENSOR else value
        return inputs

    def _end(self, outputs: Any) -> None:
        try:
            self._cut(END, (outputs,))
        finally:
            self._outside = {}
