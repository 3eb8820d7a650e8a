"""One launch for each of two small layers that PyTorch runs as several. In a replay, launches are what they cost."""

import triton
import triton.language as tl


@triton.jit
def rms_norm(
    inputs: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    epsilon: tl.tensor,
    size: tl.constexpr,
    block: tl.constexpr,
    around_one: tl.constexpr,
) -> None:
    """One program per row. It rounds where the models do: Gemma's weights, `around_one`, are applied in float32."""
    column = tl.arange(0, block)
    at = tl.program_id(0).to(tl.int64) * size + column
    row = tl.load(inputs + at, mask=column < size, other=0.0).to(tl.float32)
    gain = tl.load(weight + column, mask=column < size).to(tl.float32)
    row *= tl.rsqrt(tl.sum(row * row, 0) / size + epsilon)
    row = row * (1.0 + gain) if around_one else row.to(out.dtype.element_ty).to(tl.float32) * gain
    tl.store(out + at, row.to(out.dtype.element_ty), mask=column < size)


@triton.jit
def gate(
    gates: tl.tensor, ups: tl.tensor, out: tl.tensor, stride: tl.tensor, size: tl.tensor, gelu: tl.constexpr
) -> None:
    """`act(gates) * ups` on a (row, 1024 columns) grid, where `act` is SiLU or the tanh form of GELU."""
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * 1024 + tl.arange(0, 1024)
    opening = tl.load(gates + row * stride + column, mask=column < size).to(tl.float32)
    up = tl.load(ups + row * stride + column, mask=column < size).to(tl.float32)
    logit = 1.5957691216057308 * opening * (1.0 + 0.044715 * opening * opening) if gelu else opening
    active = (opening * tl.sigmoid(logit)).to(out.dtype.element_ty).to(tl.float32)
    tl.store(out + row * size + column, (active * up).to(out.dtype.element_ty), mask=column < size)
