"""One launch for each of two small layers that PyTorch runs as several. In a replay, launches are what they cost."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..launch import Scalar
from .overlap import admit_next, await_previous


class Norm(NamedTuple):
    """Compile-time constants."""

    parts: Scalar
    size: Scalar
    block: Scalar  # `size` as a power of two
    around_one: Scalar  # as Gemma's weights are, which apply in float32
    overlaps: Scalar


@triton.jit
def rms_norm(
    parts: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    total: tl.tensor,
    out: tl.tensor,
    epsilon: tl.tensor,
    norm: Norm,
) -> None:
    """Normalises the sum of `parts` and of any `residual`, and with one writes that sum to `total`.

    One program per row. It rounds where the models do.
    """
    admit_next(norm.overlaps)
    column = tl.arange(0, norm.block)
    inside, at = column < norm.size, tl.program_id(0).to(tl.int64) * norm.size + column
    await_previous(norm.overlaps)
    gain = tl.load(weight + column, mask=inside).to(tl.float32)
    row = tl.zeros([norm.block], tl.float32)
    for part in tl.static_range(norm.parts):
        row += tl.load(parts + at + tl.num_programs(0) * (norm.size * part), mask=inside, other=0.0).to(tl.float32)
    row = row.to(out.dtype.element_ty)
    if residual is not None:
        row = (row.to(tl.float32) + tl.load(residual + at, mask=inside, other=0.0).to(tl.float32)).to(row.dtype)
        tl.store(total + at, row, mask=inside)
    row = row.to(tl.float32)
    row *= tl.rsqrt(tl.sum(row * row, 0) / norm.size + epsilon)
    row = row * (1.0 + gain) if norm.around_one else row.to(out.dtype.element_ty).to(tl.float32) * gain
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
    stride: tl.tensor,
    size: tl.tensor,
    gelu: tl.constexpr,
    overlaps: tl.constexpr,
) -> None:
    """The grid is (row, 1024 columns)."""
    admit_next(overlaps)
    await_previous(overlaps)
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * 1024 + tl.arange(0, 1024)
    opening = tl.load(gates + row * stride + column, mask=column < size)
    up = tl.load(ups + row * stride + column, mask=column < size)
    tl.store(out + row * size + column, gated(opening, up, gelu), mask=column < size)
