"""Packs experts again that transformers has expanded on loading: compressed-tensors' and, on some cards, others.

Their codes are read from the checkpoint's local files, and are taken only if they give exactly the expanded weights.
Anything but a call of ours then expands such a parameter again, in place and for good, and finds it as it was.
"""

import re
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from ...hf import experts_api, quantisers
from ...hf.checkpoints import Checkpoint, stored_quantisation
from ...ops.linear import E2M1, INDEX, LOWEST_FIRST, Format, Layer, Quantisation, unreadable
from ..wrappers import foreign_author, is_compiled
from .reading import Unreadable
from .stored import parts_of_experts, quantised_layer
from .weights import METADATA, dequantised

_MXFP4 = Format(INDEX, 1, 32, LOWEST_FIRST[4], codebook=E2M1)

_lock = threading.RLock()
# For each model that was looked at: None without quantised experts, and otherwise why some stay expanded, if any do.
_outcomes: "weakref.WeakKeyDictionary[nn.Module, list[str] | None]" = weakref.WeakKeyDictionary()


class Repacked(torch.Tensor):
    """What a parameter is while it is packed."""

    layer: Layer
    is_transposed: bool

    def __tensor_flatten__(self) -> Any:
        return [], None

    def __deepcopy__(self, memo: Any) -> Any:
        return _expanded(self).__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _expanded(self).__reduce_ex__(protocol)

    @classmethod
    @torch._disable_dynamo
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            for each in () if function in METADATA else tree_leaves((args, kwargs)):
                _expanded(each)
            return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError(f"{op} has met a packed expert weight while PyTorch's tensor subclasses were switched off.")


def runs_own_experts(module: nn.Module) -> bool:
    """Whether it is a layer of experts, with nobody else's implementation or forward."""
    if not experts_api.chooses_experts(module) or "forward" in vars(module):
        return False
    return not any(map(foreign_author, filter(None, (experts_api.experts_function(module), type(module).forward))))


def holds_repacked(module: nn.Module) -> bool:
    return Repacked in map(type, module._parameters.values())


def _each_expert(layer: Layer, dtype: torch.dtype) -> Iterator[torch.Tensor]:
    return (dequantised(layer.of_expert(index), dtype) for index in range(len(layer.weight)))


def _swap(parameter: torch.Tensor, other: torch.Tensor) -> None:
    """The parameter stays the same object, with the same table of attributes, which the guards watch."""
    own = {name: each for name, each in vars(parameter).items() if name not in ("layer", "is_transposed", "_is_param")}
    vars(parameter).clear()
    vars(parameter).update(own | vars(other))
    other.requires_grad_(parameter.requires_grad)
    parameter.__class__, other.__class__ = other.__class__, parameter.__class__
    torch._C._swap_tensor_impl(parameter, other)


def _expanded(parameter: Any) -> Any:
    """The same object, which is no longer `Repacked`."""
    with _lock:
        if type(parameter) is Repacked:
            with (
                torch._C.DisableTorchFunction(),
                _disable_current_modes(),
                torch.inference_mode(False),
                torch.no_grad(),
            ):
                values = torch.empty(parameter.shape, dtype=parameter.dtype, device=parameter.device)
                for index, each in enumerate(_each_expert(parameter.layer, parameter.dtype)):
                    values[index] = each.T if parameter.is_transposed else each
                _swap(parameter, nn.Parameter(values))
    return parameter


def _joined(layers: list[Layer], join: Callable[[list[torch.Tensor]], torch.Tensor]) -> Layer:
    hows: list[Any] = [each.quantisation for each in layers]
    if any(each.groups is not None for each in hows):
        raise Unreadable("their inputs are reordered")
    zeros = None if hows[0].zeros is None else join([each.zeros for each in hows])
    how = Quantisation(hows[0].format, join([each.scales for each in hows]), zeros)
    return Layer(join([each.weight for each in layers]), None, how)


def _stored(checkpoint: Checkpoint, prefix: str, name: str, experts: int, scheme: Any) -> Layer:
    """What the checkpoint has for a parameter, on the CPU."""
    if tensors := checkpoint.tensors(f"{prefix}.{name}_"):
        if "blocks" not in tensors:
            raise Unreadable("the checkpoint has them in one tensor")
        return Layer(tensors["blocks"].flatten(2).view(torch.int32), None, Quantisation(_MXFP4, tensors["scales"]))

    parts = parts_of_experts(checkpoint, prefix, name)
    stored = ([checkpoint.tensors(f"{prefix}.{index}.{each}.") for each in parts] for index in range(experts))
    found = ([quantised_layer(checkpoint, each, scheme) for each in own] for own in stored)
    return _joined([_joined(each, torch.cat) for each in found], torch.stack)


def _is_held_elsewhere(module: nn.Module, name: str) -> bool:
    """Whether a view, a gradient or autograd refers to its memory, and would lose touch with it."""
    parameter: Any = module._parameters[name]
    shares = torch._C._storage_Use_Count(parameter.untyped_storage()._cdata) > 2
    is_watched = parameter.grad is not None or parameter._backward_hooks or parameter._post_accumulate_grad_hooks
    return bool(shares or is_watched or parameter._use_count() > 1 or weakref.getweakrefcount(parameter))


def _repack(module: Any, name: str, layer: Layer) -> None:
    parameter, how = module._parameters[name], layer.quantisation
    assert how is not None
    tensors = [None if each is None else each.to(parameter.device, copy=True) for each in (layer.weight, *how[1:3])]
    layer = Layer(tensors[0], None, Quantisation(how.format, *tensors[1:]))  # type: ignore[arg-type]
    if why := unreadable(layer):
        raise Unreadable(why)
    shape = (len(layer.weight), *((layer.depth, layer.size) if module.is_transposed else (layer.size, layer.depth)))
    if type(parameter) is not nn.Parameter or parameter.shape != shape or _is_held_elsewhere(module, name):
        raise Unreadable("other tensors refer to them")
    pairs = zip(_each_expert(layer, parameter.dtype), parameter.mT if module.is_transposed else parameter, strict=True)
    if not torch.stack([(ours == theirs).all() for ours, theirs in pairs]).all():
        raise Unreadable("their values are not exactly the checkpoint's")
    del pairs
    packed: Any = torch.Tensor._make_wrapper_subclass(Repacked, shape, dtype=parameter.dtype, device=parameter.device)
    packed.layer, packed.is_transposed, packed._is_param = layer, module.is_transposed, True
    with torch._C.DisableTorchFunctionSubclass():
        _swap(parameter, packed)


def _layer_of_model(name: str) -> tuple[str, ...]:
    """What a module's name shares with the checkpoint's, whatever transformers has renamed."""
    return tuple(re.findall(r"(?<=\.)\d+(?=\.)", name))


def _repack_all(model: Any) -> list[str] | None:
    modules = {name: each for name, each in model.named_modules() if experts_api.chooses_experts(each)}
    modules = {name: each for name, each in modules.items() if not quantisers.is_in_fp8(each)}
    if not modules or not stored_quantisation(model):
        return None
    if (checkpoint := Checkpoint.of(model)) is None or not checkpoint.has_quantised_experts:
        return None
    prefixes = sorted(
        {key.partition(".experts.")[0] + ".experts" for key in checkpoint.keys if ".experts." in key}, key=len
    )
    scheme, reasons = quantisers.scheme_of_experts(model), []
    for path, module in modules.items():
        own = [each for each in prefixes if _layer_of_model(each) == _layer_of_model(path)]
        prefix = path if path in own else own[-1] if own else path
        for name in experts_api.parts_of(module)[:2]:
            try:
                if not path.endswith(".experts") or name not in module._parameters or not runs_own_experts(module):
                    raise Unreadable("other code than transformers' runs them")
                _repack(module, name, _stored(checkpoint, prefix, name, len(module._parameters[name]), scheme))
            except (Unreadable, OSError, KeyError, RuntimeError) as error:  # as for parts that do not fit together
                why = error.args[0] if type(error) is Unreadable else f"reading them gave {error!r}"
                reasons.append(f"The experts in `{path}` stay as they were expanded on loading, because {why}.")
    return reasons


def repack_once(model: Any) -> None:
    """Not in training, which would expand them again."""
    if model not in _outcomes and not model.training:
        with torch.inference_mode(False), torch.no_grad():
            _outcomes[model] = None if any(map(is_compiled, model.modules())) else _repack_all(model)


def was_repacked(model: Any) -> bool:
    return _outcomes.get(model) is not None


def why_expanded(model: Any) -> str | None:
    return next(iter(_outcomes.get(model) or ()), None)
