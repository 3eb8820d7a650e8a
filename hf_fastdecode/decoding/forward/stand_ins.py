"""Forwards for the small layers that a model spells out in many PyTorch operations, each of which is a launch."""

from collections.abc import Callable
from typing import Any

import torch

from ...ops import backend

_WIDEST_NORM = 2**15
_IS_GELU = {"SiLUActivation": False, "SiLU": False, "GELUTanh": True, "NewGELUActivation": True}


def _norm(module: Any, inputs: torch.Tensor) -> torch.Tensor:
    if inputs.dtype != module.weight.dtype or inputs.shape[-1] > _WIDEST_NORM:
        return type(module).forward(module, inputs)
    gemma = type(module).__name__.startswith("Gemma")
    epsilon = module.eps if gemma else module.variance_epsilon
    return backend.load("triton").ops.rms_norm(inputs, module.weight, epsilon, around_one=gemma)


def _gate(activation: Any, gates: torch.Tensor, ups: torch.Tensor) -> torch.Tensor:
    gelu = _IS_GELU.get(type(activation).__name__)
    if gelu is None or gates.dtype != ups.dtype:
        return activation(gates) * ups
    return backend.load("triton").ops.gate(gates, ups, gelu=gelu)


def _gated_mlp(module: Any, inputs: torch.Tensor) -> torch.Tensor:
    return module.down_proj(_gate(module.act_fn, module.gate_proj(inputs), module.up_proj(inputs)))


def _joint_gated_mlp(module: Any, inputs: torch.Tensor) -> torch.Tensor:
    return module.down_proj(_gate(module.activation_fn, *module.gate_up_proj(inputs).chunk(2, -1)))


def _tanh_gelu(module: Any, inputs: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.gelu(inputs, approximate="tanh")


_LIKE_LLAMA = ("Llama", "Mistral", "Qwen2", "Qwen3", "Gemma2", "Gemma3")
_STAND_INS: dict[str, Callable[..., torch.Tensor]] = {
    **{f"{family}RMSNorm": _norm for family in (*_LIKE_LLAMA, "Phi3")},
    **{f"{family}MLP": _gated_mlp for family in _LIKE_LLAMA},
    "T5LayerNorm": _norm,
    "Phi3MLP": _joint_gated_mlp,
    "NewGELUActivation": _tanh_gelu,
}


def stand_in(module: Any) -> Callable[..., torch.Tensor] | None:
    """The module must have passed the survey, which vouches that a class of this name is transformers' own."""
    return _STAND_INS.get(type(module).__name__)
