"""Forwards that take fewer or shorter launches than a layer's own. In a replay, launches are most of the cost."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..ops import layers as launch
from .residuals import Pending

_WIDEST_NORM = 2**15
_IS_GELU = {"SiLUActivation": False, "SiLU": False, "GELUTanh": True, "NewGELUActivation": True}


def _norm(module: Any, inputs: torch.Tensor | Pending) -> torch.Tensor:
    pending, gemma = Pending.of(inputs), type(module).__name__.startswith("Gemma")
    if pending.dtypes != {module.weight.dtype} or len(module.weight) > _WIDEST_NORM:
        return type(module).forward(module, pending.tensor())
    return pending.normalised(module.weight, module.eps if gemma else module.variance_epsilon, around_one=gemma)


def _gate(activation: Any, gates: torch.Tensor, ups: torch.Tensor) -> torch.Tensor:
    gelu = _IS_GELU.get(type(activation).__name__)
    if gelu is None or gates.dtype != ups.dtype:
        return activation(gates) * ups
    return launch.gate(gates, ups, gelu=gelu)


def _can_project(inputs: torch.Tensor, layers: list[Any], most_rows: int) -> bool:
    """Whether the kernel takes these layers. It only pays in a decode step, and up to so many rows."""
    if inputs.shape[-2] != 1 or torch.is_autocast_enabled(inputs.device.type):
        return False
    if any(type(layer) is not nn.Linear for layer in layers):
        return False
    tensors = [each for layer in layers for each in (layer.weight, layer.bias) if each is not None]
    depth = inputs.shape[-1]
    fits = depth % 8 == 0 and inputs.numel() // depth <= (1 if inputs.dtype == torch.float32 else most_rows)
    return fits and all(each.dtype == inputs.dtype and each.is_contiguous() for each in tensors)


def _project(inputs: torch.Tensor, layers: list[Any]) -> list[torch.Tensor]:
    return launch.project(inputs, [(layer.weight, layer.bias) for layer in layers])


def _linear(module: Any, inputs: torch.Tensor) -> torch.Tensor:
    if _can_project(inputs, [module], 128 if module.out_features % 8 else 1):
        return _project(inputs, [module])[0]
    return nn.Linear.forward(module, inputs)


class _Together:
    """The forwards of layers that are called in turn on one input. The first call does the work of all."""

    def __init__(self, layers: list[Any]) -> None:
        self._layers = layers
        self._inputs: torch.Tensor | None = None
        self._results: list[torch.Tensor] = []

    def forward(self, index: int, inputs: torch.Tensor) -> torch.Tensor:
        if not index and _can_project(inputs, self._layers, 128):
            self._inputs, self._results = inputs, _project(inputs, self._layers)
        result = self._results[index] if inputs is self._inputs else _linear(self._layers[index], inputs)
        if index == len(self._layers) - 1:
            self._inputs, self._results = None, []
        return result


def _gated_mlp(module: Any, inputs: torch.Tensor) -> torch.Tensor:
    layers, gelu = [module.gate_proj, module.up_proj], _IS_GELU.get(type(module.act_fn).__name__)
    if gelu is None or not _can_project(inputs, layers, 128):
        return module.down_proj(_gate(module.act_fn, *(layer(inputs) for layer in layers)))
    weights = [(layer.weight, layer.bias) for layer in layers]
    return module.down_proj(launch.project_gated(inputs, *weights, gelu=gelu))


def _joint_gated_mlp(module: Any, inputs: torch.Tensor) -> torch.Tensor:
    return module.down_proj(_gate(module.activation_fn, *module.gate_up_proj(inputs).chunk(2, -1)))


def _tanh_gelu(module: Any, inputs: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.gelu(inputs, approximate="tanh")


def _unchanged(module: Any, inputs: Any) -> Any:
    return inputs


def _deferred(module: Any, forward: Callable[[Any], torch.Tensor], inputs: Any) -> Pending:
    if type(module) is nn.Linear and _can_project(inputs, [module], 64):
        return Pending(launch.project_in_parts(inputs, (module.weight, module.bias)), inputs.dtype)
    return Pending.of(forward(inputs))


def _defer_residuals(trunk: Any) -> None:
    """What ends a branch returns a pending sum, unless PEFT has wrapped a module that it would pass through."""
    passed = [trunk.norm, *trunk.layers, *(child for layer in trunk.layers for child in layer.children())]
    if not all(type(each) is nn.Dropout or type(each).__module__ == type(trunk).__module__ for each in passed):
        return
    for layer in trunk.layers:
        ends = [layer.self_attn.o_proj, layer.mlp.down_proj]
        if type(trunk).__name__.startswith("Gemma"):
            ends += [layer.post_attention_layernorm, layer.post_feedforward_layernorm]
        for end in ends:
            vars(end)["forward"] = functools.partial(_deferred, end, end.forward)


_SELF_ATTENTION = {"self_attn": ("q_proj", "k_proj", "v_proj"), "SelfAttention": ("q", "k", "v")}
_LIKE_LLAMA = ("Llama", "Mistral", "Qwen2", "Qwen3", "Gemma2", "Gemma3")
_TRUNKS = {f"{family}Model" for family in (*_LIKE_LLAMA, "Phi3", "Gemma3Text")} - {"Gemma3Model"}
_FUSED: dict[str, Callable[..., torch.Tensor]] = {
    **{f"{family}RMSNorm": _norm for family in (*_LIKE_LLAMA, "Phi3")},
    **{f"{family}MLP": _gated_mlp for family in _LIKE_LLAMA},
    "T5LayerNorm": _norm,
    "Phi3MLP": _joint_gated_mlp,
    "NewGELUActivation": _tanh_gelu,
    "Dropout": _unchanged,
}


def fuse(module: Any, name: str) -> None:
    """Changes a copy of a module, after its children. The guards have vouched that these classes are the libraries'."""
    forward = _linear if type(module) is nn.Linear else _FUSED.get(type(module).__name__)
    if forward is not None:
        module.forward = functools.partial(forward, module)
    if type(module).__name__ in _TRUNKS:
        _defer_residuals(module)
    layers = [getattr(module, each, None) for each in _SELF_ATTENTION.get(name, ())]
    if all(type(layer) is nn.Linear for layer in layers):
        together = _Together(layers)
        for index, layer in enumerate(layers):
            vars(layer)["forward"] = functools.partial(together.forward, index)
