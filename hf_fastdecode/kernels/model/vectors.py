"""Loads a step's new queries, keys and values, and applies any norm and RoPE on the way."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..language import Pointer, Scalar
from .layers import Gain, amplified
from .pages import Shape, tails_at


class Vectors(NamedTuple):
    """(token, head, dim), with consecutive dims. They are normalised and rotated as they are loaded."""

    start: Pointer
    row_stride: Scalar
    head_stride: Scalar
    epsilon: Scalar  # of an RMS norm, or None for no norm
    gain: Gain
    cos: Pointer  # (token, turned)
    sin: Pointer
    turned: Scalar  # dims that RoPE rotates


@triton.jit
def _normalised(values: tl.tensor, factor: tl.tensor, dims: tl.tensor, vectors: Vectors, shape: Shape) -> tl.tensor:
    dtype: tl.constexpr = vectors.start.dtype.element_ty
    values *= factor[:, None]
    if vectors.gain.weight is not None:
        weight = tl.load(vectors.gain.weight + dims, mask=dims < shape.dim, other=0.0)
        values = amplified(values, weight[None, :], vectors.gain, dtype)
    return values.to(dtype).to(tl.float32)


@triton.jit
def load_vectors(vectors: Vectors, row: tl.tensor, head: tl.tensor, real: tl.tensor, shape: Shape) -> tl.tensor:
    dims = tl.arange(0, shape.width)
    start = (vectors.start + row * vectors.row_stride + head * vectors.head_stride)[:, None]
    plain = tl.load(start + dims[None, :], mask=real[:, None] & (dims < shape.dim)[None, :], other=0.0).to(tl.float32)
    if vectors.cos is not None:
        turns = real[:, None] & (dims < vectors.turned)[None, :]
        opposite = (dims + vectors.turned // 2) % vectors.turned
        partner = tl.load(start + opposite[None, :], mask=turns, other=0.0).to(tl.float32)
        angle = row[:, None] * vectors.turned + dims[None, :]
        cos = tl.load(vectors.cos + angle, mask=turns, other=1.0).to(tl.float32)
        sin = tl.load(vectors.sin + angle, mask=turns, other=0.0).to(tl.float32)
    if vectors.epsilon is not None:
        factor = tl.where(real, tl.rsqrt(tl.sum(plain * plain, 1) / shape.dim + vectors.epsilon), 0.0)
        plain = _normalised(plain, factor, dims, vectors, shape)
        if vectors.cos is not None:
            partner = _normalised(partner, factor, opposite, vectors, shape)
    if vectors.cos is not None:
        plain = plain * cos + partner * tl.where((dims < vectors.turned // 2)[None, :], -sin, sin)
    return plain


@triton.jit
def load_tails(
    vectors: Vectors, row: tl.tensor, head: tl.tensor, first: tl.constexpr, real: tl.tensor, shape: Shape
) -> tl.tensor:
    cells, mask = tails_at(vectors.start + row * vectors.row_stride + head * vectors.head_stride + first, real, shape)
    return tl.load(cells, mask=mask, other=0.0)
