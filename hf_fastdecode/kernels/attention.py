"""Attention for one new token a row, over keys and values that the rows of an item share.

A program takes one key-value head of one item, and a tile of the queries that read it: all its query heads, for as
many beams as fit. So a block of the prompt is read once for all of them. Each beam's generated positions follow, found
through the lineage and masked for the other beams' queries. The blocks are dealt out among `splits` programs, as many
as the length is worth, and the last to arrive adds up their parts in a fixed order.

Every address and length of the cache is read from a table on the device. A CUDA graph that holds this kernel therefore
serves any prompt and any number of steps.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .launch import Pointer, Scalar, pipelined
from .overlap import admit_next, await_previous


class Entry(NamedTuple):
    """A layer's row of the table, in int64."""

    items: int  # those after them only fill the batch up
    keys: int  # the address of (items, heads, length, dim)
    values: int
    length: int
    mask: int  # the address of (items, total) bytes, of which the keys are the last `length`
    total: int
    spans: int  # the address of (items, 2) int64: each item's first live position, and one past its last
    pages: int  # the address of the pages' addresses
    place: int  # of the layer in a page
    lineage: int  # the address of (rows, capacity) int64
    capacity: int  # 0 if rows never change places


ITEMS, KEYS, VALUES, LENGTH, MASK, TOTAL, SPANS, PAGES, PLACE, LINEAGE, CAPACITY = map(tl.constexpr, range(11))
EVERYONE, NO_ONE = tl.constexpr(-1), tl.constexpr(-2)  # in place of the beam that may see a position
LOWEST = tl.constexpr(-1e30)  # below every score, and finite so that differences are


class Vectors(NamedTuple):
    """(row, head, dim), with consecutive dims."""

    start: Pointer
    row_stride: Scalar
    head_stride: Scalar


class Shape(NamedTuple):
    """Compile-time constants."""

    copies: Scalar  # rows of an item
    heads: Scalar  # of keys and values
    group: Scalar  # query heads for each key-value head
    dim: Scalar
    turned: Scalar  # dims that the rotary embedding turns
    width: Scalar  # `dim` as a power of two
    tile: Scalar  # queries
    used: Scalar  # of those, as a power of two
    beams: Scalar  # the most that a tile touches
    block: Scalar  # keys
    stages: Scalar  # blocks that are loaded at a time
    merged: Scalar  # parts added up at a time
    page: Scalar
    vector_bytes: Scalar  # of a stored key
    alignment: Scalar
    overlaps: Scalar
    stored: Pointer  # only for its type, which is the cache's


class Scoring(NamedTuple):
    scale: Scalar
    window: Scalar
    softcap: Scalar
    bias: Pointer  # (query head, bias_width)
    bias_width: Scalar
    cos: Pointer  # (row, turned)
    sin: Pointer


@triton.jit
def _load_vectors(vectors: Vectors, row: tl.tensor, head: tl.tensor, dims: tl.tensor, mask: tl.tensor) -> tl.tensor:
    start = vectors.start + row * vectors.row_stride + head * vectors.head_stride
    return tl.load(start[:, None] + dims[None, :], mask=mask, other=0.0).to(tl.float32)


@triton.jit
def _load_rotated(
    vectors: Vectors, row: tl.tensor, head: tl.tensor, real: tl.tensor, scoring: Scoring, shape: Shape
) -> tl.tensor:
    dims = tl.arange(0, shape.width)
    plain = _load_vectors(vectors, row, head, dims, real[:, None] & (dims < shape.dim)[None, :])
    if scoring.cos is not None:
        turns = real[:, None] & (dims < shape.turned)[None, :]
        low = dims < shape.turned // 2
        partner = _load_vectors(vectors, row, head, (dims + shape.turned // 2) % shape.turned, turns)
        angle = row[:, None] * shape.turned + dims[None, :]
        cos = tl.load(scoring.cos + angle, mask=turns, other=1.0).to(tl.float32)
        sin = tl.load(scoring.sin + angle, mask=turns, other=0.0).to(tl.float32)
        plain = plain * cos + partner * tl.where(low[None, :], -sin, sin)
    return plain


@triton.jit
def _stored_at(address: tl.tensor, shape: Shape) -> tl.tensor:
    """Pointers to the vectors that start at these addresses."""
    start = tl.multiple_of(address.to(shape.stored.dtype), shape.alignment)
    return start[:, None] + tl.arange(0, shape.width)[None, :]


@triton.jit
def _score(products: tl.tensor, query_head: tl.tensor, distance: tl.tensor, scoring: Scoring) -> tl.tensor:
    scores = products * scoring.scale
    if scoring.softcap is not None:
        ratio = scores / scoring.softcap
        square = ratio * ratio
        near_zero = ratio * (1.0 + square * (square * (2.0 / 15.0 - square * (17.0 / 315.0)) - 1.0 / 3.0))
        scores = tl.where(square < 0.04, near_zero, 1.0 - 2.0 / (tl.exp(2.0 * ratio) + 1.0)) * scoring.softcap  # tanh
    if scoring.bias is not None:
        column = scoring.bias_width - 1 - tl.minimum(tl.maximum(distance, 0), scoring.bias_width - 1)
        scores += tl.load(scoring.bias + query_head * scoring.bias_width + column).to(tl.float32)
    return scores


@triton.jit
def _absorb(
    top: tl.tensor,
    mass: tl.tensor,
    mixed: tl.tensor,
    queries: tl.tensor,
    query_head: tl.tensor,
    key_address: tl.tensor,
    value_address: tl.tensor,
    exists: tl.tensor,
    seen: tl.tensor,
    distance: tl.tensor,
    scoring: Scoring,
    shape: Shape,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Takes a block of positions into a running softmax."""
    mask = exists[:, None] & (tl.arange(0, shape.width) < shape.dim)[None, :]
    keys = tl.load(_stored_at(key_address, shape), mask=mask, other=0.0).to(queries.dtype)
    values = tl.load(_stored_at(value_address, shape), mask=mask, other=0.0).to(queries.dtype)
    products = tl.dot(queries, tl.trans(keys), input_precision="ieee")
    scores = tl.where(seen, _score(products, query_head[:, None], distance[None, :], scoring), float("-inf"))
    higher = tl.maximum(top, tl.max(scores, 1))
    fade = tl.exp(top - higher)
    weights = tl.exp(scores - higher[:, None])
    mixed = tl.dot(weights.to(queries.dtype), values, mixed * fade[:, None], input_precision="ieee")
    return higher, mass * fade + tl.sum(weights, 1), mixed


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
            fade, share = tl.exp(top - higher), tl.exp(level - higher)
            top, mass, mixed = higher, mass * fade + share, mixed * fade + mean * share
        first += shape.merged
    return mixed / mass


@triton.jit
def _write(out: tl.tensor, results: tl.tensor, query: tl.tensor, shape: Shape) -> None:
    """`out` points at the first query of this item and key-value head."""
    dims, beam = tl.arange(0, shape.width), query // shape.group
    start = out + (beam * shape.heads * shape.group + query % shape.group) * shape.dim
    cells = (beam < shape.copies)[:, None] & (dims < shape.dim)[None, :]
    tl.store(start[:, None] + dims[None, :], results.to(out.dtype.element_ty), mask=cells)


@triton.jit
def attend(
    new_queries: Vectors,
    new_keys: Vectors,
    new_values: Vectors,
    out: tl.tensor,
    entry: tl.tensor,
    clock: tl.tensor,
    parts: tl.tensor,
    tickets: tl.tensor,
    scoring: Scoring,
    shape: Shape,
    grows: tl.constexpr,
) -> None:
    """The grid is (item x head x tile, split). `clock` holds the step, and `tickets` are zero between launches.

    If the layer `grows`, the new key and value are written to their page. They are attended from registers.
    """
    copies: tl.constexpr = shape.copies
    heads: tl.constexpr = shape.heads
    tiles: tl.constexpr = (copies * shape.group + shape.tile - 1) // shape.tile
    program, split = tl.program_id(0), tl.program_id(1)
    item, head, tile = (program // tiles // heads).to(tl.int64), program // tiles % heads, program % tiles
    query = tile * shape.tile + tl.arange(0, shape.tile)
    beam = query // shape.group
    real = beam < copies
    row, query_head = item * copies + beam, head * shape.group + query % shape.group
    dims = tl.arange(0, shape.width)
    cells = real[:, None] & (dims < shape.dim)[None, :]
    out += (item * copies * heads + head) * shape.group * shape.dim
    vector_bytes: tl.constexpr = shape.vector_bytes

    items, length, total = tl.load(entry + ITEMS), tl.load(entry + LENGTH), tl.load(entry + TOTAL)
    spans = tl.load(entry + SPANS).to(tl.pointer_type(tl.int64)) + 2 * tl.minimum(item, items - 1)
    shared = (item * heads + head) * length * vector_bytes
    keys, values = tl.load(entry + KEYS) + shared, tl.load(entry + VALUES) + shared
    live = tl.load(entry + MASK).to(tl.pointer_type(tl.uint8)) + (item + 1) * total - length
    pages = tl.load(entry + PAGES).to(tl.pointer_type(tl.int64))
    lineage, capacity = tl.load(entry + LINEAGE).to(tl.pointer_type(tl.int64)), tl.load(entry + CAPACITY)
    head_bytes: tl.constexpr = shape.page * vector_bytes
    plane = items * copies * heads * head_bytes  # from a key to its value
    in_page = 2 * tl.load(entry + PLACE) * plane + head * head_bytes
    begin = tl.maximum(tl.load(spans) - (total - length), 0).to(tl.int32)
    end = (tl.load(spans + 1) - (total - length)).to(tl.int32)
    await_previous(shape.overlaps)
    step = tl.load(clock).to(tl.int32)
    queries = _load_rotated(new_queries, row, query_head, real, scoring, shape).to(out.dtype.element_ty)

    # The blocks of the shared positions come first, then those of the tile's beams, step by step.
    own_count = step if grows else 0
    if scoring.window is not None:
        begin = tl.maximum(begin, length.to(tl.int32) + step - scoring.window + 1)
        own_count = tl.minimum(own_count, scoring.window - 1)
    first_beam = tile * shape.tile // shape.group
    shared_blocks = tl.cdiv(tl.maximum(end - begin, 0), shape.block)
    blocks = shared_blocks + tl.cdiv(own_count * shape.beams, shape.block)
    splits = tl.where(blocks > 2, tl.minimum(blocks, tl.num_programs(1)), 1)
    if item >= items:
        _write(out, tl.zeros_like(queries), query, shape)
        return
    if split >= splits:
        return

    top = tl.full([shape.tile], LOWEST, tl.float32)
    mass = tl.zeros([shape.tile], tl.float32)
    mixed = tl.zeros([shape.tile, shape.width], tl.float32)
    if grows:
        if split == splits - 1:
            key = _load_rotated(new_keys, row, head + 0 * row, real, scoring, shape).to(shape.stored.dtype.element_ty)
            mixed = _load_vectors(new_values, row, head + 0 * row, dims, cells)
            home = tl.load(pages + step // shape.page) + in_page
            home += row * heads * head_bytes + step % shape.page * vector_bytes
            once = cells & (query % shape.group == 0)[:, None]
            tl.store(_stored_at(home, shape), key, mask=once)
            tl.store(_stored_at(home + plane, shape), mixed.to(shape.stored.dtype.element_ty), mask=once)
            product = tl.sum(queries.to(tl.float32) * key.to(tl.float32), 1)
            top = _score(product, query_head, 0 * query, scoring)
            mass += 1.0

    lane = tl.arange(0, shape.block)
    for block in pipelined(split, blocks, splits, num_stages=shape.stages):
        position = begin + block * shape.block + lane
        exists = position < end
        address, gap = keys + position.to(tl.int64) * vector_bytes, values - keys
        owner = tl.where(tl.load(live + position, mask=exists, other=0) != 0, EVERYONE, NO_ONE)
        distance = length.to(tl.int32) + step - position
        if grows:
            index = (block - shared_blocks) * shape.block + lane
            writer, when = first_beam + index % shape.beams, step - own_count + index // shape.beams
            own = (index >= 0) & (when < step) & (writer < copies)
            source, moved = item * copies + writer, own & (when < capacity)
            source = tl.where(moved, tl.load(lineage + source * capacity + when, mask=moved, other=0), source)
            at = tl.load(pages + when // shape.page, mask=own, other=0) + in_page
            at += source * (heads * head_bytes) + when % shape.page * vector_bytes
            address, gap = tl.where(own, at, address), tl.where(block < shared_blocks, gap, plane)
            exists, owner, distance = exists | own, tl.where(own, writer, owner), tl.where(own, step - when, distance)
        seen = (owner == EVERYONE)[None, :] | (owner[None, :] == beam[:, None])
        top, mass, mixed = _absorb(
            top, mass, mixed, queries, query_head, address, address + gap, exists, seen, distance, scoring, shape
        )
    admit_next(shape.overlaps)

    mean = mixed / tl.where(mass == 0.0, 1.0, mass)[:, None]  # a part may hold nothing but padding
    if splits == 1:
        _write(out, mean, query, shape)
        return
    parts += program.to(tl.int64) * tl.num_programs(1) * (2 * shape.used * shape.width)
    place = tl.arange(0, shape.tile)[:, None]
    part = parts + split * (2 * shape.used * shape.width) + place * shape.width + dims[None, :]
    tl.store(part, mean, mask=place < shape.used)
    tl.store(
        part + shape.used * shape.width, (top + tl.log(mass))[:, None] + tl.zeros_like(mean), mask=place < shape.used
    )
    tl.debug_barrier()
    if tl.atomic_add(tickets + program, 1, sem="acq_rel") == splits - 1:
        _write(out, _add_up(parts, splits, shape), tile * shape.tile + tl.arange(0, shape.used), shape)
        tl.store(tickets + program, 0)
