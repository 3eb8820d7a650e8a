"""The forwards that a library's quantised layers have during a call."""

import contextlib
import weakref
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from ...ops import backend
from ...ops.experts import experts_for
from ...ops.linear import Layer, unreadable
from . import compressed_tensors, experts, fine_grained, gptq
from .reading import Reader, Unreadable
from .weights import Packed

_READERS: tuple[Reader, ...] = (compressed_tensors, fine_grained, gptq)


def reader_of(module: nn.Module) -> Reader | None:
    for each in _READERS:
        if each.owns(module):
            return each
    return None


def checked(layer: Layer) -> Layer:
    if layer.quantisation is not None and (why := unreadable(layer)):
        raise Unreadable(why)
    return layer


def read(module: Any) -> Layer:
    """A quantised linear layer, as views of the tensors that it has now. Raises `Unreadable`."""
    reader = reader_of(module)
    assert reader is not None
    return checked(reader.read(module))


class LiveLayer:
    """Reads a module that it does not keep alive. In a copy of the model it reads the module's copy."""

    def __init__(self, module: Any) -> None:
        self._module = weakref.ref(module)

    def __call__(self) -> Layer:
        return read(self._module())

    def __deepcopy__(self, memo: dict[int, Any]) -> "LiveLayer":
        return LiveLayer(memo.get(id(self._module()), self._module()))


def linear_forward(module: nn.Module, input: torch.Tensor) -> torch.Tensor:
    layer = read(module)
    return functional.linear(input, Packed(layer, input.dtype) if layer.quantisation else layer.weight, layer.bias)


def experts_forward(
    module: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    if torch.is_grad_enabled():  # as in another thread's training step
        return type(module).forward(module, hidden_states, top_k_index, top_k_weights)
    given = (
        experts.read(module),
        None,
        hidden_states,
        top_k_index,
        top_k_weights,
        top_k_index.new_ones(len(top_k_index)),
    )
    if hidden_states.is_cuda:
        with contextlib.suppress(backend.KernelUnavailable):
            return experts.results_of_pairs(experts_for(backend.choose(hidden_states.device).name), *given).sum(0)
    return experts.results_of_pairs(experts_for("torch"), *given).sum(0)


def forward_of(module: nn.Module) -> Any:
    """The one of these that is the module's forward now, if any."""
    function = getattr(vars(module).get("forward"), "__func__", None)
    return function if function is linear_forward or function is experts_forward else None


def layer_of(module: nn.Module) -> Layer | None:
    """Of a linear layer that has our forward."""
    return read(module) if forward_of(module) is linear_forward else None
