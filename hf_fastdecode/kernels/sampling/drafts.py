"""Finds n-gram drafts, and lays a step's tokens out. `ops/drafts` says what each does. One program per row."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..launch import Pointer, Scalar

BLOCK = tl.constexpr(1024)
WIDEST = tl.constexpr(16)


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
def look_up(own: Text, lengths: tl.tensor, sources: Text, count: tl.tensor, longest: tl.constexpr) -> None:
    row, offset = tl.program_id(0).to(tl.int64), tl.arange(0, WIDEST)
    ids, length = own.ids + row * own.width, tl.load(lengths + row)
    best = _best_match(ids, length, ids, length, longest)
    matched, column = best >> 32, best & 0x7FFFFFFF
    drafts = tl.load(ids + column + offset % tl.maximum(length - column, 1), mask=offset < matched * WIDEST, other=-1)
    if sources.ids is not None:
        source = sources.ids + row * sources.width
        best = _best_match(source, sources.width, ids, length, longest)
        if best >> 32 > matched:
            columns = (best & 0x7FFFFFFF) + offset
            drafts = tl.load(source + columns, mask=columns < sources.width, other=-1)
    tl.store(ids + length + offset, drafts, mask=offset < count)


@triton.jit
def lay_out(own: Text, lengths: tl.tensor, span: tl.tuple, running: tl.tuple, out: tl.tensor) -> None:
    """`out` is (2, row, token): the tokens, and their steps."""
    row, offset = tl.program_id(0).to(tl.int64), tl.arange(0, WIDEST)
    length, inside = tl.load(lengths + row), offset < span.width
    first = length - span.start - span.back
    steps = tl.minimum(tl.maximum(first, 0), span.last) + offset
    tokens = tl.load(own.ids + row * own.width + span.start + steps, mask=inside, other=-1)
    if running is not None:
        limit = tl.load(running.limits + row)
        skip = (tl.load(running.finished + row) != 0) | (tl.load(running.failed + row) != 0) | (length >= limit)
        tokens = tl.where((steps < first) | (length + offset < tl.where(skip, 0, limit)), tokens, -1)
        drafted = tl.sum(((offset > 0) & (tokens >= 0)).to(tl.int64), 0)
        tl.store(running.drafted + row, tl.load(running.drafted + row) + drafted)
        tl.store(running.skip + row, skip)
    tl.store(out + row * span.width + offset, tokens, mask=inside)
    tl.store(out + (tl.num_programs(0) + row) * span.width + offset, tl.minimum(steps, span.last), mask=inside)
