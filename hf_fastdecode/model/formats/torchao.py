"""torchao's weight-only int8 and FP8, with a scale for each output or one for all."""

from typing import Any

import torch

from ...ops.linear import ALL, FP8, SIGNED, Format, Layer, Quantisation, unreadable

_CODES = {("Int8Tensor", torch.int8): SIGNED, ("Float8Tensor", torch.float8_e4m3fn): FP8}


def read(weight: Any, bias: torch.Tensor | None) -> Layer | None:
    data = getattr(weight, "qdata", None)
    codes = None if data is None else _CODES.get((type(weight).__name__, data.dtype))
    if data is None or codes is None or weight.act_quant_kwargs is not None:
        return None
    if set(weight.__tensor_flatten__()[0]) - {"qdata", "scale", "zero_point"}:  # its linear ignores the last
        return None
    if data.shape != weight.shape or not data.is_contiguous() or weight.scale.shape[1:] not in ((), (1,)):
        return None
    format = Format(codes, ALL if weight.scale.numel() == 1 else 1)
    layer = Layer(data.view(torch.int8), bias, Quantisation(format, weight.scale.view(-1, 1)))
    return None if unreadable(layer) else layer
