"""Launches the MoE kernels."""

import torch
import triton.language as tl

from ...kernels.language import INTERPRETED, ceil_div
from ...kernels.launch import Launch, Size
from ...kernels.model import experts as kernels
from ..device_profile import DeviceProfile, profile_of
from . import Bank, Gate


def route(chosen: torch.Tensor, live: torch.Tensor, experts: int) -> kernels.Choices:
    (tokens, count), device = chosen.shape, chosen.device
    choices = kernels.Choices(chosen.contiguous(), live, tokens, tl.constexpr(count), tl.constexpr(experts), None, None)
    if tokens > 1:
        order, bounds = (chosen.new_empty(size, dtype=torch.int32) for size in (tokens * count, 2 * experts + 2))
        choices, overlaps = choices._replace(order=order, bounds=bounds), profile_of(device).overlaps
        Launch(kernels.route, device, (experts + 1, 1), size=Size(4, overlaps=overlaps))(choices, overlaps)
    return choices


def _tile(card: DeviceProfile, pairs_each: float, *, half: bool) -> tuple[int, int, int, int, int]:
    """Its pairs, outputs, stride, stages and warps, for so many pairs an expert."""
    if INTERPRETED:  # which pays for each program
        return 16, 256, 128, 1, 4
    if not half or not card.has_tensor_cores:  # These products use none, so padding costs as much as a pair.
        return 4 if pairs_each <= 2 and half else 16 if pairs_each <= 12 else 64, 64, 32, 2, 4
    if pairs_each <= 12:
        pairs, outputs, stride, stages, warps = 16, 64, 128, 4, 4
    else:
        pairs, outputs, stride, stages, warps = (64, 64, 64, 4, 4) if pairs_each <= 64 else (128, 128, 64, 3, 8)
    return pairs, outputs, stride, card.stages(stages, 2 * (pairs + outputs) * stride), warps


def project(
    inputs: torch.Tensor, routes: kernels.Choices, bank: Bank, gate: Gate | None, shares: torch.Tensor | None
) -> torch.Tensor:
    (experts, size, depth), pairs, device = bank.weight.shape, routes.chosen.numel(), inputs.device
    card = profile_of(device)
    *sizes, warps = _tile(card, pairs / experts, half=inputs.dtype != torch.float32)
    tile = kernels.Tile(*map(tl.constexpr, (*sizes, card.overlaps)))
    bias = None if bank.bias is None else bank.bias.contiguous()
    weights = kernels.Bank(bank.weight, bias, *map(tl.constexpr, (size, depth, not bank.weight.is_contiguous())))
    opening = kernels.Gate(gate is not None, *(each if each is None else tl.constexpr(each) for each in gate or Gate()))
    out = inputs.new_empty(pairs, size if gate is None else size // 2)
    grid = (ceil_div(size, sizes[1]), pairs if routes.order is None else experts + 1)
    launch = Launch(kernels.project_experts, device, grid, size=Size(warps, overlaps=card.overlaps))
    shares = None if shares is None else shares.contiguous()
    launch(inputs.contiguous(), len(inputs), routes, weights, opening, shares, out, tile)
    return out
