"""Writes a causal step's keys and values to pages first, since its tokens attend to one another."""

import triton
import triton.language as tl

from .pages import (
    COUNT,
    FIRST,
    LIVE,
    OFFSET,
    PAGES,
    POSITION,
    ROW,
    SEGMENT_FIELDS,
    SEGMENTS,
    WIDTH,
    Shape,
    address_of,
    store_tails,
    stored_at,
)
from .vectors import Vectors, load_tails, load_vectors

STORED_TOKENS = tl.constexpr(32)  # by one program


@triton.jit
def confine_overflow(values: tl.tensor, keys: tl.tensor, shape: Shape) -> tuple[tl.tensor, tl.tensor]:
    """Both as they are stored: a value that is not finite becomes 0, and puts NaN into its key.

    Other rows and earlier tokens multiply a masked value by a weight of 0, which would turn infinity into NaN for them.
    A NaN key spoils only the queries that attend to it. In MLA `keys` are the tails.
    """
    dtype: tl.constexpr = shape.stored.dtype.element_ty
    is_finite = tl.abs(values.to(dtype).to(tl.float32)) < float("inf")
    if shape.tail > 0:
        keys = tl.where((tl.min(is_finite.to(tl.int32), 1) > 0)[:, None], keys.to(tl.float32), float("nan"))
    else:
        keys = tl.where(is_finite, keys, float("nan"))
    return tl.where(is_finite, values, 0.0).to(dtype), keys.to(dtype)


@triton.jit
def store_vectors(
    new_keys: Vectors,
    new_values: Vectors,
    token: tl.tensor,
    head: tl.tensor,
    real: tl.tensor,
    home: tl.tensor,
    shape: Shape,
) -> None:
    """Writes one head's keys, rotated, and values. `home` is the address of each token's key."""
    cells = real[:, None] & (tl.arange(0, shape.width) < shape.dim)[None, :]
    keys = load_vectors(new_keys, token, head + 0 * token, real, shape)
    if shape.tail > 0:
        keys, tails = confine_overflow(keys, load_tails(new_values, token, head, 0, real, shape), shape)
        store_tails(home, tails, real, shape)
    else:
        values, keys = confine_overflow(load_vectors(new_values, token, head + 0 * token, real, shape), keys, shape)
        to_values: tl.constexpr = shape.heads * shape.page * shape.vector_bytes
        tl.store(stored_at(home + to_values, shape), values, mask=cells)
    tl.store(stored_at(home, shape), keys, mask=cells)


@triton.jit
def store_tokens(new_keys: Vectors, new_values: Vectors, entry: tl.tensor, shape: Shape) -> None:
    """For a causal step. The grid is (segment x head, run of tokens)."""
    index, head = tl.program_id(0) // shape.heads, tl.program_id(0) % shape.heads
    if index >= tl.load(entry + LIVE):
        return
    segment = tl.load(entry + SEGMENTS).to(tl.pointer_type(tl.int64)) + index * SEGMENT_FIELDS
    member = tl.program_id(1) * STORED_TOKENS + tl.arange(0, STORED_TOKENS)
    real, token = member < tl.load(segment + COUNT), tl.load(segment + FIRST) + member
    slot = tl.load(segment + POSITION) + member
    pages = tl.load(entry + PAGES).to(tl.pointer_type(tl.int64)) + tl.load(segment + ROW) * tl.load(entry + WIDTH)
    home = address_of(pages, slot, real, shape) + tl.load(entry + OFFSET) + head * (shape.page * shape.vector_bytes)
    store_vectors(new_keys, new_values, token, head, real, home, shape)
