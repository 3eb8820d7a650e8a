"""Reads the quantised weights of bitsandbytes and torchao as `Layer`s, which the GEMM kernels use in place."""

from collections.abc import Sequence
from typing import Any

import torch

from ...ops.linear import Format, Layer, Nested, Quantisation
from ..observations import Observations
from ..patched.variants import recall

FOUR_BIT_OP = "bitsandbytes::gemm_4bit"
_TORCHAO = {("Int8Tensor", torch.int8): Format.INT8, ("Float8Tensor", torch.float8_e4m3fn): Format.FP8}


def of_torchao(weight: Any, bias: torch.Tensor | None) -> Layer | None:
    """Weight-only int8 or FP8, with a scale for each output or one for all."""
    data = getattr(weight, "qdata", None)
    format = None if data is None else _TORCHAO.get((type(weight).__name__, data.dtype))
    if data is None or format is None or weight.act_quant_kwargs is not None:
        return None
    if set(weight.__tensor_flatten__()[0]) - {"qdata", "scale", "zero_point"}:  # its linear ignores the last
        return None
    if data.shape != weight.shape or not data.is_contiguous() or data.shape[1] % 16:
        return None
    if weight.scale.shape not in ((), (1,), (1, 1), (len(data), 1)) or not weight.scale.is_contiguous():
        return None
    return Layer(data.view(torch.int8), bias, Quantisation(format, weight.scale.view(-1)))


def _codebook(kind: str, device: torch.device) -> torch.Tensor:
    """The 16 values of a 4-bit format, found by letting bitsandbytes dequantise each index."""
    pairs = torch.arange(32, device=device) * 2 % 16
    packed, ones = (pairs * 16 + pairs + 1).to(torch.uint8)[:, None], torch.ones(1, device=device)
    with torch.inference_mode(False):
        return torch.ops.bitsandbytes.dequantize_4bit(packed, ones, 64, kind, (1, 64), ones.dtype).view(-1)[:16].clone()


def of_bitsandbytes(
    observations: Observations,
    packed: torch.Tensor,
    shape: Sequence[int],
    scales: torch.Tensor,
    block: int,
    kind: str,
    bias: torch.Tensor | None = None,
    absmax_8bit: torch.Tensor | None = None,
    absmax_code: torch.Tensor | None = None,
    absmax_offset: torch.Tensor | None = None,
    **unknown: Any,
) -> Layer | None:
    """From the arguments of `FOUR_BIT_OP` that follow its inputs."""
    floats: list[Any] = [scales] if absmax_8bit is None else [absmax_code, scales, absmax_offset]
    if unknown or shape[1] % 32 or block % 32 or any(each.dtype != torch.float32 for each in floats):
        return None
    codebook = recall(observations.codebooks, kind, lambda: _codebook(kind, packed.device))
    scales, nested = (scales, None) if absmax_8bit is None else (absmax_8bit, Nested(*floats))
    weight = packed.view(-1).view(torch.uint8).view(shape[0], -1)
    return Layer(weight, bias, Quantisation(Format.FOUR_BIT, scales, block, codebook, nested))
