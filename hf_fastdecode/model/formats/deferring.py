"""Puts off compressed-tensors' expansion of a model, which stock's `generate()` would have made, until it is needed.

That is at a forward outside our calls, and at a use of values that only the expanded model has. What a program has done
to the parameters meanwhile carries over.
"""

import contextlib
import copy
import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from . import compressed_tensors, saved
from .saved import FP8
from .weights import METADATA

HOOK_KEY: Any = "hf_fastdecode"  # among a layer's hooks
lock = threading.RLock()  # held while a model's layers are changed

_SAVED = "is_being_saved"  # an attribute of `Codes`, which makes the next `detach` an entry of a `state_dict`
_LAYOUT = ("data_ptr", "untyped_storage", "stride", "is_contiguous", "is_complex", "is_inference", "_version.__get__")
_AUTOGRAD = ("requires_grad_", "requires_grad.__set__", "grad.__set__", "is_leaf.__get__")
_NEED_NO_VALUES = METADATA | set(attrgetter(*_LAYOUT, *_AUTOGRAD)(torch.Tensor))
# These move codes as they are, for `load_state_dict` and `to`, unless another dtype or layer is involved.
_WRITES = attrgetter("copy_", "data.__set__")(torch.Tensor)
_MOVES = {*attrgetter("to", "cpu", "cuda")(torch.Tensor), *_WRITES, torch._has_compatible_shallow_copy_type}
_largest: "weakref.WeakKeyDictionary[nn.Module, float]" = weakref.WeakKeyDictionary()  # of an FP8 layer's codes


class Codes(nn.Parameter):
    """What an FP8 layer's `weight` is between calls. A program that computes with it means the expanded weight."""

    layer: nn.Module

    def _plain(self) -> nn.Parameter:
        with torch._C.DisableTorchFunctionSubclass():
            return nn.Parameter(self.detach(), self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if (layer := memo.get(id(self.layer))) is None:
            return copy.deepcopy(_with_values(self), memo)
        return _marked(copy.deepcopy(self._plain()), layer)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    @classmethod
    @torch._disable_dynamo
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _NEED_NO_VALUES:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        saved.expand_all((args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            if function is torch.Tensor.detach and vars(args[0]).pop(_SAVED, False):
                return saved.entry(args[0], args[0].layer, _expand_now)
            needed = _needing_values(function, args, kwargs)
        for each in needed:
            _with_values(each)
        with torch._C.DisableTorchFunctionSubclass():
            if (source := _written(function, args)) is not None and source.dtype == FP8:
                args = (args[0], source.to(args[0].dtype), *args[2:])  # An expanded weight keeps its dtype.
            return function(*args, **kwargs)


def _written(function: Any, args: Any) -> torch.Tensor | None:
    return args[1] if function in _WRITES and args[1:] and isinstance(args[1], torch.Tensor) else None


def _needing_values(function: Any, args: Any, kwargs: Any) -> set[Codes]:
    given = tree_leaves((args, kwargs))
    weights = {each for each in given if type(each) is Codes}
    is_move = function in _MOVES and saved.dtypes_in(given) == {FP8} and len(weights) == 1
    if is_move and function in _WRITES and type(args[0]) is Codes:
        source = _written(function, args)
        is_move = source is not None and not _holds_values(args[0].layer, source)
    return set() if is_move else weights


def _marked(weight: Any, layer: nn.Module) -> Any:
    if type(weight) is nn.Parameter and weight.dtype == FP8:
        weight.__class__, weight.layer = Codes, layer  # type: ignore[attr-defined]
    return weight


def _unmark(weight: Any) -> None:
    if type(weight) is Codes:
        weight.__class__ = nn.Parameter  # type: ignore[assignment]
        del weight.layer
        vars(weight).pop(_SAVED, None)


def _expand_now(layer: nn.Module) -> None:
    if (expansion := layer._forward_pre_hooks.get(HOOK_KEY)) is not None:
        expansion(layer)


def _with_values(weight: Any) -> Any:
    with lock:
        if type(weight) is Codes:
            _expand_now(weight.layer)
            _unmark(weight)  # which may no longer be that layer's
    return weight


def _largest_of(weight: torch.Tensor) -> float:
    if weight.is_meta or not weight.numel():
        return 0.0
    return (weight.detach().view(torch.uint8) & 0x7F).max().cpu().view(FP8).float().item()


def _holds_values(layer: nn.Module, weight: torch.Tensor | None) -> bool:
    """As opposed to codes. In a packed layer, only the program can have put values there.

    It may have cast them to the weight's dtype. Codes are scaled to fill FP8's range, and values are far smaller.
    """
    if weight is None or type(weight) is Codes:
        return False
    return weight.dtype != FP8 or 0 < _largest_of(weight) < _largest.get(layer, 0) / 16


class _Before:
    """A layer's parameters, which the library is about to replace. It lets their memory go as the library proceeds."""

    def __init__(self, layer: nn.Module) -> None:
        weight = layer._parameters.get("weight")
        _unmark(weight)
        self._layer, self._assigned = layer, weight if _holds_values(layer, weight) else None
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
            if (old := held()) is None:
                new.requires_grad_(requires_grad)
                continue
            if old is not self._assigned or old.dtype == FP8:
                with torch.inference_mode(old.is_inference()):
                    old.data = old.data.to(new.dtype) if old is self._assigned else new.data
            delattr(layer, name)
            layer._parameters[name] = old


def _save(layer: nn.Module, prefix: str, keep_vars: bool) -> None:
    if type(weight := layer._parameters.get("weight")) is Codes and not keep_vars:
        setattr(weight, _SAVED, True)


def _load(layer: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any) -> None:
    """Lets `load_state_dict` take a weight in either form, since the model may have been expanded after a save."""
    if (weight := state.get(f"{prefix}weight")) is not None:
        if f"{prefix}weight_scale" not in state:  # This layer's scales may not fit codes from elsewhere.
            saved.expand_all(weight)
        state[f"{prefix}weight"] = saved.plain(weight)
    given = {key.removeprefix(prefix): each for key, each in state.items() if key.startswith(prefix)}
    has_values = _holds_values(layer, given.get("weight"))
    has_codes = not has_values and not given.keys().isdisjoint(("weight", "weight_packed"))
    if has_values or (has_codes and metadata.get("assign_to_params_buffers")):
        _expand_now(layer)
    if has_codes and compressed_tensors.is_expanded(layer):
        for name in given:
            del state[prefix + name]
        state.update({prefix + name: each for name, each in compressed_tensors.expanded(layer, given).items()})


def _waiting(modules: Iterable[nn.Module]) -> list[nn.Module]:
    return [each for each in modules if HOOK_KEY in each._forward_pre_hooks]


@contextlib.contextmanager
def _carrying_over(layers: list[nn.Module]) -> Iterator[None]:
    before = list(map(_Before, layers))
    yield
    for layer, own in zip(layers, before, strict=True):
        own.carry_over()
        del layer._forward_pre_hooks[HOOK_KEY], layer._state_dict_pre_hooks[HOOK_KEY]


class Expansion:
    """Takes the place of the library's hook.

    Each layer has it too, for the programs that call only a part of the model, or its `forward`, as PEFT does.
    """

    def __init__(self, model: nn.Module | None, key: int, own_hook: Callable[..., Any]) -> None:
        """It has no `model` in a copy of some part."""
        self._model, self._key, self._own_hook = model, key, own_hook
        self._held: list[nn.Module] | None = None  # the layers, while the model has a call

    def __deepcopy__(self, memo: dict[int, Any]) -> "Expansion":
        """A copy of one layer must not copy the model."""
        return Expansion(memo.get(id(self._model)), self._key, self._own_hook)

    @torch._disable_dynamo
    def __call__(self, module: nn.Module, *_: Any) -> None:
        with lock, torch.inference_mode(False):
            if self._held is not None:
                return
            model = self._model
            if model is not None and self._key in model._forward_pre_hooks:  # which the library removes at its end
                with _carrying_over(_waiting(model.modules())):
                    self._own_hook(model, ())
            if _waiting([module]):  # which is no part of that model
                with _carrying_over([module]):
                    compressed_tensors.expand(module)

    def hold(self, layers: list[nn.Module]) -> None:
        """Some may have been copied from elsewhere, with another hook."""
        self._held = layers
        for each in layers:
            each._forward_pre_hooks[HOOK_KEY] = self
            _unmark(weight := each._parameters.get("weight"))
            if weight is not None and weight.dtype == FP8 and each not in _largest:
                _largest[each] = _largest_of(weight)

    def release(self) -> None:
        layers, self._held = self._held, None
        for each in layers or ():
            _marked(each._parameters.get("weight"), each)


def resume(model: nn.Module, modules: Iterable[nn.Module]) -> Expansion | None:
    """Holds a deferred expansion back for another call. It is made now if the program has assigned a `weight`."""
    found, layers = compressed_tensors.expanding_hook(model), _waiting(modules)
    with torch._C.DisableTorchFunctionSubclass():
        is_assigned = any(_holds_values(each, each._parameters.get("weight")) for each in layers)
    if found is not None and type(expansion := found[1]) is Expansion and not is_assigned:
        expansion.hold(layers)
        return expansion
    for each in layers:
        _expand_now(each)
    return None


def defer(model: nn.Module) -> Expansion | None:
    """At a model's first call, which must release the result."""
    if (found := compressed_tensors.expanding_hook(model)) is None:
        return None
    expansion = model._forward_pre_hooks[found[0]] = Expansion(model, *found)
    layers = [x for x in model.modules() if compressed_tensors.owns(x) and not compressed_tensors.is_expanded(x)]
    for each in layers:
        each.requires_grad_(False)  # as the expansion leaves it
        each._state_dict_pre_hooks[HOOK_KEY] = _save
        each._load_state_dict_pre_hooks[HOOK_KEY] = functools.partial(_load, each)
    expansion.hold(layers)
    return expansion
