"""An FP8 layer's `weight` in a `state_dict`, where stock would have had the expanded weight.

It holds the FP8 codes while it is only copied, rearranged, loaded or given to `save_pretrained`. Any other use turns it
into the values and expands the model, after which all the model's other entries follow, so that no dict mixes the two.
"""

import contextlib
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

from ...hf.checkpoints import is_being_written
from . import compressed_tensors

FP8 = torch.float8_e4m3fn
_READS = ("item", "tolist", "numpy", "equal", "allclose", "__float__", "__bool__")
# Serialisers such as safetensors call one of these before they read the dtype, so dequantising then is early enough.
_MEMORY = ("data_ptr", "untyped_storage", "storage", "_typed_storage", "__dlpack__")
_COPIES = (*attrgetter("clone", "to", "cpu", "cuda", "pin_memory")(torch.Tensor), torch.clone)
_ALIASES = attrgetter("detach", "data.__get__")(torch.Tensor)
_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class _Whole:
    """The source of a whole weight's values. Only one that shares the model's memory has a `parameter`."""

    scheme: Any
    scales: torch.Tensor
    parameter: torch.Tensor | None
    layer: "weakref.ref[nn.Module]"
    expand_model: Callable[[nn.Module], None]

    def expand(self) -> None:
        if (layer := self.layer()) is not None:
            self.expand_model(layer)

    def values(self, codes: torch.Tensor) -> torch.Tensor:
        if self.parameter is not None and self.parameter.dtype != FP8:
            return self.parameter.data
        return compressed_tensors.decompress(self.scheme, {"weight": codes, "weight_scale": self.scales})["weight"]


@dataclass(frozen=True)
class _Part:
    """The scales of a slice or other rearrangement would be hard to follow, so the same op makes its values."""

    function: Callable[..., Any]
    given: _Arguments
    index: int  # among the op's results

    def expand(self) -> None:
        expand_all(self.given)

    def values(self, codes: torch.Tensor) -> torch.Tensor:
        args, kwargs = tree_map_only(Saved, lambda each: each._source.values(_codes(each)), self.given)
        return tree_leaves(self.function(*args, **kwargs))[self.index]


class Saved(torch.Tensor):
    _source: _Whole | _Part

    def __setattr__(self, name: str, value: Any) -> None:
        """`nn.Parameter(saved)` sets `_is_param`. A parameter holds plain codes, which its own layer scales."""
        if name == "_is_param":
            _unmark(self, nn.Parameter)
        else:
            super().__setattr__(name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        expand_all(self)
        return self.__reduce_ex__(protocol)

    @classmethod
    @torch._disable_dynamo
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = args, kwargs = args, kwargs or {}
        # Most ops have no kernel for FP8.
        with torch._C.DisableTorchFunctionSubclass(), contextlib.suppress(NotImplementedError):
            if not _needs_values(function, given):
                result = function(*args, **kwargs)
                if dtypes_in(_tensors(result)) <= {FP8} or (function is torch.Tensor.view and is_being_written()):
                    return _marked_result(result, function, given)
        expand_all(given)
        return function(*args, **kwargs)


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [each for each in tree_leaves(tree) if isinstance(each, torch.Tensor)]


def dtypes_in(leaves: list[Any]) -> set[Any]:
    return {getattr(each, "dtype", each) for each in leaves if isinstance(each, torch.Tensor | torch.dtype)}


def _mark(codes: torch.Tensor, source: _Whole | _Part) -> Saved:
    saved = codes.as_subclass(Saved)
    saved._source = source
    return saved


def _unmark(saved: Saved, kind: Any) -> None:
    del saved._source
    saved.__class__ = kind


def _codes(saved: Saved) -> torch.Tensor:
    with torch._C.DisableTorchFunctionSubclass():
        return saved.as_subclass(torch.Tensor)


def _whole(tensor: Any) -> _Whole | None:
    return tensor._source if type(tensor) is Saved and isinstance(tensor._source, _Whole) else None


def _is_outdated(tensor: Any) -> bool:
    layer = whole.layer() if (whole := _whole(tensor)) else None
    return layer is not None and compressed_tensors.is_expanded(layer)


def _needs_values(function: Any, given: _Arguments) -> bool:
    name, leaves = function.__name__, tree_leaves(given)
    has_other_floats = any(each.is_floating_point for each in dtypes_in(leaves) - {FP8})
    reads = name in _READS or (name in _MEMORY and not is_being_written())
    if reads or has_other_floats or any(map(_is_outdated, leaves)):
        return True
    writes = name == "__setitem__" or (name.endswith("_") and not name.endswith(("__", "requires_grad_")))
    return any(type(each) is Saved for each in _tensors((given[0][:1] if writes else (), given[1].get("out"))))


def _marked_result(result: Any, function: Any, given: _Arguments) -> Any:
    inputs = _tensors(given)
    if any(result is each for each in inputs):
        return result
    if function in _COPIES + _ALIASES and (whole := _whole(inputs[0])):
        if function in _COPIES:
            whole = replace(whole, scales=whole.scales.to(result.device, copy=True), parameter=None)
        return _mark(result, whole)
    leaves, structure = tree_flatten(result)
    for index, each in enumerate(leaves):
        if isinstance(each, torch.Tensor) and each.dtype == FP8:
            part = _Part(function, given, index)
            # A copy must not follow later edits of the weight, as a view does, so its values are worked out now.
            if all(each.untyped_storage() is not x.untyped_storage() for x in inputs):
                part = _Part(torch.Tensor.detach, ((part.values(each),), {}), 0)
            leaves[index] = _mark(each, part)
    return structure.unflatten(leaves)


def entry(parameter: torch.Tensor, layer: Any, expand_model: Callable[[nn.Module], None]) -> Saved:
    """For a layer's `state_dict`."""
    whole = _Whole(layer.quantization_scheme, layer.weight_scale.detach(), parameter, weakref.ref(layer), expand_model)
    return _mark(parameter.detach(), whole)


def plain(tensor: Any) -> Any:
    """Its codes, unless the model has been expanded since."""
    if _is_outdated(tensor):
        expand_all(tensor)
    return _codes(tensor) if type(tensor) is Saved else tensor


def expand_all(tree: Any) -> None:
    """Turns each `Saved` in it into its values, in place."""
    for each in _tensors(tree):
        if type(each) is Saved:
            each._source.expand()
            values = each._source.values(_codes(each))
            _unmark(each, torch.Tensor)
            each.data = values
