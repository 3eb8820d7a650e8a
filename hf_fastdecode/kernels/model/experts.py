"""The grouped GEMMs of a mixture of experts (MoE), which read each chosen expert's weights once and in place.

A *pair* is a token and one of its chosen experts, and is numbered `choice * tokens + token`. `route` sorts the pairs by
expert, and a program of `project_experts` computes some outputs of one expert for all its pairs. A lone token needs no
sorting. Padding rows and finished rows go to one more expert, which has no weights and gives zeros.

No two programs write one result, so nothing depends on their timing.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..language import Pointer, Scalar
from ..overlap import admit_next, await_previous
from .layers import gated
from .products import Tile, Weights, halves_of, multiply, outputs_of
from .quantised import Scales, Storage

SCANNED = tl.constexpr(1024)  # pairs at a time


class Choices(NamedTuple):
    chosen: Pointer  # (token, choice)
    live: Pointer  # (token,)
    tokens: Scalar
    choices: Scalar
    experts: Scalar
    order: Pointer  # the pairs, sorted. None for a lone token.
    bounds: Pointer  # (expert, 2): where its pairs start and end in that


class Bank(NamedTuple):
    """One linear layer for each expert."""

    weight: Pointer
    scales: Scales
    bias: Pointer  # (expert, size)
    size: Scalar
    weight_stride: Scalar  # elements from one expert's to the next one's
    scale_stride: Scalar
    zero_stride: Scalar


class Gate(NamedTuple):
    """`act(min(gates, limit)) * (clamp(ups, limit) + shift)`, where `act` is GELU or `x * sigmoid(slope * x)`."""

    exists: Scalar
    gelu: Scalar
    slope: Scalar
    limit: Scalar
    shift: Scalar


@triton.jit
def _place_of(pair: tl.tensor, choices: Choices) -> tl.tensor:
    """In a tensor of (token, choice)."""
    return pair % choices.tokens * choices.choices + pair // choices.tokens


@triton.jit
def _expert_of(pair: tl.tensor, choices: Choices) -> tl.tensor:
    """Past the last pair it is higher than any."""
    exists = pair < choices.tokens * choices.choices
    expert = tl.load(choices.chosen + _place_of(pair, choices), mask=exists, other=0)
    is_read = (tl.load(choices.live + pair % choices.tokens) != 0) & (expert >= 0) & (expert < choices.experts)
    return tl.where(exists, tl.where(is_read, expert, choices.experts), choices.experts + 1).to(tl.int32)


@triton.jit
def route(choices: Choices, overlaps: tl.constexpr) -> None:
    """A counting sort, with one program for each expert."""
    admit_next(overlaps)
    await_previous(overlaps)
    own, lane, pairs = tl.program_id(0), tl.arange(0, SCANNED), choices.tokens * choices.choices
    start, first = 0, 0
    while first < pairs:
        start += tl.sum((_expert_of(lane + first, choices) < own).to(tl.int32), 0)
        first += SCANNED
    end, first = start, 0
    while first < pairs:
        is_own = (_expert_of(lane + first, choices) == own).to(tl.int32)
        tl.store(choices.order + end + tl.cumsum(is_own, 0) - 1, lane + first, mask=is_own != 0)
        end += tl.sum(is_own, 0)
        first += SCANNED
    tl.store(choices.bounds + 2 * own, start)
    tl.store(choices.bounds + 2 * own + 1, end)


@triton.jit
def _opened(results: tl.tensor, gate: Gate, run: tl.constexpr) -> tl.tensor:
    """From (pair, gates and ups), in the model's dtype."""
    gates, ups = halves_of(results, run)
    if gate.limit is None:
        opened = gated(gates, ups, gate.gelu)
    else:
        gates, ups = gates.to(tl.float32), ups.to(tl.float32)
        gates = tl.where(gates > gate.limit, gate.limit, gates)  # which keeps a NaN
        ups = tl.where(ups > gate.limit, gate.limit, tl.where(ups < -gate.limit, -gate.limit, ups))
        opened = gates * tl.sigmoid(gates * gate.slope) * (ups + gate.shift)
    return opened


@triton.jit
def project_experts(
    inputs: tl.tensor,
    input_scales: tl.tensor,
    rows: tl.tensor,
    choices: Choices,
    bank: Bank,
    gate: Gate,
    shares: tl.tensor,
    out: tl.tensor,
    storage: Storage,
    tile: Tile,
    overlaps: tl.constexpr,
) -> None:
    """The grid is (tile of outputs, expert or a lone token's choice). `inputs` have `rows`: tokens, or else pairs."""
    await_previous(overlaps)
    if choices.order is None:
        first, end, expert = tl.program_id(1), tl.program_id(1) + 1, _expert_of(tl.program_id(1), choices)
    else:
        expert = tl.program_id(1)
        first, end = tl.load(choices.bounds + 2 * expert), tl.load(choices.bounds + 2 * expert + 1)

    width: tl.constexpr = tile.outputs // 2 if gate.exists else tile.outputs
    size: tl.constexpr = bank.size // 2 if gate.exists else bank.size
    index, written = expert.to(tl.int64), tl.program_id(0) * width + tl.arange(0, width)
    plain, zeros = bank.scales.plain + index * bank.scale_stride, bank.scales.zeros + index * bank.zero_stride
    scales = Scales(plain, zeros, plain, plain, plain, plain)
    start = tl.program_id(0) * (width if tile.run else tile.outputs)
    last = tl.where(expert < choices.experts, size if tile.run else bank.size, 0)
    weights = Weights(bank.weight + index * bank.weight_stride, scales, bank.size, start, size, 0, last)
    output, exists, _ = outputs_of(weights, tile, 1)

    while first < end:
        pair = first + tl.arange(0, tile.rows)
        real = pair < end
        if choices.order is not None:
            pair = tl.load(choices.order + pair, mask=real, other=0)
        results = multiply(inputs + (pair % rows).to(tl.int64) * tile.depth, real, weights, 0, storage, tile)
        if input_scales is not None:
            results *= tl.load(input_scales + pair % rows, mask=real, other=0.0)[:, None]
        if bank.bias is not None:
            results += tl.load(bank.bias + expert * bank.size + output, mask=exists, other=0.0).to(tl.float32)[None, :]
        if gate.exists:
            results = _opened(results.to(out.dtype.element_ty), gate, tile.run)
        if shares is not None:
            results *= tl.load(shares + _place_of(pair, choices), mask=real, other=0.0).to(tl.float32)[:, None]
        results = tl.where(expert < choices.experts, results, 0.0).to(out.dtype.element_ty)
        homes = out + pair.to(tl.int64)[:, None] * size + written[None, :]
        tl.store(homes, results, mask=real[:, None] & (written < size)[None, :])
        first += tile.rows
    admit_next(overlaps)
