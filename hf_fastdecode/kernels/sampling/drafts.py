"""Finds n-gram drafts, lays a step's tokens out, keeps the right ones, and scores a draft head's shortlist.

`ops/drafts` says what each does. `widest` is the most tokens of a row in a step.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..language import Pointer, Scalar, is_given

BLOCK = tl.constexpr(1024)
RESIDUES = tl.constexpr(8)  # that one program of `rescore` takes
_TURN = tl.constexpr(512)  # scores or weights that it loads at once for each residue


class Text(NamedTuple):
    ids: Pointer  # (row, width)
    width: Scalar


@triton.jit
def _best_match(
    text: tl.tensor, size: tl.tensor, ids: tl.tensor, length: tl.tensor, longest: tl.constexpr
) -> tl.tensor:
    """How many of the last `ids` stand before a column of the text, and in the lower 32 bits that column."""
    best = tl.zeros([BLOCK], tl.int64)
    start = 0
    while start < size:
        column = start + tl.arange(0, BLOCK)
        same, matched = column < size, tl.zeros([BLOCK], tl.int64)
        for back in tl.static_range(1, longest + 1):
            wanted = tl.load(ids + length - back, mask=length >= back, other=-1)
            found = tl.load(text + column - back, mask=(column < size) & (column >= back), other=-1)
            same &= (found == wanted) & (found >= 0)
            matched += same.to(tl.int64)
        best = tl.maximum(best, (matched << 32) + column)
        start += BLOCK
    return tl.max(best, 0)


@triton.jit
def look_up(
    own: Text, lengths: tl.tensor, sources: Text, count: tl.tensor, longest: tl.constexpr, widest: tl.constexpr
) -> None:
    row, offset = tl.program_id(0).to(tl.int64), tl.arange(0, widest)
    ids, length = own.ids + row * own.width, tl.load(lengths + row)
    best = _best_match(ids, length, ids, length, longest)
    matched, column = best >> 32, best & 0x7FFFFFFF
    drafts = tl.load(ids + column + offset % tl.maximum(length - column, 1), mask=offset < matched * widest, other=-1)
    if sources.ids is not None:
        source = sources.ids + row * sources.width
        best = _best_match(source, sources.width, ids, length, longest)
        if best >> 32 > matched:
            columns = (best & 0x7FFFFFFF) + offset
            drafts = tl.load(source + columns, mask=columns < sources.width, other=-1)
    tl.store(ids + length + offset, drafts, mask=offset < count)


@triton.jit
def lay_out(
    feed: tl.tuple,
    own: Text,
    lengths: tl.tensor,
    stride: tl.tensor,
    span: tl.tuple,
    running: tl.tuple,
    out: tl.tuple,
    widest: tl.constexpr,
) -> None:
    row, offset = tl.program_id(0).to(tl.int64), tl.arange(0, widest)
    length, inside = tl.load(lengths + row * stride), offset < span.width
    first = length - span.start - span.back
    steps = tl.minimum(tl.maximum(first, 0), span.last) + offset
    tokens = tl.load(own.ids + row * own.width + span.start + steps, mask=inside, other=-1)
    if running is not None:
        limit = tl.load(running.limits + row)
        skip = (tl.load(running.finished + row) != 0) | (tl.load(running.failed + row) != 0) | (length >= limit)
        tokens = tl.where((steps < first) | (length + offset < tl.where(skip, 0, limit)), tokens, -1)
        tl.store(running.drafted + row, tl.sum(((offset > 0) & (tokens >= 0)).to(tl.int64), 0))
        tl.store(running.skip + row, skip)
    at, steps = row * span.width + offset, tl.minimum(steps, span.last)
    tl.store(out.tokens + at, tokens, mask=inside)
    tl.store(out.steps + at, steps, mask=inside)
    tl.store(out.lengths + at, span.start + steps + 1, mask=inside)
    if is_given(feed.tokens):
        tl.store(feed.tokens + at, tl.minimum(tl.maximum(tokens, 0), feed.vocab - 1), mask=inside)
        tl.store(feed.steps + at, steps, mask=inside)


@triton.jit
def accept(
    own: tl.tuple,
    lengths: tl.tensor,
    running: tl.tuple,
    drawn: tl.tuple,
    columns: tl.tensor,
    sizes: tl.tuple,
    end_ids: tl.tensor,
    widest: tl.constexpr,
) -> None:
    row, offset = tl.program_id(0).to(tl.int64), tl.arange(0, widest)
    stride, width, end_count = sizes
    if tl.load(running.skip + row) == 0:
        length, inside = tl.load(lengths + row), offset < width
        source = (row * width + offset) * stride + tl.load(columns + row * width + offset, mask=inside, other=0)
        target = row * stride + length + offset
        tokens = tl.load(drawn.ids + source, mask=inside, other=-1)
        stops = (tokens != tl.load(own.ids + target, mask=inside, other=-1)) | (tokens < 0)
        stops |= length + offset + 1 >= tl.load(running.limits + row)
        ends = offset < 0
        if end_ids is not None:
            end = 0
            while end < end_count:
                ends |= tokens == tl.load(end_ids + end)
                end += 1
        last = tl.min(tl.where(stops | ends, tl.minimum(offset, width - 1), width - 1), 0)
        tl.debug_barrier()
        tl.store(own.ids + target, tokens, mask=offset <= last)
        if own.logprobs is not None:
            tl.store(own.logprobs + target, tl.load(drawn.logprobs + source, mask=inside), mask=offset <= last)
        tl.store(lengths + row, length + tl.sum(((offset <= last) & (tokens >= 0)).to(tl.int64), 0))
        tl.store(running.failed + row + 0 * offset, tokens < 0, mask=offset == last)
        tl.store(running.finished + row + 0 * offset, ends, mask=offset == last)
        tl.store(running.skip + row + 0 * offset, stops, mask=offset == last)


@triton.jit
def rescore(
    rough: tl.tensor,
    hidden: tl.tensor,
    weight: tl.tensor,
    mean: tl.tensor,
    out: tl.tensor,
    size: tl.constexpr,
    depth: tl.constexpr,
    length: tl.constexpr,
) -> None:
    row, turn = tl.program_id(0).to(tl.int64), tl.arange(0, _TURN)
    residue = tl.program_id(1) * RESIDUES + tl.arange(0, RESIDUES)
    exists, shifts = residue < min(length, size), tl.zeros([_TURN], tl.float32)
    for start in range(0, depth, _TURN):
        own = tl.load(hidden + row * depth + start + turn, mask=start + turn < depth, other=0.0).to(tl.float32)
        shifts += own * tl.load(mean + start + turn, mask=start + turn < depth, other=0.0).to(tl.float32)
    shift, best = tl.sum(shifts, 0), tl.full([_TURN, RESIDUES], float("-inf"), tl.float32)
    holders = tl.zeros([_TURN, RESIDUES], tl.int32) + residue[None, :]
    for start in range(0, size, _TURN * length):
        ids = start + turn[:, None] * length + residue[None, :]
        inside = (ids < size) & exists[None, :]
        scores = tl.load(rough + row * size + ids, mask=inside, other=float("-inf")).to(tl.float32)
        tl.store(out + row * size + ids, (scores + shift).to(out.dtype.element_ty), mask=inside)
        holders, best = tl.where(scores > best, ids, holders), tl.where(scores > best, scores, best)
    listed = tl.min(tl.where(best == tl.max(best, 0)[None, :], holders, size), 0).to(tl.int64)
    sums = tl.zeros([RESIDUES, _TURN], tl.float32)
    for start in range(0, depth, _TURN):
        own = tl.load(hidden + row * depth + start + turn, mask=start + turn < depth, other=0.0).to(tl.float32)
        wanted = exists[:, None] & (start + turn < depth)[None, :]
        rows = tl.load(weight + listed[:, None] * depth + start + turn[None, :], mask=wanted, other=0.0)
        sums += rows.to(tl.float32) * own[None, :]
    tl.debug_barrier()
    tl.store(out + row * size + listed, tl.sum(sums, 1).to(out.dtype.element_ty), mask=exists)
