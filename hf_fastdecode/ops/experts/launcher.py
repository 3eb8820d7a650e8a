"""Launches the MoE kernels."""

import torch
import triton.language as tl

from ...kernels.launch import INTERPRETED, Launch, Size, can_overlap, ceil_div
from ...kernels.model import experts as kernels
from . import Bank, Gate


def route(chosen: torch.Tensor, live: torch.Tensor, experts: int) -> kernels.Choices:
    (tokens, count), device = chosen.shape, chosen.device
    choices = kernels.Choices(chosen.contiguous(), live, tokens, tl.constexpr(count), tl.constexpr(experts), None, None)
    if tokens > 1:
        order, bounds = (chosen.new_empty(size, dtype=torch.int32) for size in (tokens * count, 2 * experts + 2))
        choices, overlaps = choices._replace(order=order, bounds=bounds), can_overlap(device)
        Launch(kernels.route, device, (experts + 1, 1), size=Size(4, overlaps=overlaps))(choices, overlaps)
    return choices


def _tile(pairs_each: float, *, half: bool) -> tuple[int, int, int, int, int]:
    """Its pairs, outputs, stride, stages and warps, for so many pairs an expert. All fit 96 KiB of shared memory."""
    if INTERPRETED:  # which pays for each program
        return 16, 256, 128, 1, 4
    if not half:  # these products use no tensor cores
        return 16 if pairs_each <= 12 else 64, 64, 32, 2, 4
    if pairs_each <= 12:
        return 16, 64, 128, 4, 4
    return (64, 64, 64, 4, 4) if pairs_each <= 64 else (128, 128, 64, 3, 8)


def project(
    inputs: torch.Tensor, routes: kernels.Choices, bank: Bank, gate: Gate | None, shares: torch.Tensor | None
) -> torch.Tensor:
    (experts, size, depth), pairs, device = bank.weight.shape, routes.chosen.numel(), inputs.device
    *sizes, warps = _tile(pairs / experts, half=inputs.dtype != torch.float32)
    tile = kernels.Tile(*map(tl.constexpr, (*sizes, can_overlap(device))))
    bias = None if bank.bias is None else bank.bias.contiguous()
    weights = kernels.Bank(bank.weight, bias, *map(tl.constexpr, (size, depth, not bank.weight.is_contiguous())))
    opening = kernels.Gate(gate is not None, *(each if each is None else tl.constexpr(each) for each in gate or Gate()))
    out = inputs.new_empty(pairs, size if gate is None else size // 2)
    grid = (ceil_div(size, sizes[1]), pairs if routes.order is None else experts + 1)
    launch = Launch(kernels.project_experts, device, grid, size=Size(warps, overlaps=can_overlap(device)))
    shares = None if shares is None else shares.contiguous()
    launch(inputs.contiguous(), len(inputs), routes, weights, opening, shares, out, tile)
    return out
