"""How the attention kernels find keys and values in the paged cache."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..language import Pointer, Scalar


class Entry(NamedTuple):
    """A layer's row of the table, in int64."""

    segments: int  # the address of (live, 6) int64, with the fields of the cache's `Segment`
    live: int
    tokens: int  # in those segments. The step's other tokens are padding.
    pages: int = 0  # the address of (row, width) addresses of pages
    width: int = 0
    offset: int = 0  # of the layer in a page, in bytes
    indirection: int = 0  # the address of (row, capacity) int64
    capacity: int = 0  # 0 if rows never change places
    members: int = 0  # in a cascade, the address of a `Segment` for each token
    keys: int = 0  # the address of the imported (prompt, heads, length, dim)
    values: int = 0
    length: int = 0
    mask: int = 0  # the address of (prompt, total) bytes, of which the keys are the last `length`
    total: int = 0
    spans: int = 0  # the address of (prompt, 2) int64: each one's first live position, and one past its last


SEGMENTS, LIVE, TOKENS, PAGES, WIDTH, OFFSET, INDIRECTION, CAPACITY, MEMBERS = map(tl.constexpr, range(9))
KEYS, VALUES, LENGTH, MASK, TOTAL, SPANS = map(tl.constexpr, range(9, 15))
FIRST, COUNT, ROW, PROMPT, PROMPT_LENGTH, POSITION, SEGMENT_FIELDS = map(tl.constexpr, range(7))


class Shape(NamedTuple):
    """Compile-time constants."""

    share: Scalar  # the most tokens in a segment
    verifies: Scalar
    cascades: Scalar
    imported: Scalar
    heads: Scalar  # of keys and values
    group: Scalar  # query heads for each key-value head
    dim: Scalar
    width: Scalar  # `dim` as a power of two
    tail: Scalar  # dims of queries and keys after those, in MLA. New keys' tails come in place of values.
    tail_width: Scalar
    tile: Scalar  # queries
    used: Scalar  # of those, as a power of two
    beams: Scalar  # the most rows that a tile touches
    block: Scalar  # keys
    stages: Scalar  # blocks that are loaded at a time
    precision: Scalar  # of float32 products
    resident: Scalar  # programs that the chip holds; 0 for no splitting
    merged: Scalar  # parts added up at a time
    page: Scalar
    vector_bytes: Scalar  # of a stored key
    alignment: Scalar
    overlaps: Scalar
    stored: Pointer  # only for its type, which is the cache's


@triton.jit
def stored_at(address: tl.tensor, shape: Shape) -> tl.tensor:
    """Pointers to the vectors that start at these addresses."""
    start = tl.multiple_of(address.to(shape.stored.dtype), shape.alignment)
    return start[:, None] + tl.arange(0, shape.width)[None, :]


@triton.jit
def tails_at(starts: tl.tensor, exists: tl.tensor, shape: Shape) -> tuple[tl.tensor, tl.tensor]:
    """Pointers and their mask."""
    dims = tl.arange(0, shape.tail_width)[None, :]
    return starts[:, None] + dims, exists[:, None] & (dims < shape.tail)


@triton.jit
def stored_tails(address: tl.tensor, exists: tl.tensor, shape: Shape) -> tuple[tl.tensor, tl.tensor]:
    return tails_at(tl.multiple_of(address.to(shape.stored.dtype), shape.alignment) + shape.dim, exists, shape)


@triton.jit
def store_tails(home: tl.tensor, tails: tl.tensor, real: tl.tensor, shape: Shape) -> None:
    cells, mask = stored_tails(home, real, shape)
    tl.store(cells, tails.to(shape.stored.dtype.element_ty), mask=mask)


@triton.jit
def gap_after(prompt_length: tl.tensor, shape: Shape) -> tl.tensor:
    """From a generated token's position to its slot."""
    return (prompt_length + shape.page - 1) // shape.page * shape.page - prompt_length


@triton.jit
def address_of(pages: tl.tensor, slot: tl.tensor, wanted: tl.tensor, shape: Shape) -> tl.tensor:
    """Of a slot's key in its page's first layer and head. `pages` points at a row's page table."""
    slot = slot.to(tl.uint32)  # which divides by a shift
    return tl.load(pages + slot // shape.page, mask=wanted, other=0) + slot % shape.page * shape.vector_bytes
