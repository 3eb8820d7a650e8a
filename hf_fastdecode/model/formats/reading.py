"""What the readers of the libraries' layers share."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from ...ops.linear import Layer

_facts = WeakIdKeyDictionary()  # by a tensor: its state when it was looked at, and what was found


class Unreadable(Exception):
    """A layer is of a variant that the kernels do not know. It holds what is special about it, and any remedy."""


class Reader(Protocol):
    """A Python module for one library."""

    LIBRARY: str

    def owns(self, module: nn.Module) -> bool:
        """Whether it is one of the library's quantised layers, of any variant."""

    def read(self, module: Any) -> Layer:
        """Views of the module's tensors as they are now. Raises `Unreadable`."""

    def has_own_forward(self, module: nn.Module) -> bool:
        """Whether the module runs the library's code, and nobody else's."""

    def dequantise(self, module: Any) -> torch.Tensor | None:
        """With the library's own code, as (outputs, inputs)."""


def fact_about(tensor: torch.Tensor, find: Callable[[], Any]) -> Any:
    """The result of `find`, cached until the tensor changes, because `find` waits for the device."""
    with torch._C.DisableTorchFunction():  # A step would take the address for a use of the values.
        state = (tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version)
    if _facts.get(tensor, (None,))[0] != state:
        _facts[tensor] = state, find()
    return _facts[tensor][1]


def group_of_each_input(groups: torch.Tensor | None, width: int, count: int) -> torch.Tensor | None:
    """A checkpoint's `g_idx` for `count` groups, or None if it leaves the inputs in order."""
    if groups is None:
        return None

    def find() -> tuple[bool, bool]:
        in_order = (groups == torch.arange(len(groups), device=groups.device) // width).all()
        return bool(in_order), bool(((groups >= 0) & (groups < count)).all())

    is_in_order, is_valid = fact_about(groups, find)
    if not is_valid:
        raise Unreadable("its `g_idx` names groups that it does not have")
    return None if is_in_order else groups
