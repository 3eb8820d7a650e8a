"""Launches the MoE kernels."""

import torch
import triton.language as tl

from ...kernels.language import INTERPRETED, ceil_div
from ...kernels.launch import Launch, Size
from ...kernels.model import experts as kernels
from .. import tiles
from ..device_profile import profile_of
from ..linear import INDEX, Layer
from ..tiles import Blocks
from . import Gate


def route(chosen: torch.Tensor, live: torch.Tensor, experts: int) -> kernels.Choices:
    (tokens, count), device = chosen.shape, chosen.device
    choices = kernels.Choices(chosen.contiguous(), live, tokens, tl.constexpr(count), tl.constexpr(experts), None, None)
    if tokens > 1:
        order, bounds = (chosen.new_empty(size, dtype=torch.int32) for size in (tokens * count, 2 * experts + 2))
        choices, overlaps = choices._replace(order=order, bounds=bounds), profile_of(device).overlaps
        Launch(kernels.route, device, (experts + 1, 1), size=Size(4, overlaps=overlaps))(choices, overlaps)
    return choices


def _quantised_blocks(inputs: torch.Tensor, layer: Layer, pairs_each: float) -> Blocks:
    is_fp8, is_mxfp4 = inputs.itemsize == 1, tiles.format_of(layer).codes == INDEX
    if pairs_each <= 12 and not is_fp8 and tiles.can_scale_late(layer):
        return Blocks(64, 128, 4, rows=16, late=True)
    if pairs_each <= 12:
        return Blocks(64, 128, 3, rows=16) if is_fp8 or is_mxfp4 else Blocks(64, 64, 4, rows=16)
    if pairs_each <= 64:
        return Blocks(128, 128, 3, rows=64)
    if is_fp8:
        return Blocks(64, 128, 3, rows=128)
    if is_mxfp4:
        return Blocks(128, 64, 3, rows=128)
    if pairs_each <= 256 or not profile_of(inputs.device).holds_large_tiles:
        return Blocks(64, 64, 4, rows=128)
    return Blocks(128, 64, 4, rows=256, warps=8)


def _blocks(inputs: torch.Tensor, layer: Layer, pairs_each: float, is_alone: bool) -> Blocks:
    """For so many pairs an expert, or for a token that `is_alone`."""
    card, is_half = profile_of(inputs.device), inputs.dtype != torch.float32
    if is_alone and layer.quantisation is not None:
        return Blocks(8, 1024, 1, rows=1) if layer.depth >= 1024 else Blocks(16, 256, 1, rows=1)
    if INTERPRETED:
        return Blocks(256, 128, 1, rows=16)
    if not is_half or not card.has_tensor_cores:  # These products use none, so padding costs as much as a pair.
        return Blocks(64, 32, 2, rows=4 if pairs_each <= 2 and is_half else 16 if pairs_each <= 12 else 64)
    if layer.quantisation is not None:
        blocks = _quantised_blocks(inputs, layer, pairs_each)
    elif pairs_each <= 12:
        blocks = Blocks(64, 128, 4, rows=16)
    else:
        blocks = Blocks(64, 64, 4, rows=64) if pairs_each <= 64 else Blocks(128, 64, 3, rows=128, warps=8)
    return blocks._replace(stages=card.stages(blocks.stages, tiles.stage_bytes(inputs, layer, blocks)))


def project(
    inputs: torch.Tensor, routes: kernels.Choices, layer: Layer, gate: Gate | None, shares: torch.Tensor | None
) -> torch.Tensor:
    experts, size, pairs, device = len(layer.weight), layer.size, routes.chosen.numel(), inputs.device
    out, weight, scales = (
        inputs.new_empty(pairs, size if gate is None else size // 2),
        layer.weight,
        tiles.scales_of(layer),
    )
    inputs, input_scales, overlaps = inputs.contiguous(), None, profile_of(device).overlaps
    if routes.order is not None and tiles.can_round(inputs, layer):
        (inputs, input_scales), weight = tiles.rounded(inputs), weight.view(torch.float8_e4m3fn)
    blocks = _blocks(inputs, layer, pairs / experts, routes.order is None)
    tile = tiles.tile_of(layer, blocks, blocks.rows or 1, is_gated=gate is not None and not gate.interleaved)
    tile = tile._replace(turned=True, precision="ieee")
    bias = None if layer.bias is None else layer.bias.contiguous()
    strides = (each.numel() // experts for each in (weight, scales.plain, scales.zeros))
    bank = kernels.Bank(weight, scales, bias, *map(tl.constexpr, (size, *strides)))
    opening = kernels.Gate(
        gate is not None, *(each if each is None else tl.constexpr(each) for each in (gate or Gate())[1:])
    )
    grid = (ceil_div(size, tile.outputs), pairs if routes.order is None else experts + 1)
    launch = Launch(kernels.project_experts, device, grid, size=Size(blocks.warps, overlaps=overlaps))
    shares = None if shares is None else shares.contiguous()
    constants = (tiles.storage_of(layer), tiles.constants(tile), overlaps)
    launch(inputs, input_scales, len(inputs), routes, bank, opening, shares, out, *constants)
    return out
