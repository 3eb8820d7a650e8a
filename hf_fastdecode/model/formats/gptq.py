"""GPTQ and AWQ, in those layers of gptqmodel that keep a checkpoint's layout. Its other kernels repack the weights."""

import importlib
from typing import Any

import torch
from torch import nn

from ...ops.linear import LOWEST_FIRST, UNSIGNED, Format, Layer, Quantisation
from ..copies import shallow_copy
from ..wrappers import author
from .reading import Unreadable, fact_about, group_of_each_input

LIBRARY = "gptqmodel"
_LAYERS = "gptqmodel.nn_modules.qlinear."
_GPTQ, _AWQ = ("torch", "tritonv2"), ("torch_awq", "gemm_awq", "gemm_awq_triton")  # the Python modules of those layers
_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)
_EXTRAS = ("adapter", "online_full_had", "online_partial_had", "planar")
_MIDDLES = {4: 0x88888888 - 2**32, 8: 0x80808080 - 2**32}  # an int32 of zero points, for symmetric weights


def owns(module: nn.Module) -> bool:
    return type(module).__module__.startswith(_LAYERS)


def _kernel_of(module: nn.Module) -> str:
    return type(module).__module__.removeprefix(_LAYERS)


def read(module: Any) -> Layer:
    kernel, name = _kernel_of(module), type(module).__name__
    if kernel not in _GPTQ + _AWQ or not name.endswith("Linear"):
        backend = "gemm_triton" if "awq" in kernel else "triton"
        raise Unreadable(f"it is a {name}", f'load it with `backend="{backend}"` in its quantisation config')
    if module.bits not in ((4,) if kernel in _AWQ else LOWEST_FIRST):
        raise Unreadable(f"its weights have {module.bits} bits")
    if extra := next((each for each in _EXTRAS if getattr(module, each, None)), None):
        raise Unreadable(f"it uses `{extra}`")
    zeros, scales, width, bits = module.qzeros, module.scales, module.group_size, module.bits
    if kernel in _AWQ:
        format, groups = Format(UNSIGNED, 1, width, _AWQ_ORDER, across=True), None
    else:
        format, groups = (
            Format(UNSIGNED, 1, width, LOWEST_FIRST[bits]),
            group_of_each_input(module.g_idx, width, len(scales)),
        )
    is_symmetric = fact_about(zeros, lambda: bool((zeros == _MIDDLES[bits]).all()))
    layer = Layer(
        module.qweight.T, module.bias, Quantisation(format, scales.T, None if is_symmetric else zeros.T, groups)
    )
    if (layer.size, layer.depth) != (module.out_features, module.in_features):
        raise Unreadable("its weight is padded")
    return layer


def has_own_forward(module: nn.Module) -> bool:
    return "forward" not in vars(module) and author(type(module).forward).startswith(_LAYERS)


def dequantise(module: Any) -> torch.Tensor:
    if _kernel_of(module) in _AWQ:
        packing = importlib.import_module("gptqmodel.quantization.awq.utils.packing_utils")
        return packing.dequantize_gemm(module.qweight, module.qzeros, module.scales, module.bits, module.group_size).T
    # That of the base class compiles nothing. It adds buffers, so it gets a copy.
    own = [vars(each)["dequantize_weight"] for each in type(module).__mro__ if "dequantize_weight" in vars(each)][-1]
    tables = {name: vars(module)[name].copy() for name in ("_buffers", "_non_persistent_buffers_set")}
    return own(shallow_copy(module, **tables)).T
