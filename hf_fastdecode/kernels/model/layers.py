"""Fused norm and gated activation. Each is one launch, where PyTorch takes several."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..language import Pointer, Scalar
from ..overlap import admit_next, await_previous


class Gain(NamedTuple):
    """What a norm does with a vector once that has unit size."""

    weight: Pointer
    around_one: Scalar  # whether it multiplies by 1 + weight
    rounds_first: Scalar  # whether the vector is rounded to the model's dtype before that


class Rows(NamedTuple):
    """Compile-time constants."""

    parts: Scalar
    size: Scalar
    block: Scalar  # `size` as a power of two
    centred: Scalar  # whether the mean is taken off, as in LayerNorm
    overlaps: Scalar


@triton.jit
def amplified(unit: tl.tensor, weight: tl.tensor, gain: Gain, dtype: tl.constexpr) -> tl.tensor:
    if gain.rounds_first:
        unit = unit.to(dtype).to(tl.float32)
    weight = weight.to(tl.float32)
    return unit * (1.0 + weight) if gain.around_one else unit * weight


@triton.jit
def normalise(
    parts: tl.tensor,
    residual: tl.tensor,
    gain: Gain,
    bias: tl.tensor,
    gates: tl.tensor,
    total: tl.tensor,
    out: tl.tensor,
    epsilon: tl.tensor,
    rows: Rows,
) -> None:
    """Normalises the sum of `parts` and of any `residual`, and writes that sum to any `total`.

    The result is multiplied by the SiLU of any `gates`. One program per row. It rounds where the models do.
    """
    admit_next(rows.overlaps)
    column = tl.arange(0, rows.block)
    inside, at = column < rows.size, tl.program_id(0).to(tl.int64) * rows.size + column
    await_previous(rows.overlaps)
    if gain.weight is not None:
        weight = tl.load(gain.weight + column, mask=inside)
    if bias is not None:
        shift = tl.load(bias + column, mask=inside)
    row = tl.zeros([rows.block], tl.float32)
    for part in tl.static_range(rows.parts):
        row += tl.load(parts + at + tl.num_programs(0) * (rows.size * part), mask=inside, other=0.0).to(tl.float32)
    dtype: tl.constexpr = parts.dtype.element_ty if total is None else total.dtype.element_ty
    row = row.to(dtype)
    if residual is not None:
        row = (row.to(tl.float32) + tl.load(residual + at, mask=inside, other=0.0).to(tl.float32)).to(row.dtype)
    if total is not None:
        tl.store(total + at, row, mask=inside)
    row = row.to(tl.float32)
    if rows.centred:
        row = tl.where(inside, row - tl.sum(row, 0) / rows.size, 0.0)
    row *= tl.rsqrt(tl.sum(row * row, 0) / rows.size + epsilon)
    if gain.weight is not None:
        row = amplified(row, weight, gain, dtype)
    if bias is not None:
        row += shift.to(tl.float32)
    if gates is not None:
        opening = tl.load(gates + at, mask=inside, other=0.0).to(tl.float32)
        row *= opening * tl.sigmoid(opening)
    tl.store(out + at, row.to(out.dtype.element_ty), mask=inside)


@triton.jit
def gated(gates: tl.tensor, ups: tl.tensor, gelu: tl.constexpr) -> tl.tensor:
    """`act(gates) * ups`, where `act` is SiLU or the tanh form of GELU."""
    opening = gates.to(tl.float32)
    logit = 1.5957691216057308 * opening * (1.0 + 0.044715 * opening * opening) if gelu else opening
    active = (opening * tl.sigmoid(logit)).to(gates.dtype).to(tl.float32)
    return (active * ups.to(tl.float32)).to(gates.dtype)


@triton.jit
def gate(
    gates: tl.tensor,
    ups: tl.tensor,
    out: tl.tensor,
    gate_stride: tl.tensor,
    up_stride: tl.tensor,
    size: tl.tensor,
    gelu: tl.constexpr,
    overlaps: tl.constexpr,
) -> None:
    """The grid is (row, 1024 columns)."""
    admit_next(overlaps)
    await_previous(overlaps)
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * 1024 + tl.arange(0, 1024)
    opening = tl.load(gates + row * gate_stride + column, mask=column < size)
    up = tl.load(ups + row * up_stride + column, mask=column < size)
    tl.store(out + row * size + column, gated(opening, up, gelu), mask=column < size)
