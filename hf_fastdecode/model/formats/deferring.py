"""Puts off compressed-tensors' expansion of a model, which stock's `generate()` would have made, until it is needed.

That is at a forward outside our calls, and at a use of values that only the expanded model has. What a program has done
to the parameters meanwhile carries over.
"""

import copy
import functools
import threading
import weakref
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from . import compressed_tensors
from .weights import METADATA

HOOK_KEY: Any = "hf_fastdecode"  # among a layer's hooks
lock = threading.RLock()  # held while a model's layers are changed

_FP8 = torch.float8_e4m3fn
_LAYOUT = ("data_ptr", "untyped_storage", "stride", "is_contiguous", "is_complex", "is_inference", "_version.__get__")
_AUTOGRAD = ("requires_grad_", "requires_grad.__set__", "grad.__set__", "is_leaf.__get__")
_NEED_NO_VALUES = METADATA | set(attrgetter(*_LAYOUT, *_AUTOGRAD)(torch.Tensor))
# These move codes as they are, for `state_dict`, `load_state_dict` and `to`, unless another dtype is involved.
_MOVES = {*attrgetter("detach", "to", "cpu", "cuda", "copy_", "data.__set__")(torch.Tensor)}
_MOVES.add(torch._has_compatible_shallow_copy_type)


class Codes(nn.Parameter):
    """What an FP8 layer's `weight` is between calls. A program that computes with it means the expanded weight."""

    layer: nn.Module

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if (layer := memo.get(id(self.layer))) is None:
            return copy.deepcopy(_expanded(self), memo)
        return _marked(nn.Parameter(self.detach().clone(), self.requires_grad), layer)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return nn.Parameter(self.detach(), self.requires_grad).__reduce_ex__(protocol)

    @classmethod
    @torch._disable_dynamo
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            given = [] if function in _NEED_NO_VALUES else tree_leaves((args, kwargs))
            dtypes = {getattr(each, "dtype", each) for each in given if isinstance(each, torch.Tensor | torch.dtype)}
            for each in () if function in _MOVES and dtypes == {_FP8} else given:
                _expanded(each)
            return function(*args, **kwargs or {})


def _marked(weight: Any, layer: nn.Module) -> Any:
    if type(weight) is nn.Parameter and weight.dtype == _FP8:
        weight.__class__, weight.layer = Codes, layer  # type: ignore[attr-defined]
    return weight


def _unmark(weight: Any) -> None:
    if type(weight) is Codes:
        weight.__class__ = nn.Parameter  # type: ignore[assignment]
        del weight.layer


def _expand(layer: nn.Module) -> None:
    if (expansion := layer._forward_pre_hooks.get(HOOK_KEY)) is not None:
        expansion(layer)


def _expanded(weight: Any) -> Any:
    with lock:
        if type(weight) is Codes:
            _expand(weight.layer)
            _unmark(weight)  # which may no longer be that layer's
    return weight


def _is_assigned(weight: torch.Tensor | None) -> bool:
    """Whether a packed layer's `weight` holds values, which only the program can have put there."""
    return weight is not None and weight.dtype != _FP8


class _Before:
    """A layer's parameters, which the library is about to replace. It lets their memory go as the library proceeds."""

    def __init__(self, layer: nn.Module) -> None:
        weight = layer._parameters.get("weight")
        _unmark(weight)
        self._layer, self._assigned = layer, weight if _is_assigned(weight) else None
        if type(layer._parameters) is dict:  # which the library changes, while `to` may be going through it
            layer._parameters = dict(layer._parameters)
        parameters = layer.named_parameters(recurse=False)
        self._old = {name: (weakref.ref(each), each.requires_grad) for name, each in parameters}

    def carry_over(self) -> None:
        """A parameter that something still holds, such as an optimiser, stays the layer's."""
        layer = self._layer
        for name, (held, requires_grad) in self._old.items():
            if (new := getattr(layer, name, None)) is None:
                continue
            if (old := held()) is None or (old is not self._assigned and old.is_inference()):
                new.requires_grad_(requires_grad)
                continue
            if old is not self._assigned:
                old.data = new.data
            delattr(layer, name)
            layer._parameters[name] = old


def _load(layer: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any) -> None:
    """Lets `load_state_dict` take a weight in either form, since the model may have been expanded after a save."""
    given = {key.removeprefix(prefix): each for key, each in state.items() if key.startswith(prefix)}
    has_values = _is_assigned(given.get("weight"))
    has_codes = not has_values and not given.keys().isdisjoint(("weight", "weight_packed"))
    if has_values or (has_codes and metadata.get("assign_to_params_buffers")):
        _expand(layer)
    if has_codes and compressed_tensors.is_expanded(layer):
        for name in given:
            del state[prefix + name]
        state.update({prefix + name: each for name, each in compressed_tensors.expanded(layer, given).items()})


class Expansion:
    """Takes the place of the library's hook.

    Each layer has it too, for the programs that call only a part of the model, or its `forward`, as PEFT does.
    """

    def __init__(self, model: nn.Module | None, key: int, expand: Callable[..., Any], layers: list[nn.Module]) -> None:
        """With no `model`, it is in a copy of some part, whose layers it expands one at a time."""
        self._model, self._key, self._expand, self._layers = model, key, expand, layers
        self._is_held = False

    def __deepcopy__(self, memo: dict[int, Any]) -> "Expansion":
        """A copy of one layer must not copy the model."""
        other = memo[id(self)] = Expansion(memo.get(id(self._model)), self._key, self._expand, [])
        other._layers = [] if other._model is None else copy.deepcopy(self._layers, memo)
        return other

    def __call__(self, module: nn.Module, *_: Any) -> None:
        with lock, torch.inference_mode(False):
            model = self._model
            layers = [each for each in self._layers or [module] if HOOK_KEY in each._forward_pre_hooks]
            if self._is_held or not layers:
                return
            before = list(map(_Before, layers))
            if model is None:
                compressed_tensors.expand(module)
            elif self._key in model._forward_pre_hooks:  # which the library removes when it has finished
                self._expand(model, ())
            for layer, own in zip(layers, before, strict=True):
                own.carry_over()
                del layer._forward_pre_hooks[HOOK_KEY]

    def hold(self) -> None:
        """For the length of a call. A model that has been given a new `weight` is expanded instead."""
        for each in self._layers:
            _unmark(each._parameters.get("weight"))
        if any(_is_assigned(each._parameters.get("weight")) for each in self._layers):
            self(self._layers[0])
        self._is_held = True

    def release(self) -> None:
        self._is_held = False
        for each in self._layers:
            _marked(each._parameters.get("weight"), each)


def expansion_of(model: nn.Module) -> Expansion | None:
    """If it has been deferred, and is still to come."""
    found = compressed_tensors.expanding_hook(model)
    return found[1] if found is not None and type(found[1]) is Expansion else None


def defer(model: nn.Module) -> Expansion | None:
    if (found := compressed_tensors.expanding_hook(model)) is not None and type(found[1]) is not Expansion:
        layers = [each for each in model.modules() if compressed_tensors.owns(each)]
        layers = [each for each in layers if not compressed_tensors.is_expanded(each)]
        if not layers:
            return None
        hook = model._forward_pre_hooks[found[0]] = Expansion(model, *found, layers)
        for each in layers:
            each.requires_grad_(False)  # as the expansion leaves it
            each._forward_pre_hooks[HOOK_KEY] = hook
            each._load_state_dict_pre_hooks[HOOK_KEY] = functools.partial(_load, each)
    return expansion_of(model)
