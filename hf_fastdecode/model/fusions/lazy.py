"""Lazy tensors, which are computed only when their values are needed, so that a later op can fuse with them.

A lazy tensor's *form* is one of the named tuples below, and records the op that it stands for.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ...ops.linear import Adapter, Layer
from ...ops.norms import Norm


class Product(NamedTuple):
    """A GEMM: a linear layer applied to its inputs."""

    source: torch.Tensor  # what the model gave it, before any cast
    inputs: torch.Tensor  # its values, narrowed if the layer does that
    layer: Layer
    dtype: torch.dtype  # that it multiplies in


class Update(NamedTuple):
    """Two linear layers through a low rank, times a number. Added to a `Product`, it becomes a LoRA adapter."""

    source: torch.Tensor
    adapter: Adapter


class Cast(NamedTuple):
    source: torch.Tensor


class Sum(NamedTuple):
    branch: torch.Tensor
    residual: torch.Tensor


class Activated(NamedTuple):
    gates: torch.Tensor
    gelu: bool  # in its tanh form, or else SiLU


class NormedRotated(NamedTuple):
    """Vectors with a norm and then RoPE, either of which may be missing."""

    raw: torch.Tensor
    norm: Norm | None = None
    angles: tuple[torch.Tensor, torch.Tensor] | None = None  # cosines and sines, as (row, token, turned dims)
    head_axis: int = 1


class Parts(NamedTuple):
    """The sum of `parts` over their first dimension, viewed in any shape."""

    parts: torch.Tensor


class Slot(NamedTuple):
    """A recurrent state that has not been copied out of its `StateSlots`."""

    state: int
    is_new: bool


class Lazy(torch.Tensor):
    """It passes through the model's code as a tensor. Any op that has no rule for it gets its values."""

    form: Product | Update | Cast | Sum | Activated | NormedRotated | Parts | Slot | None  # until it has been computed
    make: Callable[[], torch.Tensor] | None
    value: torch.Tensor

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: type, shape: Any, dtype: torch.dtype, device: torch.device) -> "Lazy":
        return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return op(*forced(args), **forced(kwargs or {}))

    def settle(self, value: torch.Tensor) -> None:
        self.value, self.form, self.make = value, None, None


class Maker:
    """Makes the lazy tensors of one step, and knows those that the model still holds."""

    def __init__(self) -> None:
        self._made: list[weakref.ref[Lazy]] = []

    def lazy(self, like: torch.Tensor, make: Callable[[], Any], form: Any = None, **changes: Any) -> Lazy:
        lazy = Lazy(changes.get("shape", like.shape), changes.get("dtype", like.dtype), like.device)
        lazy.make, lazy.form = make, form
        self._made.append(weakref.ref(lazy))
        return lazy

    def pending(self) -> list[Lazy]:
        pending = [each for each in (made() for made in self._made) if each is not None and is_pending(each)]
        self._made = list(map(weakref.ref, pending))
        return pending


def is_pending(value: Any) -> bool:
    return type(value) is Lazy and value.make is not None


def form_of(value: Any) -> Any:
    return value.form if type(value) is Lazy else None


def forced(value: Any) -> Any:
    """The value with each lazy tensor in it computed, also inside tuples, lists and dictionaries."""
    kind = type(value)
    if kind is Lazy:
        if value.make is not None:
            value.settle(value.make())
        return value.value
    if kind is tuple or kind is list:
        return kind(map(forced, value))
    return {name: forced(each) for name, each in value.items()} if kind is dict else value
