"""bitsandbytes' NF4 and FP4."""

from collections.abc import Sequence
from typing import Any

import torch

from ...ops.linear import INDEX, Format, Layer, Nested, Quantisation, unreadable
from ..observations import Observations
from ..patched.variants import recall

OP = "bitsandbytes::gemm_4bit"
_UPPER_HALF_FIRST = (1, 0, 3, 2, 5, 4, 7, 6)  # of each byte


def _codebook(kind: str, device: torch.device) -> tuple[float, ...]:
    """The 16 values of a 4-bit format, found by letting bitsandbytes dequantise each index."""
    pairs = torch.arange(32, device=device) * 2 % 16
    packed, ones = (pairs * 16 + pairs + 1).to(torch.uint8)[:, None], torch.ones(1, device=device)
    return tuple(torch.ops.bitsandbytes.dequantize_4bit(packed, ones, 64, kind, (1, 64), ones.dtype)[0, :16].tolist())


def read(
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
    """From the arguments of `OP` that follow its inputs."""
    floats: list[Any] = [scales] if absmax_8bit is None else [absmax_code, scales, absmax_offset]
    if unknown or shape[1] % 32 or block % 32 or any(each.dtype != torch.float32 for each in floats):
        return None
    codebook = recall(observations.codebooks, kind, lambda: _codebook(kind, packed.device))
    scales, nested = (scales, None) if absmax_8bit is None else (absmax_8bit, Nested(*floats))
    how = Quantisation(Format(INDEX, 1, block, _UPPER_HALF_FIRST, codebook=codebook), scales, nested=nested)
    layer = Layer(packed.view(-1).view(torch.int32).view(shape[0], -1), bias, how)
    return None if unreadable(layer) else layer
