"""Replacements for model code that a CUDA graph cannot capture. `quirks.py` says where most of them apply."""

import numbers
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ...fallbacks import UnsupportedStep
from ...ops.devices import capturing, to_device
from ..reasons import caller
from .variants import unobserved


class _Unprinted(TorchFunctionMode):
    """torchao looks for a class's name in the `repr` of a tensor, which would read its values."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return type(args[0]).__name__ if function is torch.Tensor.__repr__ else function(*args, **kwargs or {})


class Capturable(TorchFunctionMode):
    """Avoids a step's transfers between host and device: of constants, of `arange`'s bounds, and for a `repr`."""

    def __init__(self, tokens: torch.Tensor, *, checks: bool) -> None:
        super().__init__()
        self._tokens, self._checks, self._is_captured = tokens.shape[1], checks, capturing(tokens.device)

    def _positions(self, start: torch.Tensor, end: torch.Tensor, **options: Any) -> torch.Tensor:
        if self._checks:
            with unobserved():
                if end - start != self._tokens:
                    raise UnsupportedStep(f"{caller()} makes a tensor whose size follows the length")
        options.setdefault("device", start.device)
        return torch.arange(self._tokens, **options) + start

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.tensor and "device" in kwargs and len(args) == 1 and isinstance(args[0], numbers.Real):
            return torch.full((), args[0], **kwargs)  # type: ignore[call-overload]
        if self._is_captured and function is torch.Tensor.to and args[0].device.type == "cpu":
            target = function(args[0].new_empty(0), *args[1:], **kwargs)
            return to_device(args[0], target.device, target.dtype)
        if function is torch.arange and len(args) == 2 and all(isinstance(each, torch.Tensor) for each in args):
            return self._positions(*args, **kwargs)
        if function is torch.nn.functional.linear and len(args) > 1 and hasattr(args[1], "__tensor_flatten__"):
            with _Unprinted():  # No mode that is active now would see the ops of the weight's own handler.
                return type(args[1]).__torch_function__(function, (type(args[1]),), args, kwargs)
        return function(*args, **kwargs)


class _NeverTrue(TorchFunctionMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.arange:  # MusicGen counts its positions on the host.
            kwargs = {"device": self._device} | (kwargs or {})
        return False if function is torch.Tensor.__bool__ else function(*args, **kwargs or {})


def without_growing(device: torch.device, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _NeverTrue(device):
        return forward(*args, **kwargs)


def add_deepstack(hidden_states: torch.Tensor, mask: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
    """The `features` are those of all tokens, with zeros outside the mask, so that nothing is counted on the host."""
    return hidden_states + features.to(hidden_states.dtype)


def bias_by_distance(module: Any) -> torch.Tensor:
    """T5's bias for a query at the distance from which all keys get the same."""
    furthest = module.relative_attention_max_distance
    return type(module).compute_bias(module, 1, furthest + 1, past_seen_tokens=furthest)


def _plain(module: Any, queries: Any, keys: Any, values: Any, mask: None, scaling: float) -> Any:
    weights = (queries @ keys.mT * scaling).softmax(-1)
    return (weights @ values).transpose(1, 2), weights


def through_the_interface(
    attend: Callable[..., Any],
    module: Any,
    hidden_states: torch.Tensor,
    key_value_states: torch.Tensor | None = None,
    attention_mask: Any = None,
    **others: Any,
) -> Any:
    """Replaces the forward of an attention module that does not use transformers' attention interface."""
    cache = next(each for each in others.values() if hasattr(each, "get_seq_length"))

    def heads_of(projection: Any) -> torch.Tensor:
        return projection(hidden_states).view(*hidden_states.shape[:2], -1, module.head_dim).transpose(1, 2)

    queries = heads_of(module.q_proj)
    if key_value_states is None:
        own = getattr(cache, "self_attention_cache", cache)
        keys, values = own.update(heads_of(module.k_proj), heads_of(module.v_proj), module.layer_idx)
    else:
        layer = cache.cross_attention_cache.layers[module.layer_idx]
        keys, values = layer.keys, layer.values
    out, weights = attend("eager", _plain, module, queries, keys, values, attention_mask, scaling=module.scaling)
    return module.out_proj(out.flatten(2)), weights
