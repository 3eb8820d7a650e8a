"""Fills pages before the attention of tokens that read one another's keys."""

import triton
import triton.language as tl

from .pages import (
    COUNT,
    FIRST,
    LIVE,
    OFFSET,
    PAGES,
    POSITION,
    PROMPT_LENGTH,
    ROW,
    SEGMENT_FIELDS,
    SEGMENTS,
    WIDTH,
    Shape,
    address_of,
    gap_after,
    store_tails,
    stored_at,
)
from .vectors import Vectors, load_tails, load_vectors

STORED_TOKENS = tl.constexpr(32)  # by one program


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
        store_tails(home, load_tails(new_values, token, head, 0, real, shape), real, shape)
    else:
        values = load_vectors(new_values, token, head + 0 * token, real, shape)
        to_values: tl.constexpr = shape.heads * shape.page * shape.vector_bytes
        tl.store(stored_at(home + to_values, shape), values.to(shape.stored.dtype.element_ty), mask=cells)
    tl.store(stored_at(home, shape), keys.to(shape.stored.dtype.element_ty), mask=cells)


@triton.jit
def store_tokens(new_keys: Vectors, new_values: Vectors, entry: tl.tensor, clock: tl.tensor, shape: Shape) -> None:
    """For a causal step. The grid is (segment x head, run of tokens)."""
    index, head = tl.program_id(0) // shape.heads, tl.program_id(0) % shape.heads
    if index >= tl.load(entry + LIVE):
        return
    segment = tl.load(entry + SEGMENTS).to(tl.pointer_type(tl.int64)) + index * SEGMENT_FIELDS
    member = tl.program_id(1) * STORED_TOKENS + tl.arange(0, STORED_TOKENS)
    real, token = member < tl.load(segment + COUNT), tl.load(segment + FIRST) + member
    position, prompt_length = tl.load(segment + POSITION) + tl.load(clock) + member, tl.load(segment + PROMPT_LENGTH)
    slot = tl.where(position >= prompt_length, position + gap_after(prompt_length, shape), position)
    pages = tl.load(entry + PAGES).to(tl.pointer_type(tl.int64)) + tl.load(segment + ROW) * tl.load(entry + WIDTH)
    home = address_of(pages, slot, real, shape) + tl.load(entry + OFFSET) + head * (shape.page * shape.vector_bytes)
    store_vectors(new_keys, new_values, token, head, real, home, shape)
