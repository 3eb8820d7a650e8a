"""A linear layer as the GEMM kernels take it. Every tensor is the model's own, and contiguous."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch


class Format(enum.Enum):
    """How a weight is stored. The kernels know it by its name."""

    PLAIN = enum.auto()
    INT8 = enum.auto()  # with a scale for each output, or one for all
    FP8 = enum.auto()  # E4M3, viewed as int8, with such scales
    FOUR_BIT = enum.auto()  # two indices into a codebook a byte, the first in its upper half, with a scale a block


class Nested(NamedTuple):
    """Double quantisation. A block's scale is `codebook[its byte] * scales[block // 256] + offset`."""

    codebook: torch.Tensor
    scales: torch.Tensor
    offset: torch.Tensor


class Quantisation(NamedTuple):
    format: Format
    scales: torch.Tensor  # flat
    block: int = 0  # consecutive 4-bit weights with one scale
    codebook: torch.Tensor | None = None  # 16 float32
    nested: Nested | None = None


class Adapter(NamedTuple):
    """LoRA: it adds `inputs @ down.T @ up.T * scale`."""

    down: torch.Tensor
    up: torch.Tensor
    scale: float = 1.0


class Layer(NamedTuple):
    weight: torch.Tensor  # with a row for each output
    bias: torch.Tensor | None = None
    quantisation: Quantisation | None = None
    adapters: tuple[Adapter, ...] = ()

    @property
    def size(self) -> int:
        return len(self.weight)

    @property
    def format(self) -> Format:
        return Format.PLAIN if self.quantisation is None else self.quantisation.format

    @property
    def is_bare(self) -> bool:
        return self.quantisation is None and not self.adapters


def _storage(layer: Layer) -> tuple[Any, ...]:
    if layer.quantisation is None:
        return (layer.weight.dtype,)
    format, scales, block, codebook, nested = layer.quantisation
    return format, scales.dtype, len(scales) == 1, block, id(codebook), nested is None


def fit_one_launch(layers: Sequence[Layer]) -> bool:
    """A kernel is compiled for one way of storing weights, one alignment, one type of bias and one of adapter."""
    kinds: list[set[Any]] = [
        set(map(_storage, layers)),
        {layer.weight.data_ptr() % 16 for layer in layers},
        {layer.bias.dtype for layer in layers if layer.bias is not None},
        {(each.down.dtype, each.up.dtype) for layer in layers for each in layer.adapters},
    ]
    return all(len(each) <= 1 for each in kinds)
