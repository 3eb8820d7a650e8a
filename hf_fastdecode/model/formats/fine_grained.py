"""transformers' own FP8, with a scale for each block of weights or one for all."""

from typing import Any

import torch
from torch import nn

from ...hf import quantisers
from ...ops.linear import ALL, FP8, Format, Layer, Quantisation
from ..wrappers import foreign_author
from .reading import Unreadable

LIBRARY = "transformers' fine-grained FP8"


def owns(module: nn.Module) -> bool:
    return quantisers.is_in_fp8(module)


def layer_of(weight: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None, block: Any) -> Layer:
    """Of a linear layer, or of one for each expert. With no `block`, gates and ups may still have a scale each."""
    if weight.dtype != torch.float8_e4m3fn:
        raise Unreadable(f"its weights are stored as {weight.dtype}")
    scales = torch.atleast_2d(scales.view(torch.uint8) if scales.dtype == torch.float8_e8m0fnu else scales)
    height, width = block or (weight.shape[-2] // scales.shape[-2], ALL)
    return Layer(weight.view(torch.int8), bias, Quantisation(Format(FP8, height, width, fp8_inputs=True), scales))


def read(module: Any) -> Layer:
    if type(module).__name__ != quantisers.FP8_LINEAR:
        raise Unreadable(f"it is a {type(module).__name__}")
    if (weight := module._parameters["weight"]).itemsize > 1:  # which the checkpoint has left unquantised
        return Layer(weight, module.bias)
    return layer_of(weight, module.weight_scale_inv, module.bias, module.block_size)


def has_own_forward(module: nn.Module) -> bool:
    return "forward" not in vars(module) and foreign_author(type(module).forward) is None


def dequantise(module: Any) -> None:
    """Its layers have no method for that, and their attributes state the whole format."""
