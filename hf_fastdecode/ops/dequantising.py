"""The PyTorch reference of `kernels/model/quantised.py`."""

import torch

from .linear import FP8, INDEX, UNSIGNED, Format, Layer, Quantisation

_NESTED_BLOCK = 256  # scales that share one scale of their own


def _unpacked(words: torch.Tensor, format: Format) -> torch.Tensor:
    """Along the last dimension."""
    bits = 32 // len(format.order)
    return torch.stack([(words >> place * bits) & (2**bits - 1) for place in format.order], -1).flatten(-2)


def _scales(how: Quantisation) -> torch.Tensor:
    if how.nested is not None:
        outer = how.nested.scales.repeat_interleave(_NESTED_BLOCK)[: len(how.scales)]
        return how.nested.codebook[how.scales.int()] * outer + how.nested.offset
    return torch.exp2(how.scales - 127.0) if how.scales.dtype == torch.uint8 else how.scales.float()


def dequantised(layer: Layer, dtype: torch.dtype, first: int = 0, end: int | None = None) -> torch.Tensor:
    """The weights of the outputs from `first`, a multiple of 32, to `end`."""
    if (how := layer.quantisation) is None:
        return layer.weight[first:end].to(dtype)
    format, end, device = how.format, layer.size if end is None else end, layer.weight.device
    packed, outputs, inputs = (
        len(format.order),
        torch.arange(first, end, device=device),
        torch.arange(layer.depth, device=device),
    )
    if format.across:
        values = _unpacked(layer.weight[first // packed : end // packed].T, format).T
    elif packed > 1:
        values = _unpacked(layer.weight[first:end], format)
    else:
        values = layer.weight[first:end].view(torch.float8_e4m3fn if format.codes == FP8 else torch.int8)
    columns = inputs // format.width if how.groups is None else how.groups
    if format.codes == INDEX:
        values = torch.stack([torch.full((), each, dtype=torch.float32, device=device) for each in format.codebook])[
            values
        ]
    elif format.codes == UNSIGNED and how.zeros is None:
        values = values - 2 ** (32 // packed - 1)
    elif how.zeros is not None:
        values = values - _unpacked(how.zeros.T, format).T[first:end][:, columns]
    if how.scales.ndim == 1:
        return (values.float() * _scales(how)[(outputs[:, None] * layer.depth + inputs) // format.width]).to(dtype)
    return (values.float() * _scales(how)[outputs // format.height][:, columns]).to(dtype)
