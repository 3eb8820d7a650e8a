"""A packed weight that passes for a plain one, and stays packed."""

import copy
import functools
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from ...ops import backend, dequantising
from ...ops.linear import Format, Layer, Quantisation

_SLICE = 2**27  # bytes of weights that are dequantised at a time
_SIZES = ("shape", "ndim", "nbytes", "itemsize", "size", "dim", "numel", "element_size", "__len__")
_FACTS = ("dtype", "device", "is_cuda", "is_meta", "is_floating_point", "requires_grad", "grad", "__hash__")
# The functions of a tensor that do not need its values
METADATA = {each if callable(each) else each.__get__ for each in attrgetter(*_SIZES, *_FACTS)(torch.Tensor)}
_SCHEMA = (
    "dequantise(ScalarType dtype, int first, int end, Tensor weight, Tensor scales, Tensor? zeros, Tensor? groups, "
    "str codes, int height, int width, int[] order, bool across, float[] codebook, bool fp8_inputs) -> Tensor"
)


def _dequantise(dtype: torch.dtype, first: int, end: int, weight: torch.Tensor, *rest: Any) -> torch.Tensor:
    layer = Layer(weight, None, Quantisation(Format(*rest[3:]), *rest[:3]))
    if weight.is_cuda and backend.choose(weight.device).name == "triton":
        from ...ops import tiles  # which imports Triton

        try:
            return tiles.dequantised(layer, dtype, first, end)
        except backend.KernelUnavailable:
            pass
    return dequantising.dequantised(layer, dtype, first, end).contiguous()


@functools.cache
def _library() -> torch.library.Library:
    """As an op of PyTorch's, dequantising is seen by a trace."""
    library = torch.library.Library("hf_fastdecode", "FRAGMENT")
    library.define(_SCHEMA)
    library.impl("dequantise", _dequantise, "CompositeExplicitAutograd")
    return library


def dequantised(layer: Layer, dtype: torch.dtype, first: int = 0, end: int | None = None) -> torch.Tensor:
    """The weights of the outputs from `first`, a multiple of 32, to `end`."""
    assert layer.quantisation is not None and _library()
    format, scales, zeros, groups, _ = layer.quantisation
    end = layer.size if end is None else min(end, layer.size)
    return torch.ops.hf_fastdecode.dequantise(dtype, first, end, layer.weight, scales.detach(), zeros, groups, *format)


def _linear(input: torch.Tensor, weight: "Packed", bias: torch.Tensor | None = None) -> torch.Tensor:
    layer, kind = weight.read(), input.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else input.dtype
    step, parts = max(_SLICE // (layer.depth * dtype.itemsize) // 32, 1) * 32, []
    for first in range(0, layer.size, step):
        own = None if bias is None else bias[first : first + step].to(dtype)
        parts.append(functional.linear(input, dequantised(layer, dtype, first, first + step), own))
    return torch.cat(parts, -1) if len(parts) > 1 else parts[0]


class Packed(torch.Tensor):
    """A fused step gives a linear layer on it to the GEMM kernels. Any other op gets its values, for that op alone."""

    read: Callable[[], Layer]

    @staticmethod
    def __new__(cls: type, layer: Layer, dtype: torch.dtype, read: Callable[[], Layer] | None = None) -> "Packed":
        """With `read` it follows the layer's changes, and keeps none of its tensors alive."""
        shape, device = (layer.size, layer.depth), layer.weight.device
        self: Any = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        self.read = read or (lambda: layer)
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> "Packed":
        return Packed(self.read(), self.dtype, copy.deepcopy(self.read, memo))

    def __tensor_flatten__(self) -> Any:
        """By which a trace knows to wait for the ops on the tensors inside."""
        return [], None

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is functional.linear and type(args[1:] and args[1]) is Packed:
            return _linear(*args, **kwargs or {})
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op is torch.ops.aten.detach.default:
            return Packed(args[0].read(), args[0].dtype, args[0].read)
        if op._schema.is_mutable and type(args[0]) is Packed:
            raise RuntimeError("A packed weight cannot be written to while `generate()` runs.")
        args, kwargs = tree_map_only(Packed, lambda each: dequantised(each.read(), each.dtype), (args, kwargs or {}))
        return op(*args, **kwargs)
