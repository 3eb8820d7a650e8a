"""Paged attention for a decode step, as an online softmax with split-K along the sequence.

    out = softmax(cap(rotate(norm(q)) . k * scale) + bias, sink) . v

A step is a list of segments, each of tokens that read one prompt. In decoding they are one token each of the prompt's
beams or samples. In a verify step they are a row's newest token and its drafts.

A program takes one key-value head of one segment, and a tile of the queries that read it: all its query heads, for as
many tokens as fit. So a block of the prompt is read once for all of them. Each row's generated positions follow, found
through the cache indirection and masked for the other rows' queries. Where the chip has room, the blocks are dealt out
among several programs, and the last to arrive adds up their parts in a fixed order.

In a cascade a segment's rows share only the start of their prompts. That start is read once, and the rest of each row
like its generated positions.

In MLA the cache has no values. A key's first dims serve as its value, and the others are its *tail*.

Every address and length of the cache is read from a table on the device. A CUDA graph that holds these kernels
therefore serves any prompts and any number of steps.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..language import Pointer, Scalar, pipelined
from ..overlap import admit_next, await_previous
from .pages import (
    CAPACITY,
    COUNT,
    FIRST,
    INDIRECTION,
    KEYS,
    LENGTH,
    LIVE,
    MASK,
    MEMBERS,
    OFFSET,
    PAGES,
    POSITION,
    PROMPT,
    PROMPT_LENGTH,
    ROW,
    SEGMENT_FIELDS,
    SEGMENTS,
    SPANS,
    TOKENS,
    TOTAL,
    VALUES,
    WIDTH,
    Shape,
    address_of,
    gap_after,
    store_tails,
    stored_at,
    stored_tails,
)
from .store import confine_overflow, store_vectors
from .vectors import Vectors, load_tails, load_vectors

EVERYONE, NO_ONE = tl.constexpr(-1), tl.constexpr(-2)  # in place of the row that may see a position
LOWEST = tl.constexpr(-1e30)  # below every score, and finite so that differences are
LOG2_E = tl.constexpr(1.4426950408889634)
MOST_SPLITS = tl.constexpr(32)
MOST_VERIFIED = tl.constexpr(16)  # tokens of a row


class Scores(NamedTuple):
    """How queries and keys become scores."""

    scale: Scalar
    first: Scalar  # of a prompt's positions, in a decode or verify step
    window: Scalar
    chunked: Scalar  # whether the window starts afresh each time that it is full, and does not slide
    softcap: Scalar
    bias: Pointer  # (query head, bias_width)
    bias_width: Scalar
    sinks: Pointer  # (query head,): a score that takes part in the softmax, and has no value
    record: Pointer  # two int64: the address of (token, query head, columns + 1) float32 for the scores, and `columns`


@triton.jit
def earliest_seen(index: tl.tensor, origin: tl.tensor, rule: Scores) -> tl.tensor:
    """The first position in the window of the query at `index`. Chunks are counted from `origin`."""
    if rule.chunked:
        earliest = index - (index - origin) % rule.window
    else:
        earliest = index - rule.window + 1
    return earliest


@triton.jit
def _record(rule: Scores, query: tl.tensor, column: tl.tensor, scores: tl.tensor, mask: tl.tensor) -> None:
    """A negative `column` counts from the end, where the newest position and then the sink stand."""
    columns = tl.load(rule.record + 1) + 1
    start = tl.load(rule.record).to(tl.pointer_type(tl.float32)) + query * columns
    column = tl.where(column < 0, column + columns, column)
    tl.store(start + column, scores / LOG2_E, mask=mask & (column >= 0) & (column < columns))


@triton.jit
def _score(products: tl.tensor, query_head: tl.tensor, distance: tl.tensor, rule: Scores) -> tl.tensor:
    """In units of log 2, since the device's quick exponential has that base."""
    if rule.softcap is None and rule.bias is None:
        scores = products * (rule.scale * LOG2_E)
    else:
        scores = _cap_and_bias(products * rule.scale, query_head, distance, rule) * LOG2_E
    return scores


@triton.jit
def _cap_and_bias(scores: tl.tensor, query_head: tl.tensor, distance: tl.tensor, rule: Scores) -> tl.tensor:
    if rule.softcap is not None:
        ratio = scores / rule.softcap
        square = ratio * ratio
        near_zero = ratio * (1.0 + square * (square * (2.0 / 15.0 - square * (17.0 / 315.0)) - 1.0 / 3.0))
        scores = tl.where(square < 0.04, near_zero, 1.0 - 2.0 / (tl.exp(2.0 * ratio) + 1.0)) * rule.softcap  # tanh
    if rule.bias is not None:
        column = rule.bias_width - 1 - tl.minimum(tl.maximum(distance, 0), rule.bias_width - 1)
        scores += tl.load(rule.bias + query_head * rule.bias_width + column).to(tl.float32)
    return scores


@triton.jit
def absorb(
    top: tl.tensor,
    mass: tl.tensor,
    mixed: tl.tensor,
    queries: tl.tensor,
    query_tails: tl.tensor,
    query_head: tl.tensor,
    key_address: tl.tensor,
    value_address: tl.tensor,
    exists: tl.tensor,
    seen: tl.tensor,
    distance: tl.tensor,
    rule: Scores,
    shape: Shape,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Takes a block of positions into a running softmax, and returns their scores too.

    Where all positions exist and are seen, `exists` and `seen` are None.
    """
    mask = (tl.arange(0, shape.width) < shape.dim)[None, :]
    if exists is not None:
        mask = exists[:, None] & mask
    keys = tl.load(stored_at(key_address, shape), mask=mask, other=0.0).to(queries.dtype)
    if shape.tail > 0:
        cells, in_tail = stored_tails(
            key_address, tl.full([shape.block], True, tl.int1) if exists is None else exists, shape
        )
        values, tails = keys, tl.load(cells, mask=in_tail, other=0.0).to(queries.dtype)
    elif shape.imported:
        values = tl.load(stored_at(value_address, shape), mask=mask, other=0.0).to(queries.dtype)
    else:  # From Triton 3.8 on, an address plus a constant loses its alignment, where a pointer keeps it.
        values_at = stored_at(key_address, shape) + shape.heads * shape.page * shape.dim
        values = tl.load(values_at, mask=mask, other=0.0).to(queries.dtype)
    products = tl.dot(queries, tl.trans(keys), input_precision=shape.precision)
    if shape.tail > 0:
        products = tl.dot(query_tails, tl.trans(tails), products, input_precision=shape.precision)
    scores = _score(products, query_head[:, None], distance, rule)
    if seen is not None:
        scores = tl.where(seen, scores, float("-inf"))
    if seen is None and rule.softcap is None:  # The scale then goes into the subtraction, as a fused multiply-add.
        higher = tl.maximum(top, tl.max(products, 1) * (rule.scale * LOG2_E))
    else:
        higher = tl.maximum(top, tl.max(scores, 1))
    fade = tl.exp2(top - higher)
    weights = tl.exp2(scores - higher[:, None])
    mixed = tl.dot(weights.to(queries.dtype), values, mixed * fade[:, None], input_precision=shape.precision)
    return higher, mass * fade + tl.sum(weights, 1), mixed, scores


@triton.jit
def _add_up(parts: tl.tensor, count: tl.tensor, shape: Shape) -> tl.tensor:
    """Merges `count` results. Each is (used, width) means, and then the log of their mass, repeated in the same shape.

    The repeats let each thread work alone, so that no barrier holds back the next part's loads.
    """
    cell = tl.arange(0, shape.used)[:, None] * shape.width + tl.arange(0, shape.width)[None, :]
    top = tl.full([shape.used, shape.width], LOWEST, tl.float32)
    mass, mixed = tl.zeros_like(top), tl.zeros_like(top)
    first = 0
    while first < count:
        for offset in tl.static_range(shape.merged):
            part = parts + (first + offset) * (2 * shape.used * shape.width) + cell
            there = tl.zeros_like(cell) + first + offset < count
            mean = tl.load(part, mask=there, other=0.0, cache_modifier=".cg")
            level = tl.load(part + shape.used * shape.width, mask=there, other=float("-inf"), cache_modifier=".cg")
            higher = tl.maximum(top, level)
            fade, share = tl.exp2(top - higher), tl.exp2(level - higher)
            top, mass, mixed = higher, mass * fade + share, mixed * fade + mean * share
        first += shape.merged
    return mixed / mass


@triton.jit
def _write(out: tl.tensor, results: tl.tensor, query: tl.tensor, count: tl.tensor, shape: Shape) -> None:
    """`out` points at the first query of this segment and key-value head."""
    dims, member = tl.arange(0, shape.width), query // shape.group
    start = out + (member * shape.heads * shape.group + query % shape.group) * shape.dim
    cells = (member < count)[:, None] & (dims < shape.dim)[None, :]
    tl.store(start[:, None] + dims[None, :], results.to(out.dtype.element_ty), mask=cells)


@triton.jit
def zero_padding(out: tl.tensor, live: tl.tensor, tokens: tl.tensor, programs: tl.tensor, shape: Shape) -> None:
    size: tl.constexpr = shape.heads * shape.group * shape.dim
    start = live * size + tl.program_id(0).to(tl.int64) * 1024
    end = tokens.to(tl.int64) * size
    while start < end:
        cells = start + tl.arange(0, 1024)
        tl.store(out + cells, tl.zeros([1024], out.dtype.element_ty), mask=cells < end)
        start += programs * 1024


@triton.jit
def _lengths_of(
    members: tl.tensor, member: tl.tensor, count: tl.tensor, clock: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Of some rows of a cascade's segment: those of their prompts, and their own. Past its last row they are 0."""
    own, real = members + member * SEGMENT_FIELDS, member < count
    length = tl.where(real, tl.load(own + POSITION, mask=real, other=0) + tl.load(clock), 0)
    return tl.load(own + PROMPT_LENGTH, mask=real, other=0).to(tl.int32), length.to(tl.int32)


@triton.jit
def attend(
    new_queries: Vectors,
    new_keys: Vectors,
    new_values: Vectors,
    out: tl.tensor,
    tokens: tl.tensor,
    entry: tl.tensor,
    clock: tl.tensor,
    parts: tl.tensor,
    tickets: tl.tensor,
    rule: Scores,
    shape: Shape,
    grows: tl.constexpr,
) -> None:
    """The grid is (split x segment x head x tile), for the live segments. `tickets` are zero between launches.

    `clock` is added to the table's positions. A layer that `grows` writes the new key and value to their page, and
    attends them from registers. Drafts are written and read back. With no new keys it attends to the earlier positions.
    """
    heads: tl.constexpr = shape.heads
    tiles: tl.constexpr = (shape.share * shape.group + shape.tile - 1) // shape.tile
    vector_bytes: tl.constexpr = shape.vector_bytes
    plane: tl.constexpr = heads * shape.page * vector_bytes  # from a key to its value
    drafts: tl.constexpr = shape.verifies and shape.share > 1
    work = tl.load(entry + LIVE).to(tl.int32) * (heads * tiles)
    most_splits = tl.maximum(tl.minimum(tl.minimum(tl.num_programs(0), shape.resident) // work, MOST_SPLITS), 1)
    program, split = tl.program_id(0) % work, tl.program_id(0) // work
    if split >= most_splits:
        return

    segment = tl.load(entry + SEGMENTS).to(tl.pointer_type(tl.int64)) + program // (tiles * heads) * SEGMENT_FIELDS
    first, count, row = tl.load(segment + FIRST), tl.load(segment + COUNT).to(tl.int32), tl.load(segment + ROW)
    prompt_length, position = tl.load(segment + PROMPT_LENGTH).to(tl.int32), tl.load(segment + POSITION).to(tl.int32)
    head, tile = program // tiles % heads, program % tiles
    table_width, capacity, live_tokens = tl.load(entry + WIDTH), tl.load(entry + CAPACITY), tl.load(entry + TOKENS)
    pages = tl.load(entry + PAGES).to(tl.pointer_type(tl.int64)) + row * table_width
    indirection = tl.load(entry + INDIRECTION).to(tl.pointer_type(tl.int64)) + row * capacity
    in_page = tl.load(entry + OFFSET) + head * (shape.page * vector_bytes)
    own_start = prompt_length + gap_after(prompt_length, shape)
    length, origin, end = prompt_length, 0 * prompt_length, prompt_length
    if shape.imported:
        prompt, total, length = tl.load(segment + PROMPT), tl.load(entry + TOTAL), tl.load(entry + LENGTH).to(tl.int32)
        spans = tl.load(entry + SPANS).to(tl.pointer_type(tl.int64)) + 2 * prompt
        keys = tl.load(entry + KEYS) + (prompt * heads + head) * length * vector_bytes
        to_values = tl.load(entry + VALUES) - tl.load(entry + KEYS)
        unmasked = tl.load(entry + MASK).to(tl.pointer_type(tl.uint8)) + (prompt + 1) * total - length
        origin = (tl.load(spans) - (total - length)).to(tl.int32)
        end = (tl.load(spans + 1) - (total - length)).to(tl.int32)
    begin = tl.maximum(origin, rule.first)
    if shape.verifies:
        clock += first
    await_previous(shape.overlaps)

    query = tile * shape.tile + tl.arange(0, shape.tile)
    member, first_member = query // shape.group, tile * shape.tile // shape.group
    real, token, query_head = member < count, first + member, head * shape.group + query % shape.group
    step = position - prompt_length + tl.load(clock).to(tl.int32)  # generated tokens
    queries = load_vectors(new_queries, token, query_head, real, shape).to(out.dtype.element_ty)
    tails = queries
    if shape.tail > 0:
        tails = load_tails(new_queries, token, query_head, shape.dim, real, shape).to(out.dtype.element_ty)
    zero_padding(out, live_tokens, tokens, work * most_splits, shape)
    out += (first * heads + head) * shape.group * shape.dim

    # The blocks of the prompt come first, then those of the tile's rows, token by token.
    own_begin, own_end = 0 * step, step if grows else 0 * step
    if drafts and grows:
        own_end += count
    if rule.window is not None:
        earliest = earliest_seen(length + step, origin, rule)
        begin, own_begin = tl.maximum(begin, earliest), tl.maximum(earliest - length, 0)
    rows = tl.minimum(count - first_member, shape.beams) if shape.beams > 1 else 1  # Samples end one by one.
    if shape.cascades:  # With a power of two of rows, a lane serves the same row in every block.
        rows = tl.where(rows > 8, 16, tl.where(rows > 4, 8, tl.where(rows > 2, 4, rows)))
        members = tl.load(entry + MEMBERS).to(tl.pointer_type(tl.int64)) + first * SEGMENT_FIELDS
        lane_member = first_member + tl.arange(0, shape.block) % rows
        lane_prompt, lane_end = _lengths_of(members, lane_member, count, clock)
    shared_blocks = tl.cdiv(tl.maximum(end - begin, 0), shape.block)
    blocks = shared_blocks + tl.cdiv(tl.maximum(own_end - own_begin, 0) * rows, shape.block)
    splits = tl.where(blocks > 2, tl.minimum(blocks, most_splits), 1)
    if (split >= splits) | (first_member >= count):
        return

    dims, recorded = tl.arange(0, shape.width), token * (heads * shape.group) + query_head
    top = tl.full([shape.tile], LOWEST, tl.float32)
    mass = tl.zeros([shape.tile], tl.float32)
    mixed = tl.zeros([shape.tile, shape.width], tl.float32)
    if drafts and grows:  # Each program that may read them writes the same bits.
        new = tl.arange(0, MOST_VERIFIED)
        homes = address_of(pages, own_start + step + new, new < count, shape) + in_page
        store_vectors(new_keys, new_values, first + new, head, new < count, homes, shape)
        tl.debug_barrier()
    elif grows and new_keys.start is not None:
        if split == splits - 1:
            cells = real[:, None] & (dims < shape.dim)[None, :]
            key = load_vectors(new_keys, token, head + 0 * token, real, shape)
            if shape.tail > 0:
                key, tail = confine_overflow(key, load_tails(new_values, token, head, 0, real, shape), shape)
                mixed = key.to(tl.float32)
            else:
                mixed = load_vectors(new_values, token, head + 0 * token, real, shape)
                value, key = confine_overflow(mixed, key, shape)
            newest = own_start + step
            if shape.cascades:
                own_prompt, own_length = _lengths_of(members, member, count, clock)
                newest = own_length + gap_after(own_prompt, shape)
            home = tl.load(pages + member * table_width + newest // shape.page, mask=real, other=0)
            home += in_page + newest % shape.page * vector_bytes
            once = cells & (query % shape.group == 0)[:, None]
            tl.store(stored_at(home, shape), key, mask=once)
            product = tl.sum(queries.to(tl.float32) * key.to(tl.float32), 1)
            if shape.tail > 0:
                store_tails(home, tail, real & (query % shape.group == 0), shape)
                product += tl.sum(tails.to(tl.float32) * tail.to(tl.float32), 1)
            else:
                tl.store(stored_at(home + plane, shape), value, mask=once)
            top = _score(product, query_head, 0 * query, rule)
            mass += 1.0
            if rule.record is not None:
                _record(rule, recorded, 0 * query - 2, top, real)

    lane = tl.arange(0, shape.block)
    for block in pipelined(split, blocks, splits, num_stages=shape.stages):
        slot = begin + block * shape.block + lane
        exists = slot < end
        owner, distance = tl.where(exists, EVERYONE, NO_ONE), length + step - slot
        if shape.imported:
            address, gap = keys + slot.to(tl.int64) * vector_bytes, to_values
            owner = tl.where(tl.load(unmasked + slot, mask=exists, other=0) != 0, EVERYONE, NO_ONE)
        if grows:
            index = (block - shared_blocks) * shape.block + lane
            writer, when = first_member + index % rows, own_begin + index // rows
            own, own_slot = (index >= 0) & (when < own_end), own_start + when
            if shape.cascades:
                writer, own = lane_member, (index >= 0) & (length + when < lane_end)
                own_slot = length + when + tl.where(length + when < lane_prompt, 0, gap_after(lane_prompt, shape))
            holder = tl.where(own, writer, 0)
            if drafts:
                holder, writer = 0 * index, 0 * index + EVERYONE
            elif shape.share > 1 and not shape.cascades:
                moved = own & (when < capacity)
                wrote = tl.load(indirection + writer * capacity + when, mask=moved, other=0)
                holder = tl.where(moved, wrote, holder)
            slot, paged = tl.where(own, own_slot, slot), own if shape.imported else own | exists
            at = address_of(pages + holder * table_width, slot, paged, shape) + in_page
            if shape.imported:
                address, gap = tl.where(own, at, address), tl.where(block < shared_blocks, gap, plane)
            else:
                address, gap = at, plane
            exists, owner = exists | own, tl.where(own, writer, owner)
            distance = tl.where(own, step - when, distance)
        distances = distance[None, :]
        seen = (owner == EVERYONE)[None, :] | (owner[None, :] == member[:, None])
        if drafts and grows:
            distances = distances + member[:, None]
            seen &= distances >= 0
            if rule.window is not None:
                own_place = length + step + member
                seen &= distances <= (own_place - earliest_seen(own_place, origin, rule))[:, None]
        top, mass, mixed, scores = absorb(
            top, mass, mixed, queries, tails, query_head, address, address + gap, exists, seen, distances, rule, shape
        )
        if rule.record is not None:
            column = -2 - distances if grows else slot[None, :]
            _record(rule, recorded[:, None], column, scores, seen & real[:, None])
    admit_next(shape.overlaps)

    if rule.sinks is not None:
        sink = tl.load(rule.sinks + query_head, mask=real & (split + 0 * query == 0), other=float("-inf"))
        sink = sink.to(tl.float32) * LOG2_E
        higher = tl.maximum(top, sink)
        fade = tl.exp2(top - higher)
        top, mass, mixed = higher, mass * fade + tl.exp2(sink - higher), mixed * fade[:, None]
        if rule.record is not None:
            _record(rule, recorded, 0 * query - 1, sink, real & (split + 0 * query == 0))
    mean = mixed / tl.where(mass == 0.0, 1.0, mass)[:, None]  # a part may hold nothing but padding
    if splits == 1:
        _write(out, mean, query, count, shape)
    elif shape.resident > 0:
        size: tl.constexpr = shape.used * shape.width
        place = tl.arange(0, shape.tile)[:, None]
        first_part = parts + program * most_splits * (2 * size)
        part = first_part + split * (2 * size) + place * shape.width + dims[None, :]
        tl.store(part, mean, mask=place < shape.used)
        tl.store(part + size, (top + tl.log2(mass))[:, None] + tl.zeros_like(mean), mask=place < shape.used)
        tl.debug_barrier()
        if tl.atomic_add(tickets + program, 1, sem="acq_rel") == splits - 1:
            _write(out, _add_up(first_part, splits, shape), tile * shape.tile + tl.arange(0, shape.used), count, shape)
            tl.store(tickets + program, 0)
