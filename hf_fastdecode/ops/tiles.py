"""What the launchers of the GEMM kernels share: a layer's arguments, its tile, and inputs in FP8."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from ..kernels.language import INTERPRETED, ceil_div
from ..kernels.launch import Aligned, Launch, Size, extent
from ..kernels.model import products as kernels
from ..kernels.model.quantised import Scales, Storage
from .device_profile import profile_of
from .linear import ALL, E2M1, FP8, Format, Layer

_PLAIN = Format("PLAIN")
_LONGEST_ROUNDED = 2**15  # row, which one program holds


class Blocks(NamedTuple):
    outputs: int
    stride: int
    stages: int
    registers: int | None = None
    resident: int = 1  # programs that a multiprocessor needs to be busy
    parts: int = 4  # the most
    rows: int | None = None  # by default all
    warps: int = 4
    late: bool = False  # whether packed codes are scaled after the product. See `can_scale_late`.
    unrolled: int | None = None


def constants(struct: Any) -> Any:
    return type(struct)(*map(tl.constexpr, struct))


def format_of(layer: Layer) -> Format:
    return _PLAIN if layer.quantisation is None else layer.quantisation.format


def storage_of(layer: Layer) -> Storage:
    format, scales, zeros, groups, nested = layer.quantisation or (_PLAIN, None, None, None, None)
    is_flat = scales is not None and scales.ndim == 1
    storage = Storage(
        codes=format.codes,
        packed=len(format.order),
        order=sum(place << 4 * index for index, place in enumerate(format.order)),
        across=format.across,
        transposed=layer.is_transposed,
        height=format.height,
        width=format.width if is_flat or format.width < layer.depth else ALL,
        codebook=" ".join(map(str, np.array(format.codebook, np.float32).view(np.int32))),
        flat=is_flat,
        has_zeros=zeros is not None,
        reordered=groups is not None,
        nested=nested is not None,
        is_e2m1=tuple(format.codebook) == E2M1,
        paired=not INTERPRETED and profile_of(layer.weight.device).has_tensor_cores,
    )
    return constants(storage)


def scales_of(layer: Layer) -> Scales:
    """A plain layer's are never read. Two dimensions let the compiler know a pointer's alignment."""
    _, scales, zeros, groups, nested = layer.quantisation or (None, layer.weight, None, None, None)
    others = (zeros, groups, *(nested or [None] * 3))
    return Scales(torch.atleast_2d(scales), *(scales if each is None else each for each in others))


def can_scale_late(layer: Layer) -> bool:
    """Whether each turn of 128 inputs has one scale for each output, and nothing else to load."""
    how = layer.quantisation
    return how is not None and how.zeros is None and how.groups is None and how.format.width % 128 == 0


def tile_of(layer: Layer, blocks: Blocks, rows: int, parts: int = 1, *, is_gated: bool = False) -> kernels.Tile:
    """For so many rows in a tile. With none it only dequantises."""
    format, depth, stride = format_of(layer), layer.depth, blocks.stride
    _, scales, zeros, groups, nested = layer.quantisation or [None] * 5
    is_packed, width = len(format.order) > 1, format.width if format.width < depth else ALL
    if scales is not None and scales.ndim == 1:
        width = math.gcd(format.width, depth)
    is_late = rows > 1 and (blocks.late if is_packed else width < ALL)
    stride = math.gcd(stride, width) if is_late else stride
    if scales is None or groups is not None:
        group = 1
    elif rows == 1:  # what a thread loads at once
        group = math.gcd(stride, width, 32 if is_packed else 16)
    elif is_late or (zeros is None and nested is None):
        group = math.gcd(stride, width)
    else:  # Triton would have every thread load all of fewer words than there are threads.
        group = math.gcd(stride // 2, width)
    outputs = max(blocks.outputs, 256) if INTERPRETED else blocks.outputs  # the interpreter pays for each program
    span = ceil_div(depth, parts * stride) * stride
    return kernels.Tile(
        rows=rows,
        outputs=outputs,
        run=0 if not is_gated else outputs // 2 if layer.is_transposed else 1,
        stride=stride,
        group=group,
        late=is_late,
        stages=blocks.stages,
        unrolled=2 if rows == 1 and span == 2 * stride else blocks.unrolled,
        span=span,
        depth=depth,
        turned=blocks.outputs >= 64 or layer.quantisation is not None,  # Hopper's quickest instruction wants 64 there
        precision="tf32x3",
    )


def stage_bytes(inputs: torch.Tensor, layer: Layer, blocks: Blocks) -> int:
    """Of shared memory, with a margin for scales."""
    how, weight_bytes = layer.quantisation, layer.weight.itemsize / len(format_of(layer).order)
    if how is not None:  # Reordered inputs have a scale and a word of zero points for every weight.
        weight_bytes += 1 / 8 if how.groups is None else how.scales.itemsize + 4 * (how.zeros is not None)
    return int(blocks.stride * ((blocks.rows or 1) * inputs.itemsize + blocks.outputs * weight_bytes))


def can_round(inputs: torch.Tensor, layer: Layer) -> bool:
    """Whether the checkpoint asks for inputs in FP8, and the card multiplies those."""
    format, has_cores = format_of(layer), profile_of(inputs.device).has_fp8
    is_fit = layer.depth <= _LONGEST_ROUNDED and format.width % 32 == 0 and inputs.dtype != torch.float32
    return format.codes == FP8 and format.fp8_inputs and has_cores and is_fit


def rounded(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """In FP8, and each row's scale."""
    out, scales = torch.empty_like(rows, dtype=torch.float8_e4m3fn), rows.new_empty(len(rows), dtype=torch.float32)
    block, overlaps = triton.next_power_of_2(rows.shape[1]), profile_of(rows.device).overlaps
    size = Size(max(min(block // 1024, 16), 1), overlaps=overlaps)
    Launch(kernels.round_rows, rows.device, (len(rows), 1), size=size)(
        rows, out, scales, tl.constexpr(rows.shape[1]), tl.constexpr(block), overlaps
    )
    return out, scales


def dequantised(layer: Layer, dtype: torch.dtype, first: int, end: int) -> torch.Tensor:
    """The weights of the outputs from `first`, a multiple of 32, to `end`."""
    out, tile = layer.weight.new_empty(end - first, layer.depth, dtype=dtype), tile_of(layer, Blocks(64, 128, 1), 0)
    weights = kernels.Weights(layer.weight, scales_of(layer), extent(layer.size), Aligned(first), 0, 0, extent(end))
    grid = (ceil_div(len(out), tile.outputs), ceil_div(layer.depth, tile.stride))
    Launch(kernels.expand, out.device, grid)(weights, out, storage_of(layer), constants(tile))
    return out
