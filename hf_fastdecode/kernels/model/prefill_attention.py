"""Paged causal attention for a prefill, in the manner of FlashAttention-2. `store.py` has written the new keys before.

A program takes one key-value head of one segment, and a tile of the queries that read it. It is bound by arithmetic.
So the blocks of positions that all its queries see come first, in a loop without any mask.
"""

import triton
import triton.language as tl

from ..language import pipelined
from .attention import LOG2_E, LOWEST, Scores, absorb, earliest_seen, zero_padding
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
    TOKENS,
    WIDTH,
    Shape,
    address_of,
)
from .vectors import Vectors, load_tails, load_vectors


@triton.jit
def _addresses(pages: tl.tensor, block: tl.tensor, shape: Shape) -> tl.tensor:
    """Of a whole block's keys, as `address_of` gives them. A load for each key would cost up to a sixth."""
    lane, addresses = tl.arange(0, shape.block), tl.zeros([shape.block], tl.int64)
    if shape.block < shape.page:
        parts: tl.constexpr = shape.page // shape.block
        addresses += tl.load(pages + block // parts) + block % parts * (shape.block * shape.vector_bytes)
    for part in tl.static_range(shape.block // shape.page):
        page = tl.load(pages + block * (shape.block // shape.page) + part)
        addresses = tl.where(lane // shape.page == part, page, addresses)
    return addresses + lane % shape.page * shape.vector_bytes


@triton.jit
def attend_causally(
    new_queries: Vectors, out: tl.tensor, tokens: tl.tensor, entry: tl.tensor, rule: Scores, shape: Shape
) -> None:
    """The grid is (segment x tile x head). The last tiles have the most to read, so they begin first."""
    tiles: tl.constexpr = (shape.share * shape.group + shape.tile - 1) // shape.tile
    work = tl.load(entry + LIVE).to(tl.int32) * (shape.heads * tiles)
    if tl.program_id(0) >= work:
        return
    zero_padding(out, tl.load(entry + TOKENS), tokens, work, shape)
    program = work - 1 - tl.program_id(0)
    head, tile = program % shape.heads, program // shape.heads % tiles
    segment = (
        tl.load(entry + SEGMENTS).to(tl.pointer_type(tl.int64)) + program // (tiles * shape.heads) * SEGMENT_FIELDS
    )
    first, count, position = (
        tl.load(segment + FIRST),
        tl.load(segment + COUNT).to(tl.int32),
        tl.load(segment + POSITION).to(tl.int32),
    )
    if tile * shape.tile // shape.group >= count:
        return
    pages = tl.load(entry + PAGES).to(tl.pointer_type(tl.int64)) + tl.load(segment + ROW) * tl.load(entry + WIDTH)
    in_page = tl.load(entry + OFFSET) + head * (shape.page * shape.vector_bytes)

    query = tile * shape.tile + tl.arange(0, shape.tile)
    member, query_head = query // shape.group, head * shape.group + query % shape.group
    # They pass through `out`, since Triton feeds the tensor cores more quickly from a load than from a computed value.
    dims = tl.arange(0, shape.width)[None, :]
    cells = out + (((first + member) * (shape.heads * shape.group) + query_head) * shape.dim)[:, None] + dims
    inside = (member < count)[:, None] & (dims < shape.dim)
    queries = load_vectors(new_queries, first + member, query_head, member < count, shape)
    tl.store(cells, queries.to(out.dtype.element_ty), mask=inside)
    tl.debug_barrier()
    queries = tl.load(cells, mask=inside, other=0.0, cache_modifier=".cg")
    tails = queries
    if shape.tail > 0:
        tails = load_tails(new_queries, first + member, query_head, shape.dim, member < count, shape).to(queries.dtype)

    # The tile reads the positions from `begin` to `end`. All its queries see the blocks from `low` to `high`.
    oldest = position + tile * shape.tile // shape.group
    end = position + tl.minimum((tile * shape.tile + shape.tile - 1) // shape.group + 1, count)
    begin, low, high = 0 * end, 0 * end, (oldest + 1) // shape.block
    if rule.window is not None:
        begin = tl.maximum(earliest_seen(oldest, 0, rule), 0)
        low = tl.minimum(tl.cdiv(tl.maximum(earliest_seen(end - 1, 0, rule), 0), shape.block), high)
    lane, one = tl.arange(0, shape.block), 0 * end + 1
    top = tl.full([shape.tile], LOWEST, tl.float32)
    mass = tl.zeros([shape.tile], tl.float32)
    mixed = tl.zeros([shape.tile, shape.width], tl.float32)
    for block in pipelined(low, high, one, num_stages=shape.stages):
        address = _addresses(pages, 0 * end + block, shape) + in_page
        top, mass, mixed, _ = absorb(
            top, mass, mixed, queries, tails, query_head, address, address, None, None, None, rule, shape
        )

    before = low - begin // shape.block
    for index in pipelined(0 * end, before + tl.cdiv(end, shape.block) - high, one, num_stages=1):
        slot = (index - before + tl.where(index < before, low, high)) * shape.block + lane
        exists, seen = (slot >= begin) & (slot < end), (position + member)[:, None] >= slot[None, :]
        if rule.window is not None:
            seen &= earliest_seen(position + member, 0, rule)[:, None] <= slot[None, :]
        address = address_of(pages, slot, exists, shape) + in_page
        top, mass, mixed, _ = absorb(
            top, mass, mixed, queries, tails, query_head, address, address, exists, seen, None, rule, shape
        )

    if rule.sinks is not None:
        sink = tl.load(rule.sinks + query_head).to(tl.float32) * LOG2_E
        fade = tl.exp2(top - tl.maximum(top, sink))
        mass, mixed = mass * fade + tl.exp2(sink - tl.maximum(top, sink)), mixed * fade[:, None]
    tl.store(cells, (mixed / mass[:, None]).to(out.dtype.element_ty), mask=inside)
