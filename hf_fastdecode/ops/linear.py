"""A linear layer, or one for each expert, as the GEMM kernels take it. Every tensor is the model's own, or a view.

A quantised weight is `(value(code) - zero) * scale`, and its `Format` says where those three lie. Tensors have their
outputs before their inputs. They are contiguous, or else they are all transposed views of contiguous ones.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

# What a code stands for. The kernels know these by name.
UNSIGNED = "UNSIGNED"  # an integer, less its zero point. Without `zeros` that is the middle of the range.
INDEX = "INDEX"  # an entry of the codebook
SIGNED = "SIGNED"  # an int8
FP8 = "FP8"  # an E4M3 float, viewed as int8

LOWEST_FIRST = {4: tuple(range(8)), 8: tuple(range(4))}  # orders, by the bits of a code
E2M1 = tuple(sign * x for sign in (1, -1) for x in (0.0, 0.5, 1, 1.5, 2, 3, 4, 6))  # the codebook of 4-bit floats
ALL = 2**30  # as a side of a block


class Format(NamedTuple):
    codes: str
    height: int = 1  # of a block of weights with one scale, in outputs
    width: int = ALL  # and in inputs
    order: Sequence[int] = (0,)  # of the codes in one int32: the place of each, counted from the lowest bits
    across: bool = False  # whether an int32 holds codes of consecutive outputs, and not of consecutive inputs
    codebook: Sequence[float] = ()
    fp8_inputs: bool = False  # whether the checkpoint asks for them


class Nested(NamedTuple):
    """Double quantisation. A block's scale is `codebook[its byte] * scales[block // 256] + offset`."""

    codebook: torch.Tensor
    scales: torch.Tensor
    offset: torch.Tensor


class Quantisation(NamedTuple):
    format: Format
    # (outputs / height, inputs / width), or flat if a block may run on into the next output's weights. Bytes that are
    # not `nested` are exponents, of 2 ** (byte - 127).
    scales: torch.Tensor
    zeros: torch.Tensor | None = None  # like the scales, and packed across the outputs
    groups: torch.Tensor | None = None  # each input's column of scales, where the inputs were reordered
    nested: Nested | None = None


class Adapter(NamedTuple):
    """LoRA: it adds `inputs @ down.T @ up.T * scale`."""

    down: torch.Tensor
    up: torch.Tensor
    scale: float = 1.0


class Layer(NamedTuple):
    weight: torch.Tensor  # (outputs, inputs) or fewer elements with several codes each, after any dimension of experts
    bias: torch.Tensor | None = None
    quantisation: Quantisation | None = None
    adapters: tuple[Adapter, ...] = ()

    def _packing(self, *, across: bool) -> int:
        format = self.quantisation and self.quantisation.format
        return len(format.order) if format and format.across == across else 1

    @property
    def size(self) -> int:
        """Its outputs."""
        return self.weight.shape[-2] * self._packing(across=True)

    @property
    def depth(self) -> int:
        """Its inputs."""
        return self.weight.shape[-1] * self._packing(across=False)

    @property
    def is_transposed(self) -> bool:
        return not self.weight.is_contiguous()

    @property
    def is_reordered(self) -> bool:
        return self.quantisation is not None and self.quantisation.groups is not None

    @property
    def is_bare(self) -> bool:
        return self.quantisation is None and not self.adapters

    def of_expert(self, index: int) -> "Layer":
        def pick(tensor: torch.Tensor | None) -> Any:
            return None if tensor is None else tensor[index]

        how = self.quantisation
        return Layer(pick(self.weight), pick(self.bias), how and Quantisation(how.format, *map(pick, how[1:3])))


def unreadable(layer: Layer) -> str | None:
    """Why the kernels cannot read a quantised layer. They go by address, so every shape is checked."""
    assert layer.quantisation is not None
    format, scales, zeros, groups, nested = layer.quantisation
    weight, size, depth = layer.weight, layer.size, layer.depth
    packed, experts, is_transposed = len(format.order), weight.shape[:-2], layer.is_transposed
    if depth % (16 if packed == 1 else 32) or (is_transposed and size % 32):
        return f"its sizes, {size} by {depth}, are not multiples of 32"
    if format.width < depth and format.width % 16:
        return f"it has a scale for every {format.width} inputs, which is not a multiple of 16"
    if (is_transposed or format.across) and not (is_transposed and packed > 1 and format.height == 1):
        return "its tensors are not contiguous"
    blocks = (*experts, -(-size // format.height), -(-depth // format.width))
    shapes = [
        (scales, (-(-size * depth // format.width),) if scales.ndim == 1 else blocks),
        (zeros, (*experts, -(-size // packed), blocks[-1])),
        (weight, weight.shape),
    ]
    if any(each is not None and each.shape != shape for each, shape in (*shapes, (groups, (depth,)))):
        return "its scales do not fit its weight"
    tensors = [each.mT if is_transposed else each for each, _ in shapes if each is not None]
    if not all(each.is_contiguous() for each in (*tensors, groups, layer.bias, *(nested or ())) if each is not None):
        return "its tensors are not contiguous"
    is_word = all(each is None or each.dtype == torch.int32 for each in (zeros, groups, weight if packed > 1 else None))
    if not is_word or scales.dtype not in (torch.float32, torch.float16, torch.bfloat16, torch.uint8):
        return "its tensors have other dtypes than usual"
    return None


def _storage(layer: Layer) -> tuple[Any, ...]:
    if layer.quantisation is None:
        return (layer.weight.dtype,)
    format, scales, zeros, groups, nested = layer.quantisation
    alignments = (None if each is None else each.data_ptr() % 16 for each in (scales, zeros, groups))
    return format, layer.is_transposed, scales.dtype, scales.ndim, *alignments, nested is None


def fit_one_launch(layers: Sequence[Layer]) -> bool:
    """A kernel is compiled for one way of storing weights, one alignment, one type of bias and one of adapter."""
    kinds: list[set[Any]] = [
        set(map(_storage, layers)),
        {layer.weight.data_ptr() % 16 for layer in layers},
        {layer.bias.dtype for layer in layers if layer.bias is not None},
        {(each.down.dtype, each.up.dtype) for layer in layers for each in layer.adapters},
    ]
    return all(len(each) <= 1 for each in kinds)
